"""Reductions over a cut dim: each rank sums up its tile, and all merge the summaries alike.

The summaries travel in one fetch and are merged in a fixed order, so every rank gets the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxvae.geometry.indices import Indices, Placement, volume
from fxvae.geometry.layout import Layout
from fxvae.plan.steps import Buffer, Rewrite
from fxvae.rules.formulas import accumulation_dtype, along_dim
from fxvae.rules.op import Op
from fxvae.rules.value import Value

aten = torch.ops.aten


@dataclass(frozen=True)
class Summaries:
    """How the parts of a reduction over ``dims`` of ``source`` lie on the ranks."""

    source: Layout
    dims: Sequence[int]
    #: The layout of one summary, and of their merger.
    layout: Layout

    @staticmethod
    def of(source: Layout, dims: Sequence[int]) -> Summaries:
        """Summaries that keep the reduced dims, with size 1."""
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
        return Summaries(source, dims, source.carried(shape))

    @property
    def shares(self) -> list[float]:
        """The fraction of the reduced elements that each summary covers."""
        sizes = [volume(part) for part in self._parts()]
        return [size / sum(sizes) for size in sizes]

    def buffer(self, dtype: torch.dtype, device: torch.device) -> Buffer:
        """For each rank's summary. A rank with nothing to reduce makes none."""
        shapes = (
            tuple(map(len, tile)) if slot else (0,) * (len(tile) or 1)
            for slot, tile in zip(self._slots(), self.layout.tiles, strict=True)
        )
        return Buffer(tuple(shapes), dtype, device)

    def collect(self, op: Op, *summaries: Buffer) -> list[Buffer]:
        """Give each rank all summaries of its own tile, stacked along a new first dim."""
        op.note(Rewrite.STATISTICS, "it reduces over a cut dim")
        every = Indices.span(0, len(self._parts()))
        tiles = self.layout.tiles
        have: Placement = tuple((s, *tile) for s, tile in zip(self._slots(), tiles, strict=True))
        stacked = [
            op.draft.call(aten.unsqueeze.default, each, 0, returns=Buffer.holding(have, each))
            for each in summaries
        ]
        return op.draft.move(stacked, have, tuple((every, *tile) for tile in tiles))

    def _reduced(self) -> Placement:
        return tuple(tuple(tile[dim] for dim in self.dims) for tile in self.source.tiles)

    def _parts(self) -> list[tuple[Indices, ...]]:
        return [part for part in dict.fromkeys(self._reduced()) if volume(part)]

    def _slots(self) -> list[Indices]:
        numbers = {part: Indices.of([i]) for i, part in enumerate(self._parts())}
        return [numbers.get(part, Indices()) for part in self._reduced()]


def moments(op: Op, x: Value, dims: Sequence[int]) -> tuple[Buffer, Buffer]:
    """The variance and the mean of ``x`` over ``dims``, which stay with size 1."""
    parts = Summaries.of(x.layout, dims)
    dtype, device = accumulation_dtype(x.type.dtype), x.type.device
    local = parts.buffer(dtype, device), parts.buffer(dtype, device)
    op.draft.call(_local_moments, op.fetch(x), list(dims), dtype, returns=local)
    merged = tuple(Buffer.holding(parts.layout.tiles, local[0]) for _ in local)
    shares = parts.shares, x.ndim + 1, dtype
    op.draft.call(_merge_moments, *parts.collect(op, *local), *shares, returns=merged)
    return merged[0], merged[1]


def _local_moments(x: Any, dims: list[int], dtype: torch.dtype) -> tuple[Any, Any]:
    both = aten.var_mean.correction(aten.to.dtype(x, dtype), dims, correction=0, keepdim=True)
    return both[0], both[1]


def _merge_moments(
    variances: Any, means: Any, shares: list[float], ndim: int, dtype: torch.dtype
) -> tuple[Any, Any]:
    # The law of total variance. Unlike a mean of squares, it does not cancel at a large mean.
    weights = along_dim(shares, 0, ndim, dtype)
    mean = aten.sum.dim_IntList(aten.mul.Tensor(means, weights), [0])
    spread = aten.add.Tensor(variances, aten.square.default(aten.sub.Tensor(means, mean)))
    return aten.sum.dim_IntList(aten.mul.Tensor(spread, weights), [0]), mean


def reduce_over(
    op: Op, x: Value, dims: Sequence[int], summarise: Any, merge: Any, dtype: torch.dtype
) -> Buffer:
    """``merge(summaries, [0])`` of each tile's ``summarise(tile, dims, keepdim=True)``."""
    parts = Summaries.of(x.layout, dims)
    local = parts.buffer(dtype, x.type.device)
    op.draft.call(_summarise, op.fetch(x), summarise, list(dims), dtype, returns=local)
    merged = Buffer.holding(parts.layout.tiles, local)
    op.draft.call(merge, *parts.collect(op, local), [0], returns=merged)
    return merged


def _summarise(x: Any, summarise: Any, dims: list[int], dtype: torch.dtype) -> Any:
    return summarise(aten.to.dtype(x, dtype), dims, True)
