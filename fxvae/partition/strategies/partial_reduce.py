"""Reductions over a cut dim: each rank sums up its tile, and all merge the summaries alike.

The summaries travel in one fetch and are merged in a fixed order, so every rank gets the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxvae.geometry.indices import Indices, RankRegions, volume
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer
from fxvae.ir.plan import Payload, Rewrite
from fxvae.partition.context import RuleContext
from fxvae.partition.strategies.formulas import accumulation_dtype, along_dim
from fxvae.partition.value import Value

aten = torch.ops.aten


@dataclass(frozen=True)
class PartialReduction:
    """How the parts of a reduction over ``dims`` of ``source`` lie on the ranks."""

    source: Layout
    dims: Sequence[int]
    #: The layout of one summary, and of their merger.
    layout: Layout

    @staticmethod
    def of(source: Layout, dims: Sequence[int]) -> PartialReduction:
        """Summaries that keep the reduced dims, with size 1."""
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
        return PartialReduction(source, dims, source.carried(shape))

    @property
    def shares(self) -> list[float]:
        """The fraction of the reduced elements that each summary covers."""
        sizes = [volume(part) for part in self._parts()]
        return [size / sum(sizes) for size in sizes]

    def buffer(self, dtype: torch.dtype, device: torch.device) -> Buffer:
        """For each rank's summary. A rank with nothing to reduce makes none."""
        shapes = (
            tuple(map(len, shard)) if slot else (0,) * (len(shard) or 1)
            for slot, shard in zip(self._slots(), self.layout.shards, strict=True)
        )
        return Buffer(tuple(shapes), dtype, device)

    def collect(self, op: RuleContext, *summaries: Buffer) -> list[Buffer]:
        """Give each rank all summaries of its own tile, stacked along a new first dim."""
        op.note(Rewrite.STATISTICS, "it reduces over a cut dim", Payload.STATISTICS)
        every = Indices.span(0, len(self._parts()))
        shards = self.layout.shards
        have: RankRegions = tuple(
            (s, *shard) for s, shard in zip(self._slots(), shards, strict=True)
        )
        stacked = [
            op.builder.call(aten.unsqueeze.default, each, 0, returns=Buffer.holding(have, each))
            for each in summaries
        ]
        return op.builder.move(stacked, have, tuple((every, *shard) for shard in shards))

    def _reduced(self) -> RankRegions:
        return tuple(tuple(shard[dim] for dim in self.dims) for shard in self.source.shards)

    def _parts(self) -> list[tuple[Indices, ...]]:
        return [part for part in dict.fromkeys(self._reduced()) if volume(part)]

    def _slots(self) -> list[Indices]:
        numbers = {part: Indices.of([i]) for i, part in enumerate(self._parts())}
        return [numbers.get(part, Indices()) for part in self._reduced()]


def _reduce_pairs(
    op: RuleContext,
    parts: PartialReduction,
    x: Value,
    dtype: torch.dtype,
    summarise: Callable[..., tuple[Any, Any]],
    merge: Callable[..., tuple[Any, Any]],
    *args: Any,
) -> tuple[Buffer, Buffer]:
    """Reduce with a summary of two numbers. ``merge`` gets all of each, and then ``args``."""
    local = parts.buffer(dtype, x.type.device), parts.buffer(dtype, x.type.device)
    op.builder.call(summarise, op.fetch(x), list(parts.dims), dtype, returns=local)
    first, second = (Buffer.holding(parts.layout.shards, each) for each in local)
    op.builder.call(merge, *parts.collect(op, *local), *args, returns=(first, second))
    return first, second


def moments(
    op: RuleContext, x: Value, dims: Sequence[int], dtype: torch.dtype | None = None
) -> tuple[Buffer, Buffer]:
    """The variance and the mean of ``x`` over ``dims``, which stay with size 1."""
    parts, dtype = PartialReduction.of(x.layout, dims), dtype or accumulation_dtype(x.type.dtype)
    shares = parts.shares, x.ndim + 1, dtype
    return _reduce_pairs(op, parts, x, dtype, _local_moments, _merge_moments, *shares)


def _local_moments(x: Any, dims: list[int], dtype: torch.dtype) -> tuple[Any, Any]:
    both = aten.var_mean.correction(aten.to.dtype(x, dtype), dims, correction=0, keepdim=True)
    return both[0], both[1]


def _merge_moments(
    variances: Any, means: Any, shares: list[float], ndim: int, dtype: torch.dtype
) -> tuple[Any, Any]:
    # The law of total variance. Unlike a mean of squares, it does not cancel at a large mean.
    # The rounded weights do not quite add up to 1, so they weigh offsets from the first mean.
    weights = along_dim(shares, 0, ndim, dtype)
    pivot = aten.select.int(means, 0, 0)
    offsets = aten.sub.Tensor(means, pivot)
    offset = aten.sum.dim_IntList(aten.mul.Tensor(offsets, weights), [0])
    spread = aten.add.Tensor(variances, aten.square.default(aten.sub.Tensor(offsets, offset)))
    variance = aten.sum.dim_IntList(aten.mul.Tensor(spread, weights), [0])
    return variance, aten.add.Tensor(pivot, offset)


def exponential_sum(op: RuleContext, x: Value, dims: Sequence[int]) -> tuple[Buffer, Buffer]:
    """The peak of ``x`` over ``dims``, and the sum there of ``exp(x - peak)``.

    The two stay apart: ``peak + log(sum)`` would round the sum away at a large peak. The peak is
    never ``-inf``, so that a tile that is masked out has a sum of 0. It carries no gradient.
    """
    parts, dtype = PartialReduction.of(x.layout, dims), accumulation_dtype(op.type.dtype)
    return _reduce_pairs(op, parts, x, dtype, _local_exponentials, _merge_exponentials)


def _local_exponentials(x: Any, dims: list[int], dtype: torch.dtype) -> tuple[Any, Any]:
    x = aten.to.dtype(x, dtype)
    peak = aten.amax.default(aten.detach.default(x), dims, True)
    peak = aten.clamp_min.default(peak, torch.finfo(dtype).min)
    return peak, aten.sum.dim_IntList(aten.exp.default(aten.sub.Tensor(x, peak)), dims, True)


def _merge_exponentials(peaks: Any, sums: Any) -> tuple[Any, Any]:
    peaks = aten.detach.default(peaks)
    peak = aten.amax.default(peaks, [0])
    rescaled = aten.mul.Tensor(sums, aten.exp.default(aten.sub.Tensor(peaks, peak)))
    return peak, aten.sum.dim_IntList(rescaled, [0])


def reduce_over(
    op: RuleContext, x: Value, dims: Sequence[int], summarise: Any, merge: Any, dtype: torch.dtype
) -> Buffer:
    """``merge(summaries, [0])`` of each tile's ``summarise(tile, dims, keepdim=True)``."""
    parts = PartialReduction.of(x.layout, dims)
    local = parts.buffer(dtype, x.type.device)
    op.builder.call(_reduce_as, op.fetch(x), summarise, list(dims), True, dtype, returns=local)
    merged = Buffer.holding(parts.layout.shards, local)
    op.builder.call(_reduce_as, *parts.collect(op, local), merge, [0], False, dtype, returns=merged)
    return merged


def _reduce_as(x: Any, reduce: Any, dims: list[int], keepdim: bool, dtype: torch.dtype) -> Any:
    # A sum or a product of narrow integers comes back as int64.
    return aten.to.dtype(reduce(aten.to.dtype(x, dtype), dims, keepdim), dtype)
