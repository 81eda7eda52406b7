"""Ops whose operands line up with their result dim by dim, as in an einsum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fxvae.geometry.indices import Shape
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.partition.context import RuleContext, sharded_dim_error
from fxvae.partition.value import RegionRequest, Value
from fxvae.support.trees import leaves, map_leaves

#: For each dim of an operand, the dim of the result that it follows, or None if each element of
#: the result may read all of it.
Dims = Sequence[int | None]
#: The dims of each tensor argument, given its name.
DimsOf = Callable[[str, Value], Dims]


class Operand(NamedTuple):
    value: Value
    dims: Dims

    def layout_in(self, shape: Shape) -> Layout:
        """This operand's cuts, on the dims of ``shape`` that they follow."""
        dims = {own: dim for own, dim in enumerate(self.dims) if dim is not None}
        return self.value.layout.carried(shape, dims)

    def under(self, layout: Layout) -> RegionRequest:
        """What each rank needs of this operand to make its tile of ``layout``."""
        dims = {dim: own for own, dim in enumerate(self.dims) if dim is not None}
        return RegionRequest(self.value, layout.carried(self.value.shape, dims).shards)


def broadcast(value: Value, ndim: int) -> list[int | None]:
    """The dims that ``value`` follows when it is broadcast to ``ndim`` dims."""
    return list(range(ndim - value.ndim, ndim))


def common_layout(shape: Shape, operands: Sequence[Operand]) -> Layout:
    """Cut ``shape`` like the largest operand, so that the least data moves."""
    ranked = sorted(operands, key=lambda o: (-o.value.type.numel, o.value.layout.largest_shard))
    layouts = [operand.layout_in(shape) for operand in ranked]

    def first(shardings: tuple[DimSharding | None, ...]) -> DimSharding | None:
        return next(filter(None, shardings), None)

    shardings = tuple(map(first, zip(*(layout.shardings for layout in layouts), strict=True)))
    return Layout(shape, layouts[0].grid, shardings)


def _operands(op: RuleContext, dims: DimsOf) -> list[Operand]:
    named = ((name, x) for name, argument in op.args.items() for x in leaves(argument, Value))
    return [Operand(value, dims(name, value)) for name, value in named]


def aligned_layout(op: RuleContext, dims: DimsOf, verb: str = "works") -> Layout:
    """The layout of the result, provided that no operand is cut along a dim that it needs whole."""
    operands = _operands(op, dims)
    for value, followed in operands:
        for dim in value.layout.sharded_dims:
            if followed[dim] is None:
                raise sharded_dim_error(value, dim, verb)
    return common_layout(op.shape, operands)


def fetch_aligned(op: RuleContext, layout: Layout, dims: DimsOf) -> dict[str, Any]:
    """Fetch every tensor argument as ``layout`` needs it, and return them by name."""
    buffers = iter(op.builder.fetch(*(operand.under(layout) for operand in _operands(op, dims))))
    return {
        name: map_leaves(lambda leaf: next(buffers) if isinstance(leaf, Value) else leaf, argument)
        for name, argument in op.args.items()
        if leaves(argument, Value)
    }


def keep_shards(op: RuleContext, dims: DimsOf, verb: str = "works") -> Any:
    """Run the op on each rank's tiles."""
    layout = aligned_layout(op, dims, verb)
    return op.run(layout, **fetch_aligned(op, layout, dims))


def keep_shards_except(op: RuleContext, whole: Sequence[int], verb: str = "works") -> Any:
    """:func:`keep_shards` for an op that is pointwise but for the dims ``whole`` of its result."""
    ndim = op.type.ndim
    mixed = {dim % ndim for dim in whole}

    def dims(name: str, value: Value) -> Dims:
        return [None if dim in mixed else dim for dim in broadcast(value, ndim)]

    return keep_shards(op, dims, verb)
