"""Rules for ops that put tensors side by side, or write one into another."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices, Shape, along, locate
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.ir.instructions import PerRank
from fxvae.ir.ops import aten
from fxvae.partition.context import RuleContext
from fxvae.partition.registry import rule
from fxvae.partition.strategies import aligned
from fxvae.partition.value import Filled, Joined, RegionRequest, RuleResult, Value

#: A tensor, and the index at which it starts in the result.
Part = tuple[Value, int]


def _joined_layout(op: RuleContext, dim: int, parts: Sequence[Part]) -> Layout:
    """Choose the layout of a result that is assembled from ``parts`` along ``dim``."""
    others = [None if own == dim else own for own in range(op.type.ndim)]
    common = aligned.common_layout(op.shape, [aligned.Operand(x, others) for x, _ in parts])
    shardings = tuple(_joined_sharding(op, axis, dim, parts) for axis in range(len(common.grid)))
    return Layout(op.shape, common.grid, shardings).filled_from(common)


def _joined_sharding(
    op: RuleContext, axis: int, dim: int, parts: Sequence[Part]
) -> DimSharding | None:
    """Shard ``dim`` so that few elements change rank, or not at all if ``axis`` shards no part."""
    size, count = op.shape[dim], op.builder.grid[axis]
    sharded = [
        (sharding, x.shape[dim], start)
        for x, start in parts
        if (sharding := x.layout.shardings[axis]) and sharding.dim == dim
    ]
    if not sharded:
        return None

    def staying(joined: DimSharding) -> int:
        """Count the indices that keep their owner under ``joined``."""
        owned = [joined.owned(r, size) for r in range(count)]
        return sum(
            len(sharding.owned(r, length).shifted(start) & owned[r])
            for sharding, length, start in sharded
            for r in range(count)
        )

    # A part's sharding may be extended over the others if that part is most of the result, as an
    # image is among its padding, or if it is periodic, as that of flattened pixels is.
    extended = dict.fromkeys(
        sharding.shifted(start, length, size)
        for sharding, length, start in sharded
        if 2 * length > size or not sharding.is_plain(length)
    )
    earlier = op.builder.earlier_sharding(axis, dim, size)
    fresh = earlier or op.builder.even_sharding(axis, dim, size)
    return max(filter(None, (*extended, fresh)), key=staying)


@rule(aten.cat.default, always=True)
def cat(op: RuleContext) -> RuleResult:
    """The result is lazy, so each rank later joins only the regions that it needs."""
    if all(x.layout.is_replicated for x in op.operands) and not all(map(_is_filled, op.operands)):
        return op.run()
    dim = op["dim"]
    tensors = [_cast(op, x) for x in op["tensors"]]
    parts = list(zip(tensors, accumulate((x.shape[dim] for x in tensors), initial=0), strict=False))
    flat = (part for x in tensors for part in _parts(x, dim))
    return Value(op.type, _joined_layout(op, dim, parts), Joined(tuple(flat), dim))


def _is_filled(x: Value) -> bool:
    """Whether ``x`` consists of blocks of constants, which a rank makes only as it needs them."""
    if isinstance(x.lazy, Joined):
        return all(map(_is_filled, x.lazy.parts))
    return isinstance(x.lazy, Filled)


def _cast(op: RuleContext, x: Value) -> Value:
    dtype = op.type.dtype
    return x if x.type.dtype == dtype else op.compute(x.layout, aten.to.dtype, op.fetch(x), dtype)


def _parts(x: Value, dim: int) -> tuple[Value, ...]:
    """Flatten a concatenation that nothing has read, so a clip that grows is joined only once."""
    is_pending = not (x.materialized or x.views)
    if isinstance(x.lazy, Joined) and x.lazy.dim == dim and is_pending:
        return x.lazy.parts
    return (x,)


@rule(aten.slice_scatter.default)
def slice_scatter(op: RuleContext) -> RuleResult:
    """Each rank writes the part of the source that lands in its own shard."""
    base, source, dim = op["self"], op["src"], op["dim"] % op.type.ndim
    if dim not in (*base.layout.sharded_dims, *source.layout.sharded_dims):
        return aligned.keep_shards_except(op, [dim])
    written = range(base.shape[dim])[op["start"] : op["end"] : op["step"]]
    if written.step == 1:
        layout = _joined_layout(op, dim, [(base, 0), (source, written.start)])
    else:
        layout = _interleaved_layout(op, dim, written)
    shares = tuple(along(own, dim, own[dim].places_in(written)) for own in layout.shards)
    requests = RegionRequest(base, layout.shards), RegionRequest(source, shares)
    shard, share = op.builder.fetch(*requests)
    places = [_places(own[dim], written) for own in layout.shards]
    bounds = [(each.start, each.stop, each.step) for each in places if isinstance(each, range)]
    if len(bounds) == len(places):
        start, end, step = map(PerRank, zip(*bounds, strict=True))
        return op.run(layout, self=shard, src=share, start=start, end=end, step=step)
    shapes = PerRank(shard.shapes)
    return op.compute(layout, _write_at, shard, share, dim, PerRank(places), shapes, op.type.dtype)


def _interleaved_layout(op: RuleContext, dim: int, written: range) -> Layout:
    """Keep the shardings of the base, or else take the source's, stretched by the step."""
    base, source, step = op.input, op["src"], written.step
    # Cuts fall between groups of ``step``, so that the writes which fill up a group line up.
    first = written.start // step

    def spread(sharding: DimSharding) -> DimSharding | None:
        if sharding.dim != dim:
            return sharding
        if sharding.is_plain(len(written)):
            return sharding.moved(lambda cut: (first + cut) * step, op.shape[dim])
        cuts = tuple(cut * step for cut in sharding.cuts)
        return DimSharding(dim, cuts, (sharding.phase - first) % sharding.period * step)

    return base.layout.filled_from(source.layout.mapped(op.shape, spread))


def _places(owned: Indices, written: range) -> Sequence[int]:
    """Return the positions of the written indices in a shard, as a range if evenly spaced."""
    indices = Indices.of(written[i] for i in owned.places_in(written))
    places = [place for segment in locate(indices, [owned]) for place in segment.positions]
    if not places:
        return range(0)
    even = range(places[0], places[-1] + 1, places[1] - places[0] if len(places) > 1 else 1)
    return even if list(even) == places else places


def _write_at(
    shard: Tensor, share: Tensor, dim: int, places: Sequence[int], shape: Shape, dtype: torch.dtype
) -> Tensor:
    """Write ``share`` at uneven ``places``. It is done as a gather, since every target has one."""
    if not places:
        return shard
    sources = torch.arange(shape[dim], device="cpu")
    sources[list(places)] = shape[dim] + torch.arange(len(places), device="cpu")
    both = aten.cat.default([shard, aten.to.dtype(share, dtype)], dim)
    return aten.index_select.default(both, dim, sources)


@rule(aten.select_scatter.default)
def select_scatter(op: RuleContext) -> RuleResult:
    """Along a sharded dim, all ranks fetch the row, and only its owners write it."""
    base, source, dim = op["self"], op["src"], op["dim"] % op.type.ndim
    rest = [own for own in range(base.ndim) if own != dim]
    if dim not in base.layout.sharded_dims:
        all_ = [own if own in rest else None for own in range(base.ndim)]
        return aligned.keep_shards(op, lambda name, _: all_ if name == "self" else rest)
    if base.gathered:
        return op.run()
    row = op.fetch(source, base.layout.carried(source.shape, {d: i for i, d in enumerate(rest)}))
    index = op["index"] % base.shape[dim]
    places = PerRank(
        len(own[dim] & Indices.span(0, index)) if own[dim] & Indices.of([index]) else None
        for own in base.layout.shards
    )
    return op.compute(base.layout, _write_row, op.fetch(base), row, dim, places)


def _write_row(shard: Tensor, row: Tensor, dim: int, index: int | None) -> Tensor:
    return shard if index is None else aten.select_scatter.default(shard, row, dim, index)
