"""Ops that rearrange or repeat elements, and leave each with its rank."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fxvae.geometry.indices import extents
from fxvae.geometry.layout import Layout, Split
from fxvae.geometry.reshape import reshaped
from fxvae.ir.plan import PerRank
from fxvae.partition.context import Op, Unsplittable, cut_error
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Operand, broadcast, keep_tiles
from fxvae.partition.value import Filled, Squeezed, Value

aten = torch.ops.aten


def tile_shapes(layout: Layout) -> PerRank:
    return PerRank(list(extents(tile)) for tile in layout.tiles)


@rule(aten.full.default, always=True)
def full(op: Op) -> Value:
    """No rank makes more of a constant than it goes on to need."""
    return Value(op.type, Layout(op.shape, op.draft.grid), Filled(op["fill_value"]))


@rule(aten.reshape.default, always=True)
def reshape(op: Op) -> Any:
    x = op.input
    if x.shape == op.shape:
        return x
    if x.layout.is_whole:
        return op.run()
    if [n for n in x.shape if n != 1] == [n for n in op.shape if n != 1]:
        return squeezed(op, x)
    layouts = reshaped(x.layout, op.shape)
    if layouts is None:
        raise Unsplittable(
            f"the tiles of {x.type} ({x.layout}) are no tiles of a {list(op.shape)} tensor"
        )
    before, after = layouts
    return op.compute(after, aten.reshape.default, op.fetch(x, before), tile_shapes(after))


def squeezed(op: Op, x: Value) -> Value:
    """The result of an op that only adds or drops dims of size 1."""
    old, new = ([dim for dim, n in enumerate(shape) if n != 1] for shape in (x.shape, op.shape))
    return Value(op.type, x.layout.carried(op.shape, dict(zip(old, new, strict=True))), Squeezed(x))


@rule(aten.permute.default)
def permute(op: Op) -> Any:
    return keep_tiles(op, lambda _, x: [op["dims"].index(dim) for dim in range(x.ndim)])


@rule(aten.unfold.default)
def unfold(op: Op) -> Any:
    along = op["dimension"] % op.input.ndim
    return keep_tiles(op, lambda _, x: [None if d == along else d for d in range(x.ndim)], "slides")


@rule(aten.view_as_real, aten.view_as_complex, aten.view.dtype, always=True)
def reinterpret(op: Op) -> Any:
    """Only the last dim changes. To regroup bytes, torch asks for certain strides and offsets."""
    x = op.input
    for dim in x.layout.cut_dims:
        if op.shape[dim : dim + 1] != (x.shape[dim],):
            raise cut_error(x, dim, "regroups bytes")
    tile = op.fetch(x)
    if op.target is not aten.view_as_real.default and tile.dtype.itemsize != op.type.dtype.itemsize:
        dense = torch.contiguous_format
        tile = op.draft.call(aten.clone.default, tile, memory_format=dense, returns=replace(tile))
    return op.run(x.layout.carried(op.shape), self=tile)


@rule(aten.expand.default)
def expand(op: Op) -> Any:
    x = op.input
    layout = Operand(x, broadcast(x, op.type.ndim)).cuts_in(op.shape)
    return op.run(layout, self=op.fetch(x), size=tile_shapes(layout))


@rule(aten.repeat.default)
def repeat(op: Op) -> Any:
    """A dim of whole periods, repeated, is more such periods."""
    x = op.input

    def repeated(split: Split) -> Split:
        dim = split.dim + op.type.ndim - x.ndim
        if op["repeats"][dim] != 1 and x.shape[split.dim] % split.period:
            raise cut_error(x, split.dim, "repeats")
        return replace(split, dim=dim)

    return op.run(x.layout.mapped(op.shape, repeated), self=op.fetch(x))


@rule(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def pixel_shuffle(op: Op) -> Any:
    """The cuts of H and W scale. To unshuffle, they first move to the edges of blocks."""
    x, channels = op.input, op.input.ndim - 3
    if channels in x.layout.cut_dims:
        raise cut_error(x, channels, "shuffles")

    def scaled(split: Split, source: Layout, target: Layout) -> Split | None:
        old, new = source.shape[split.dim], target.shape[split.dim]
        if old == new:
            return split
        if not split.is_plain(old):
            raise cut_error(x, split.dim, "shuffles")
        return split.moved(lambda cut: (cut * new + old // 2) // old, new)

    whole = Layout(op.shape, op.draft.grid)
    after = x.layout.mapped(op.shape, lambda split: scaled(split, x.layout, whole))
    before = after.mapped(x.shape, lambda split: scaled(split, whole, x.layout))
    return op.run(after, self=op.fetch(x, before))
