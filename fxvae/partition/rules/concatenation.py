"""Ops that put tensors side by side, or one inside another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from fxvae.geometry.indices import Indices, Shape, along, locate
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.partition.context import RuleContext
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import (
    Operand,
    common_layout,
    keep_shards,
    keep_shards_except,
)
from fxvae.partition.value import Filled, Joined, RegionRequest, Value

aten = torch.ops.aten

#: A tensor, and the index at which it starts in the result.
Part = tuple[Value, int]


def _joined_layout(op: RuleContext, dim: int, parts: Sequence[Part]) -> Layout:
    others = [None if own == dim else own for own in range(op.type.ndim)]
    layout = common_layout(op.shape, [Operand(x, others) for x, _ in parts])
    shardings = (
        _joined_sharding(op, axis, dim, parts) or s for axis, s in enumerate(layout.shardings)
    )
    return replace(layout, shardings=tuple(shardings))


def _joined_sharding(
    op: RuleContext, axis: int, dim: int, parts: Sequence[Part]
) -> DimSharding | None:
    """Cut ``dim`` so that few elements change rank; None if ``axis`` cuts no part along it."""
    size, count = op.shape[dim], op.builder.grid[axis]
    cut = [
        (sharding, x.shape[dim], start)
        for x, start in parts
        if (sharding := x.layout.shardings[axis]) and sharding.dim == dim
    ]
    if not cut:
        return None

    def staying(joined: DimSharding) -> int:
        owned = [joined.owned(r, size) for r in range(count)]
        return sum(
            len(sharding.owned(r, length).shifted(start) & owned[r])
            for sharding, length, start in cut
            for r in range(count)
        )

    # One part's cuts carry on through the others if it is most of the result, as an image is among
    # its padding, or if they are periodic, as those of flattened pixels are.
    extended = dict.fromkeys(
        sharding.shifted(start, length, size)
        for sharding, length, start in cut
        if 2 * length > size or not sharding.is_plain(length)
    )
    fresh = op.builder.earlier_sharding(axis, dim, size) or op.builder.even_sharding(
        axis, dim, size
    )
    return max(filter(None, (*extended, fresh)), key=staying)


@rule(aten.cat.default, always=True)
def cat(op: RuleContext) -> Any:
    if all(x.layout.is_replicated for x in op.operands) and not all(map(_is_filled, op.operands)):
        return op.run()
    dim = op["dim"]
    tensors = [_cast(op, x) for x in op["tensors"]]
    parts = list(zip(tensors, accumulate((x.shape[dim] for x in tensors), initial=0), strict=False))
    flat = (part for x in tensors for part in _parts(x, dim))
    return Value(op.type, _joined_layout(op, dim, parts), Joined(tuple(flat), dim))


def _is_filled(x: Value) -> bool:
    """Whether ``x`` is blocks of constants, of which a rank makes only what it goes on to need."""
    if isinstance(x.lazy, Joined):
        return all(map(_is_filled, x.lazy.parts))
    return isinstance(x.lazy, Filled)


def _cast(op: RuleContext, x: Value) -> Value:
    if x.type.dtype == op.type.dtype:
        return x
    cast = Buffer.holding(x.layout.shards, op.type)
    return op.result(
        x.layout, op.builder.call(aten.to.dtype, op.fetch(x), cast.dtype, returns=cast)
    )


def _parts(x: Value, dim: int) -> tuple[Value, ...]:
    """A clip that grows frame by frame is joined once."""
    is_pending = not (x.materialized or x.views)
    if isinstance(x.lazy, Joined) and x.lazy.dim == dim and is_pending:
        return x.lazy.parts
    return (x,)


@rule(aten.slice_scatter.default)
def slice_scatter(op: RuleContext) -> Any:
    """Each rank writes the share of the source that lies in its own tile."""
    base, source, dim = op["self"], op["src"], op["dim"] % op.type.ndim
    if dim not in (*base.layout.sharded_dims, *source.layout.sharded_dims):
        return keep_shards_except(op, [dim])
    written = range(base.shape[dim])[op["start"] : op["end"] : op["step"]]
    if written.step == 1:
        layout = _joined_layout(op, dim, [(base, 0), (source, written.start)])
    else:
        layout = _interleaved_layout(op, dim, written)
    shares = tuple(along(own, dim, own[dim].places_in(written)) for own in layout.shards)
    shard, share = op.builder.fetch(
        RegionRequest(base, layout.shards), RegionRequest(source, shares)
    )
    places = [_places(own[dim], written) for own in layout.shards]
    bounds = [(each.start, each.stop, each.step) for each in places if isinstance(each, range)]
    if len(bounds) == len(places):
        start, end, step = map(PerRank, zip(*bounds, strict=True))
        return op.run(layout, self=shard, src=share, start=start, end=end, step=step)
    shapes = PerRank(shard.shapes)
    return op.compute(layout, _write_at, shard, share, dim, PerRank(places), shapes, op.type.dtype)


def _interleaved_layout(op: RuleContext, dim: int, written: range) -> Layout:
    """The cuts of the base. Where it has none, those of the source, spread out by the step."""
    base, source, step = op["self"], op["src"], written.step
    # Cuts fall between groups of ``step``, so that the writes which fill up a group line up.
    first = written.start // step

    def spread(sharding: DimSharding) -> DimSharding | None:
        if sharding.dim != dim:
            return sharding
        if sharding.is_plain(len(written)):
            return sharding.moved(lambda cut: (first + cut) * step, op.shape[dim])
        cuts = tuple(cut * step for cut in sharding.cuts)
        return DimSharding(dim, cuts, (sharding.phase - first) % sharding.period * step)

    pairs = zip(
        base.layout.shardings, source.layout.mapped(op.shape, spread).shardings, strict=True
    )
    return Layout(op.shape, op.builder.grid, tuple(own or other for own, other in pairs))


def _places(owned: Indices, written: range) -> Sequence[int]:
    """Where the written indices lie in a tile: a range, if they are evenly spaced."""
    indices = Indices.of(written[i] for i in owned.places_in(written))
    places = [place for segment in locate(indices, [owned]) for place in segment.positions]
    if not places:
        return range(0)
    even = range(places[0], places[-1] + 1, places[1] - places[0] if len(places) > 1 else 1)
    return even if list(even) == places else places


def _write_at(
    shard: Any, share: Any, dim: int, places: Sequence[int], shape: Shape, dtype: torch.dtype
) -> Any:
    """A gather from the tile and the share side by side, since every target has one."""
    if not places:
        return shard
    sources = torch.arange(shape[dim], device="cpu")
    sources[list(places)] = shape[dim] + torch.arange(len(places), device="cpu")
    both = aten.cat.default([shard, aten.to.dtype(share, dtype)], dim)
    return aten.index_select.default(both, dim, sources)


@rule(aten.select_scatter.default)
def select_scatter(op: RuleContext) -> Any:
    base, source, dim = op["self"], op["src"], op["dim"] % op.type.ndim
    rest = [own for own in range(base.ndim) if own != dim]
    if dim not in base.layout.sharded_dims:
        all_ = [own if own in rest else None for own in range(base.ndim)]
        return keep_shards(op, lambda name, _: all_ if name == "self" else rest)
    if base.gathered:
        return op.run()
    row = op.fetch(source, base.layout.carried(source.shape, {d: i for i, d in enumerate(rest)}))
    index = op["index"] % base.shape[dim]
    places = PerRank(
        len(own[dim] & Indices.span(0, index)) if own[dim] & Indices.of([index]) else None
        for own in base.layout.shards
    )
    return op.compute(base.layout, _write_row, op.fetch(base), row, dim, places)


def _write_row(shard: Any, row: Any, dim: int, index: int | None) -> Any:
    return shard if index is None else aten.select_scatter.default(shard, row, dim, index)
