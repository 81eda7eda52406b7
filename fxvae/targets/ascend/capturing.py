"""What ACL graphs need around them: one memory pool, and weights that stay where they are."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxvae.errors import FxvaeWarning
from fxvae.targets.ascend import vendor


class Pool:
    """The memory that the graphs on one device share, so that it is the largest's, not their sum.

    A graph's activations lie where another's do. So graphs take turns, and copy their results out.
    """

    def __init__(self) -> None:
        self.handle = vendor.load_torch_npu().npu.graph_pool_handle()
        self.turn = threading.Lock()

    @staticmethod
    def on(device: torch.device) -> "Pool":
        return _pools.get(device) or _pools.setdefault(device, Pool())


#: The allocator releases a pool with its last graph, so its handle must not outlive them.
_pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()


class WeightWatch:
    """Warns once if a graph's weights have moved, for which the vendor captures it again."""

    _has_warned = False

    def __init__(self) -> None:
        self._last: list[tuple[int, weakref.ref[Any]]] = []

    def see(self, inputs: Sequence[Tensor]) -> None:
        if WeightWatch._has_warned:
            return
        weights = [x for x in inputs if isinstance(x, torch.nn.Parameter)]
        now = [(x.data_ptr(), weakref.ref(x.untyped_storage())) for x in weights]
        # Equal blocks share a graph, so other weights are no move while the last ones are there.
        pairs = zip(self._last, now, strict=False)
        has_moved = any(old != new and storage() is None for (old, storage), (new, _) in pairs)
        self._last = now
        if has_moved:
            WeightWatch._has_warned = True
            warnings.warn(
                "The weights have moved since the last call, as under offloading or layerwise "
                "casting. An ACL graph holds their addresses, so it is captured again each time, "
                'and old ones are kept. Leave the VAE on the NPU, or pass compiler="ascend_ge".',
                FxvaeWarning,
                stacklevel=2,
            )
