"""Ops that rearrange or repeat elements, and leave each with its rank."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fxvae.geometry.indices import extents
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.geometry.reshape import reshaped
from fxvae.ir.instructions import PerRank
from fxvae.partition.context import RuleContext, Unsplittable, sharded_dim_error
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Operand, broadcast, keep_shards
from fxvae.partition.value import Filled, Squeezed, Value

aten = torch.ops.aten


def shard_shapes(layout: Layout) -> PerRank:
    return PerRank(list(extents(shard)) for shard in layout.shards)


@rule(aten.full.default, always=True)
def full(op: RuleContext) -> Value:
    """No rank makes more of a constant than it goes on to need."""
    return Value(op.type, Layout(op.shape, op.builder.grid), Filled(op["fill_value"]))


@rule(aten.reshape.default, always=True)
def reshape(op: RuleContext) -> Any:
    x = op.input
    if x.shape == op.shape:
        return x
    if x.layout.is_replicated:
        return op.run()
    if [n for n in x.shape if n != 1] == [n for n in op.shape if n != 1]:
        return squeezed(op, x)
    layouts = reshaped(x.layout, op.shape)
    if layouts is None:
        raise Unsplittable(
            f"the tiles of {x.type} ({x.layout}) are no tiles of a {list(op.shape)} tensor"
        )
    before, after = layouts
    return op.compute(after, aten.reshape.default, op.fetch(x, before), shard_shapes(after))


def squeezed(op: RuleContext, x: Value) -> Value:
    """The result of an op that only adds or drops dims of size 1."""
    old, new = ([dim for dim, n in enumerate(shape) if n != 1] for shape in (x.shape, op.shape))
    return Value(op.type, x.layout.carried(op.shape, dict(zip(old, new, strict=True))), Squeezed(x))


@rule(aten.permute.default)
def permute(op: RuleContext) -> Any:
    return keep_shards(op, lambda _, x: [op["dims"].index(dim) for dim in range(x.ndim)])


@rule(aten.unfold.default)
def unfold(op: RuleContext) -> Any:
    along = op["dimension"] % op.input.ndim
    return keep_shards(
        op, lambda _, x: [None if d == along else d for d in range(x.ndim)], "slides"
    )


@rule(aten.view_as_real, aten.view_as_complex, aten.view.dtype, always=True)
def reinterpret(op: RuleContext) -> Any:
    """Only the last dim changes. To regroup bytes, torch asks for certain strides and offsets."""
    x = op.input
    for dim in x.layout.sharded_dims:
        if op.shape[dim : dim + 1] != (x.shape[dim],):
            raise sharded_dim_error(x, dim, "regroups bytes")
    shard = op.fetch(x)
    if (
        op.target is not aten.view_as_real.default
        and shard.dtype.itemsize != op.type.dtype.itemsize
    ):
        dense = torch.contiguous_format
        shard = op.builder.call(
            aten.clone.default, shard, memory_format=dense, returns=replace(shard)
        )
    return op.run(x.layout.carried(op.shape), self=shard)


@rule(aten.expand.default)
def expand(op: RuleContext) -> Any:
    x = op.input
    layout = Operand(x, broadcast(x, op.type.ndim)).layout_in(op.shape)
    return op.run(layout, self=op.fetch(x), size=shard_shapes(layout))


@rule(aten.repeat.default)
def repeat(op: RuleContext) -> Any:
    """A dim of whole periods, repeated, is more such periods."""
    x = op.input

    def repeated(sharding: DimSharding) -> DimSharding:
        dim = sharding.dim + op.type.ndim - x.ndim
        if op["repeats"][dim] != 1 and x.shape[sharding.dim] % sharding.period:
            raise sharded_dim_error(x, sharding.dim, "repeats")
        return replace(sharding, dim=dim)

    return op.run(x.layout.mapped(op.shape, repeated), self=op.fetch(x))


@rule(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def pixel_shuffle(op: RuleContext) -> Any:
    """The cuts of H and W scale. To unshuffle, they first move to the edges of blocks."""
    x, channels = op.input, op.input.ndim - 3
    if channels in x.layout.sharded_dims:
        raise sharded_dim_error(x, channels, "shuffles")

    def scaled(sharding: DimSharding, source: Layout, target: Layout) -> DimSharding | None:
        old, new = source.shape[sharding.dim], target.shape[sharding.dim]
        if old == new:
            return sharding
        if not sharding.is_plain(old):
            raise sharded_dim_error(x, sharding.dim, "shuffles")
        return sharding.moved(lambda cut: (cut * new + old // 2) // old, new)

    whole = Layout(op.shape, op.builder.grid)
    after = x.layout.mapped(op.shape, lambda sharding: scaled(sharding, x.layout, whole))
    before = after.mapped(x.shape, lambda sharding: scaled(sharding, whole, x.layout))
    return op.run(after, self=op.fetch(x, before))
