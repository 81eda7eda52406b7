"""Measures the cost model's figures: what a device and its links sustain."""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fxvae.cost.work import unsplit_work
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.support.group_info import GroupInfo
from fxvae.tuning.probes import on_all_ranks, on_this_device, random_operand
from fxvae.tuning.timing import median_seconds, seconds_of

#: The ops in a chain. Its time divides by that, and what a call adds around it hardly counts.
_LINKS = 16
_ROUNDS = 5


def device_figures(options: Options, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """Return the figures of this process's device."""

    def noise(*shape: int) -> torch.Tensor:
        return random_operand(TensorType(shape, dtype, device), options)

    # Enough to fill the device, and more than its caches hold.
    channels, side, elements = (128, 32, 2**24) if device.type == "cpu" else (512, 128, 2**26)
    operands = noise(1, channels, side, side), noise(channels, channels, 3, 3)
    direct = replace(options, convolution="direct")
    convolution = on_this_device(_convolve, operands, direct)
    tiny_ops = on_this_device(partial(_chain, (1, 3)), [noise(1, 2, 2, 4)], direct)
    source = torch.ones(elements, dtype=dtype, device=device)
    negation = partial(torch.neg, source, out=torch.ones_like(source))
    times = median_seconds([convolution.run, negation, tiny_ops.run], device, _ROUNDS)
    return {
        "multiply_adds_per_second": unsplit_work(convolution.planned.captured) / times[0],
        "memory_bytes_per_second": 2 * source.nbytes / times[1],
        "launch": times[2] / _LINKS,
    }


def link_figures(
    options: Options, dtype: torch.dtype, device: torch.device, group: GroupInfo
) -> dict[str, float]:
    """Return the figures of a group's links. All ranks call this. Noise may hide a figure."""

    def exchange_seconds(row: tuple[int, int]) -> float:
        """A window along the rows needs a halo, and the same work along the columns does not."""
        x = torch.zeros(1, row[0], 2 * group.size, row[1], dtype=dtype, device=device)
        calls = [on_all_ranks(partial(_chain, k), x, options, group) for k in ((3, 1), (1, 3))]
        rounds = [[seconds_of(call, device) for call in calls] for _ in range(2 + _ROUNDS)]
        return statistics.median(far - near for far, near in rounds[2:]) / _LINKS

    if group.size == 1:
        return {}
    row = (64, 1024) if device.type == "cpu" else (256, 4096)
    latency, loaded = exchange_seconds((2, 4)), exchange_seconds(row)
    received = min(group.size - 1, 2) * row[0] * row[1] * dtype.itemsize
    figures = {
        # Records are for one number of ranks, so only the sum of these two matters.
        "latency": 2 * latency / group.size,
        "latency_per_rank": latency / group.size,
        "link_bytes_per_second": received / (loaded - latency) if loaded > latency else 0,
    }
    return {name: figure for name, figure in figures.items() if figure > 0}


def _convolve(x: Any, weight: Any) -> Any:
    return aten.convolution.default(x, weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)


def _chain(window: tuple[int, int], x: Any) -> Any:
    for _ in range(_LINKS):
        x = aten.avg_pool2d.default(x, list(window), [1, 1], [size // 2 for size in window])
    return x
