"""Times calls. Rivals take turns, so that a drift of the machine's speed slows all alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

#: A quicker call is repeated for so long, as waiting for a device takes time too.
_SHORTEST_SAMPLE = 5e-3
#: No round begins after so many seconds.
_ENOUGH = 1.0


def seconds_of(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Return the time of one call, until the device has done what it launched."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait(device)
    return (time.perf_counter() - start) / repeats


def median_seconds(
    calls: Sequence[Callable[[], object]], device: torch.device, rounds: int = 3
) -> list[float]:
    """Return the warm time of each of some calls that involve no other rank."""
    repeats = [math.ceil(_SHORTEST_SAMPLE / seconds_of(call, device)) for call in calls]
    samples: list[list[float]] = []
    while len(samples) < rounds and sum(map(sum, samples)) < _ENOUGH:
        samples.append([seconds_of(x, device, n) for x, n in zip(calls, repeats, strict=True)])
    return list(map(statistics.median, zip(*samples, strict=True)))
