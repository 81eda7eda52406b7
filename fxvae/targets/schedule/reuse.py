"""Hands the memory of a dead tensor to a later one, where that does not raise the peak.

On a CPU, a large block goes back to the system when it is freed, and each page of the next one
faults. An accelerator's allocator keeps its blocks by itself.
"""

from __future__ import annotations

from collections import deque
from itertools import accumulate

from fxvae.targets.schedule.steps import Schedule
from fxvae.targets.schedule.views import Storage

#: The C library keeps smaller blocks by itself.
_LARGE = 2**20
#: How many of the most recent storages are candidates.
_RECENT = 16


def live_bytes(lives: dict[Storage, range]) -> list[int]:
    """For each step, the bytes of all storages that are alive."""
    changes = [0] * (max((life.stop for life in lives.values()), default=0) + 1)
    for storage, life in lives.items():
        changes[life.start] += storage.nbytes
        changes[life.stop] -= storage.nbytes
    return list(accumulate(changes))


def share_memory(schedule: Schedule) -> dict[Storage, Storage]:
    """Map each storage that needs no memory of its own to the earlier one that it lives in."""
    lives = schedule.lifetimes()
    curve = live_bytes(lives)
    peak = max(curve)
    returned = {storage for step in schedule.steps for storage in step.returned}
    hosts: dict[Storage, Storage] = {}
    recent: deque[Storage] = deque(maxlen=_RECENT)
    free_from: dict[Storage, int] = {}

    def extra(host: Storage, guest: Storage) -> dict[int, int]:
        """What each step would hold on top, while ``host`` waits and while it is too large."""
        waiting = dict.fromkeys(range(free_from[host], lives[guest].start), host.nbytes)
        return waiting | dict.fromkeys(lives[guest], host.nbytes - guest.nbytes)

    def fits(host: Storage, guest: Storage) -> bool:
        is_free = free_from[host] <= lives[guest].start
        if not is_free or host.dtype != guest.dtype or host.numel < guest.numel:
            return False
        return all(curve[time] + size <= peak for time, size in extra(host, guest).items())

    for storage, life in lives.items():
        if storage.device.type != "cpu" or not storage.is_private or storage.nbytes < _LARGE:
            continue
        candidates = [] if storage in returned else [h for h in recent if fits(h, storage)]
        host = min(candidates, key=lambda host: host.numel, default=storage)
        if host is not storage:
            for time, size in extra(host, storage).items():
                curve[time] += size
            hosts[storage] = host
            recent.remove(host)
        recent.append(host)
        free_from[host] = life.stop
    return hosts
