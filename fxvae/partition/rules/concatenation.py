"""Ops that put tensors side by side, or one inside another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from fxvae.geometry.indices import Indices, Shape, along, locate
from fxvae.geometry.layout import Layout, Split
from fxvae.ir.plan import Buffer, PerRank
from fxvae.partition.context import Op
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Operand, common_layout, keep_tiles, keep_tiles_except
from fxvae.partition.value import Filled, Joined, Need, Value

aten = torch.ops.aten

#: A tensor, and the index at which it starts in the result.
Part = tuple[Value, int]


def _joined_layout(op: Op, dim: int, parts: Sequence[Part]) -> Layout:
    others = [None if own == dim else own for own in range(op.type.ndim)]
    layout = common_layout(op.shape, [Operand(x, others) for x, _ in parts])
    splits = (_joined_split(op, axis, dim, parts) or s for axis, s in enumerate(layout.splits))
    return replace(layout, splits=tuple(splits))


def _joined_split(op: Op, axis: int, dim: int, parts: Sequence[Part]) -> Split | None:
    """Cut ``dim`` so that few elements change rank; None if ``axis`` cuts no part along it."""
    size, count = op.shape[dim], op.draft.grid[axis]
    cut = [
        (split, x.shape[dim], start)
        for x, start in parts
        if (split := x.layout.splits[axis]) and split.dim == dim
    ]
    if not cut:
        return None

    def staying(joined: Split) -> int:
        owned = [joined.owned(r, size) for r in range(count)]
        return sum(
            len(split.owned(r, length).shifted(start) & owned[r])
            for split, length, start in cut
            for r in range(count)
        )

    # One part's cuts carry on through the others if it is most of the result, as an image is among
    # its padding, or if they are periodic, as those of flattened pixels are.
    extended = dict.fromkeys(
        split.shifted(start, length, size)
        for split, length, start in cut
        if 2 * length > size or not split.is_plain(length)
    )
    fresh = op.draft.earlier_split(axis, dim, size) or op.draft.even_split(axis, dim, size)
    return max(filter(None, (*extended, fresh)), key=staying)


@rule(aten.cat.default, always=True)
def cat(op: Op) -> Any:
    if all(x.layout.is_whole for x in op.operands) and not all(map(_is_filled, op.operands)):
        return op.run()
    dim = op["dim"]
    tensors = [_cast(op, x) for x in op["tensors"]]
    parts = list(zip(tensors, accumulate((x.shape[dim] for x in tensors), initial=0), strict=False))
    flat = (part for x in tensors for part in _parts(x, dim))
    return Value(op.type, _joined_layout(op, dim, parts), Joined(tuple(flat), dim))


def _is_filled(x: Value) -> bool:
    """Whether ``x`` is blocks of constants, of which a rank makes only what it goes on to need."""
    if isinstance(x.deferred, Joined):
        return all(map(_is_filled, x.deferred.parts))
    return isinstance(x.deferred, Filled)


def _cast(op: Op, x: Value) -> Value:
    if x.type.dtype == op.type.dtype:
        return x
    cast = Buffer.holding(x.layout.tiles, op.type)
    return op.result(x.layout, op.draft.call(aten.to.dtype, op.fetch(x), cast.dtype, returns=cast))


def _parts(x: Value, dim: int) -> tuple[Value, ...]:
    """A clip that grows frame by frame is joined once."""
    is_pending = not (x.held or x.lodged)
    if isinstance(x.deferred, Joined) and x.deferred.dim == dim and is_pending:
        return x.deferred.parts
    return (x,)


@rule(aten.slice_scatter.default)
def slice_scatter(op: Op) -> Any:
    """Each rank writes the share of the source that lies in its own tile."""
    base, source, dim = op["self"], op["src"], op["dim"] % op.type.ndim
    if dim not in (*base.layout.cut_dims, *source.layout.cut_dims):
        return keep_tiles_except(op, [dim])
    written = range(base.shape[dim])[op["start"] : op["end"] : op["step"]]
    if written.step == 1:
        layout = _joined_layout(op, dim, [(base, 0), (source, written.start)])
    else:
        layout = _interleaved_layout(op, dim, written)
    shares = tuple(along(own, dim, own[dim].places_in(written)) for own in layout.tiles)
    tile, share = op.draft.fetch(Need(base, layout.tiles), Need(source, shares))
    places = [_places(own[dim], written) for own in layout.tiles]
    bounds = [(each.start, each.stop, each.step) for each in places if isinstance(each, range)]
    if len(bounds) == len(places):
        start, end, step = map(PerRank, zip(*bounds, strict=True))
        return op.run(layout, self=tile, src=share, start=start, end=end, step=step)
    shapes = PerRank(tile.shapes)
    return op.compute(layout, _write_at, tile, share, dim, PerRank(places), shapes, op.type.dtype)


def _interleaved_layout(op: Op, dim: int, written: range) -> Layout:
    """The cuts of the base. Where it has none, those of the source, spread out by the step."""
    base, source, step = op["self"], op["src"], written.step
    # Cuts fall between groups of ``step``, so that the writes which fill up a group line up.
    first = written.start // step

    def spread(split: Split) -> Split | None:
        if split.dim != dim:
            return split
        if split.is_plain(len(written)):
            return split.moved(lambda cut: (first + cut) * step, op.shape[dim])
        cuts = tuple(cut * step for cut in split.cuts)
        return Split(dim, cuts, (split.phase - first) % split.period * step)

    pairs = zip(base.layout.splits, source.layout.mapped(op.shape, spread).splits, strict=True)
    return Layout(op.shape, op.draft.grid, tuple(own or other for own, other in pairs))


def _places(owned: Indices, written: range) -> Sequence[int]:
    """Where the written indices lie in a tile: a range, if they are evenly spaced."""
    indices = Indices.of(written[i] for i in owned.places_in(written))
    places = [place for segment in locate(indices, [owned]) for place in segment.positions]
    if not places:
        return range(0)
    even = range(places[0], places[-1] + 1, places[1] - places[0] if len(places) > 1 else 1)
    return even if list(even) == places else places


def _write_at(
    tile: Any, share: Any, dim: int, places: Sequence[int], shape: Shape, dtype: torch.dtype
) -> Any:
    """A gather from the tile and the share side by side, since every target has one."""
    if not places:
        return tile
    sources = torch.arange(shape[dim], device="cpu")
    sources[list(places)] = shape[dim] + torch.arange(len(places), device="cpu")
    both = aten.cat.default([tile, aten.to.dtype(share, dtype)], dim)
    return aten.index_select.default(both, dim, sources)


@rule(aten.select_scatter.default)
def select_scatter(op: Op) -> Any:
    base, source, dim = op["self"], op["src"], op["dim"] % op.type.ndim
    rest = [own for own in range(base.ndim) if own != dim]
    if dim not in base.layout.cut_dims:
        all_ = [own if own in rest else None for own in range(base.ndim)]
        return keep_tiles(op, lambda name, _: all_ if name == "self" else rest)
    if base.gathered:
        return op.run()
    row = op.fetch(source, base.layout.carried(source.shape, {d: i for i, d in enumerate(rest)}))
    index = op["index"] % base.shape[dim]
    places = PerRank(
        len(own[dim] & Indices.span(0, index)) if own[dim] & Indices.of([index]) else None
        for own in base.layout.tiles
    )
    return op.compute(base.layout, _write_row, op.fetch(base), row, dim, places)


def _write_row(tile: Any, row: Any, dim: int, index: int | None) -> Any:
    return tile if index is None else aten.select_scatter.default(tile, row, dim, index)
