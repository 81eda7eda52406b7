"""The memory that the device graphs of one group share, and the order in which they use it."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.runtime.graphs.recorder import RECORDERS, Recording
from fxvae.runtime.sync.recovery import collectives_begun
from fxvae.support._torch.distributed import before_groups_end
from fxvae.support.group_info import GroupInfo

#: The seconds that the end of a group waits for a launch, which a lost peer may hold up.
_LAUNCH_SECONDS = 5.0


class Tenant(Protocol):
    """A capture, as its pool sees it."""

    recording: Recording | None
    #: The bytes that it keeps for itself, apart from the activations.
    nbytes: int

    def take_back(self, tensors: Sequence[Tensor]) -> None: ...

    def drop(self) -> None: ...


class Pool:
    """All captures keep their activations in the same memory, so one runs at a time."""

    def __init__(self, group: GroupInfo, device: torch.device) -> None:
        self.group, self.device = group, device
        self.recorder = RECORDERS[device.type](device)
        #: Held from the first copy into a capture's buffers to the last copy out of them.
        self.lock = threading.RLock()
        self._tenants = WeakSet[Tenant]()
        #: The largest activations since there was no tenant. The memory does not shrink.
        self._shared = 0
        self._stream: Any = None
        self._flag: Tensor | None = None

    @staticmethod
    def of(group: GroupInfo, device: torch.device) -> Pool:
        key = group, device
        return _pools.get(key) or _pools.setdefault(key, Pool(group, device))

    @property
    def tenants(self) -> list[Tenant]:
        with self.lock:
            return list(self._tenants)

    def nbytes(self, activations: int = 0) -> int:
        """Predict the memory that stays allocated, if one more capture had such activations."""
        tenants = self.tenants
        return max(self._shared if tenants else 0, activations) + sum(x.nbytes for x in tenants)

    def add(self, tenant: Tenant, activations: int) -> None:
        _destroy_before_groups_end()
        with self.lock:
            self._shared = max(self._shared if self._tenants else 0, activations)
            self._tenants.add(tenant)

    def current_stream(self) -> Any:
        """Return this thread's stream. A CPU has none."""
        device = self.device
        return None if device.type == "cpu" else torch.accelerator.current_stream(device.index)

    def take_turn(self) -> Any:
        """Return this thread's stream, which now waits for the last replay. Hold the lock."""
        stream = self.current_stream()
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream
        return stream

    def collectives(self) -> int:
        """Return how many collectives the group has counted."""
        group = self.group.process_group
        return collectives_begun(group, self.device) if group else 0

    def watch(self) -> None:
        """Follow a replay by a collective that the group's watchdog sees, as it sees no replay."""
        assert self.group.process_group
        if self._flag is None:
            with torch.inference_mode(False):
                self._flag = torch.zeros(1, device=self.device)
        self.group.process_group.allreduce([self._flag]).wait()

    def release(self) -> None:
        """Free all captures, each as soon as no call is using it."""
        for tenant in self.tenants:
            tenant.drop()

    def destroy(self) -> None:
        """Destroy all captures now. NCCL would wait for that for ever as its group ends."""
        if not self.lock.acquire(timeout=_LAUNCH_SECONDS):
            return
        try:
            for tenant in self.tenants:
                tenant.drop()
                if recording := tenant.recording:
                    tenant.recording = None
                    recording.reset()
        finally:
            self.lock.release()


_pools = WeakValueDictionary[tuple[GroupInfo, torch.device], Pool]()


def copies_of(state: Sequence[Tensor], group: GroupInfo) -> list[Tensor]:
    """Copy some state, which a capture may have lent, and another thread's replay would move."""
    pool = _pools.get((group, state[0].device)) if state else None
    with pool.lock if pool else nullcontext():
        return [x.clone() for x in state]


@cache
def _destroy_before_groups_end() -> None:
    def destroy(group: dist.ProcessGroup | None = None) -> None:
        for pool in list(_pools.values()):
            if group is None or pool.group.process_group is group:
                pool.destroy()

    before_groups_end(destroy)
    atexit.register(destroy)
