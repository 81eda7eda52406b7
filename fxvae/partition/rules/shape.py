"""Rules for ops that rearrange or repeat elements, and leave each element on its rank."""

from __future__ import annotations

from dataclasses import replace

import torch

from fxvae.geometry.indices import Shape, extents
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.geometry.reshape import reshaped
from fxvae.ir.instructions import PerRank
from fxvae.ir.ops import aten
from fxvae.partition.context import RuleContext, Unsplittable, require_unsharded, sharded_dim_error
from fxvae.partition.fallback import note_gather
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Operand, broadcast, keep_shards
from fxvae.partition.value import Filled, RuleResult, Squeezed, Value


def shard_shapes(layout: Layout) -> PerRank:
    return PerRank(list(extents(shard)) for shard in layout.shards)


@rule(aten.full.default, always=True)
def full(op: RuleContext) -> Value:
    """The result is lazy, so no rank makes more of a constant than it needs."""
    return Value(op.type, Layout(op.shape, op.builder.grid), Filled(op["fill_value"]))


@rule(aten.reshape.default, always=True)
def reshape(op: RuleContext) -> RuleResult:
    x = op.input
    if x.shape == op.shape:
        return x
    if x.layout.is_replicated:
        return op.run()
    if [n for n in x.shape if n != 1] == [n for n in op.shape if n != 1]:
        return squeezed(op, x)
    layouts = reshaped(x.layout, op.shape)
    if layouts is None:
        raise Unsplittable(f"no sharding of {list(op.shape)} matches {x.type} ({x.layout})")
    before, after = layouts
    return op.compute(after, aten.reshape.default, op.fetch(x, before), shard_shapes(after))


def squeezed(op: RuleContext, x: Value) -> Value:
    """Return the lazy result of an op that only adds or drops dims of size 1."""
    old, new = ([dim for dim, n in enumerate(shape) if n != 1] for shape in (x.shape, op.shape))
    return Value(op.type, x.layout.carried(op.shape, dict(zip(old, new, strict=True))), Squeezed(x))


@rule(aten.permute.default)
def permute(op: RuleContext) -> RuleResult:
    return keep_shards(op, lambda _, x: [op["dims"].index(dim) for dim in range(x.ndim)])


@rule(aten.view_as_real, aten.view_as_complex, aten.view.dtype, always=True)
def reinterpret(op: RuleContext) -> RuleResult:
    """Only the last dim changes, so it is gathered if it is sharded.

    To regroup bytes, torch requires certain strides and offsets, so the operand is copied first.
    """
    x, last = op.input, op.input.ndim - 1
    layout = x.layout
    if last in layout.sharded_dims and op.shape[last : last + 1] != x.shape[last:]:
        note_gather(op, str(sharded_dim_error(x, last, "regroups bytes")))
        layout = layout.replicated()
    shard, regroups = op.fetch(x, layout), x.type.dtype.itemsize != op.type.dtype.itemsize
    if regroups and op.target is not aten.view_as_real.default:
        dense = {"memory_format": torch.contiguous_format}
        shard = op.builder.call(aten.clone.default, shard, returns=replace(shard), **dense)
    return op.run(layout.carried(op.shape), self=shard)


@rule(aten.expand.default)
def expand(op: RuleContext) -> RuleResult:
    x = op.input
    layout = Operand(x, broadcast(x, op.type.ndim)).layout_in(op.shape)
    return op.run(layout, self=op.fetch(x), size=shard_shapes(layout))


@rule(aten.repeat.default)
def repeat(op: RuleContext) -> RuleResult:
    """A repeated dim keeps its sharding, which becomes periodic. It must hold complete periods."""
    x = op.input

    def repeated(sharding: DimSharding) -> DimSharding:
        dim = sharding.dim + op.type.ndim - x.ndim
        if op["repeats"][dim] != 1 and x.shape[sharding.dim] % sharding.period:
            raise sharded_dim_error(x, sharding.dim, "repeats")
        return replace(sharding, dim=dim)

    return op.run(x.layout.mapped(op.shape, repeated), self=op.fetch(x))


@rule(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def pixel_shuffle(op: RuleContext) -> RuleResult:
    """Scale the cuts of H and W. To unshuffle, first move them to the edges of the blocks."""
    x = op.input
    require_unsharded(x, [x.ndim - 3], "shuffles")

    def scaled(sharding: DimSharding, source: Shape, target: Shape) -> DimSharding | None:
        old, new = source[sharding.dim], target[sharding.dim]
        if old == new:
            return sharding
        if not sharding.is_plain(old):
            raise sharded_dim_error(x, sharding.dim, "shuffles")
        return sharding.moved(lambda cut: (cut * new + old // 2) // old, new)

    after = x.layout.mapped(op.shape, lambda sharding: scaled(sharding, x.shape, op.shape))
    before = after.mapped(x.shape, lambda sharding: scaled(sharding, op.shape, x.shape))
    return op.run(after, self=op.fetch(x, before))
