"""Shards ops whose operands line up with their result dim by dim, as in an einsum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from fxvae.geometry.indices import Shape
from fxvae.geometry.layout import Layout
from fxvae.partition.context import RuleContext, require_unsharded
from fxvae.partition.value import RegionRequest, RuleResult, Value, map_values
from fxvae.support.trees import leaves

#: For each dim of an operand, the dim of the result that it follows, or None if each element of
#: the result may read all of it.
Dims = Sequence[int | None]
#: Gives the :data:`Dims` of a tensor argument, from its name in the schema and its value.
DimsOf = Callable[[str, Value], Dims]


class Operand(NamedTuple):
    """A tensor argument, with the dim of the result that each of its dims follows."""

    value: Value
    dims: Dims

    def layout_in(self, shape: Shape) -> Layout:
        """Carry this operand's shardings over to the dims of ``shape`` that they follow."""
        dims = {own: dim for own, dim in enumerate(self.dims) if dim is not None}
        return self.value.layout.carried(shape, dims)

    def under(self, layout: Layout) -> RegionRequest:
        """Request what each rank needs of this operand to make its shard of ``layout``."""
        dims = {dim: own for own, dim in enumerate(self.dims) if dim is not None}
        return RegionRequest(self.value, layout.carried(self.value.shape, dims).shards)


def broadcast(value: Value, ndim: int) -> list[int | None]:
    """Return the dims that ``value`` follows when it is broadcast to ``ndim`` dims."""
    return list(range(ndim - value.ndim, ndim))


def common_layout(shape: Shape, operands: Sequence[Operand]) -> Layout:
    """Shard ``shape`` like the largest operand, so that the least data moves.

    A grid axis that this operand leaves unused is taken from the next largest.
    """
    ranked = sorted(operands, key=lambda o: (-o.value.type.numel, o.value.layout.largest_shard))
    layouts = [operand.layout_in(shape) for operand in ranked]
    return reduce(Layout.filled_from, layouts)


def _operands(op: RuleContext, dims: DimsOf) -> list[Operand]:
    named = ((name, x) for name, argument in op.args.items() for x in leaves(argument, Value))
    return [Operand(value, dims(name, value)) for name, value in named]


def aligned_layout(op: RuleContext, dims: DimsOf, verb: str = "works") -> Layout:
    """Return the layout of the result, or refuse if an operand is sharded along a mixed dim.

    A dim is mixed if it follows no dim of the result. ``verb`` says what the op does along it, as
    in "it sorts along dim 2".
    """
    operands = _operands(op, dims)
    for value, followed in operands:
        require_unsharded(value, [own for own, dim in enumerate(followed) if dim is None], verb)
    return common_layout(op.shape, operands)


def fetch_aligned(op: RuleContext, layout: Layout, dims: DimsOf) -> dict[str, Any]:
    """Fetch every tensor argument as ``layout`` needs it, and return them by name."""
    buffers = iter(op.builder.fetch(*(operand.under(layout) for operand in _operands(op, dims))))
    tensors = {name: argument for name, argument in op.args.items() if leaves(argument, Value)}
    return {name: map_values(lambda _: next(buffers), arg) for name, arg in tensors.items()}


def keep_shards(op: RuleContext, dims: DimsOf, verb: str = "works") -> RuleResult:
    """Run the op on each rank's shards. Operands that are sharded differently are resharded."""
    layout = aligned_layout(op, dims, verb)
    return op.run(layout, **fetch_aligned(op, layout, dims))


def keep_shards_except(op: RuleContext, mixed: Sequence[int], verb: str = "works") -> RuleResult:
    """Like :func:`keep_shards`, for an op that is pointwise except along the dims ``mixed``."""
    ndim = op.type.ndim
    mixed = [dim % ndim for dim in mixed]

    def dims(name: str, value: Value) -> Dims:
        return [None if dim in mixed else dim for dim in broadcast(value, ndim)]

    return keep_shards(op, dims, verb)
