"""Gives ACL graphs a shared memory pool, and warns when weights move after a capture."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxvae.support.once import warn_once
from fxvae.targets.ascend import vendor


class GraphPool:
    """A memory pool shared by the graphs on one device.

    Together they then need only as much memory as the largest. Their activations overlap, so each
    replay must hold ``lock``, and must copy its results out of the pool.
    """

    def __init__(self) -> None:
        self.handle = vendor.load_torch_npu().npu.graph_pool_handle()
        self.lock = threading.Lock()

    @staticmethod
    def on(device: torch.device) -> "GraphPool":
        return _pools.get(device) or _pools.setdefault(device, GraphPool())


#: The allocator releases a pool with its last graph, so its handle must not outlive them.
_pools: weakref.WeakValueDictionary[torch.device, GraphPool] = weakref.WeakValueDictionary()


class WeightWatch:
    """Warns once if a graph's weights have moved, which makes the vendor capture it again."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        self._places = [i for i, x in enumerate(examples) if isinstance(x, torch.nn.Parameter)]
        self._last: list[tuple[int, weakref.ref[Any]]] = []

    def check(self, inputs: Sequence[Tensor]) -> None:
        weights = map(inputs.__getitem__, self._places)
        now = [(x.data_ptr(), weakref.ref(x.untyped_storage())) for x in weights]
        # Equal blocks share a graph, so a new address is a move only if the old storage is gone.
        pairs = zip(self._last, now, strict=False)
        has_moved = any(old != new and storage() is None for (old, storage), (new, _) in pairs)
        self._last = now
        if has_moved:
            warn_once(
                "moved weights",
                "The weights have moved since the last call, as under offloading or layerwise "
                "casting. An ACL graph holds their addresses, so it is captured again each time, "
                'and old ones are kept. Leave the VAE on the NPU, or pass compiler="ascend_ge".',
            )
