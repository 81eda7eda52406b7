"""Restates a mask as a formula in the coordinates of a query and a key.

Those coordinates span a space of ``[batch, *queries' grid, *keys' grid]``. Each tensor on the way
to the mask is taken at the indices that a point of this space reads, and is held once along each
dim on which it does not depend. So ``token // width`` shrinks to one value for each row. Whatever
is then small is computed. The rest stays a formula, such as the ``&`` of one table for rows and one
for columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.geometry.indices import Shape, along
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import ancestors, arguments, aten, is_elementwise
from fxvae.simplify.constants import evaluate, evaluate_in_full, is_computable, operands_on_cpu
from fxvae.support.trees import leaves, map_leaves

#: The most elements of a table over both queries and keys that is computed.
_SMALL = 2**20
#: A tensor of positions may have this many values for each token, such as its coordinates.
_PER_TOKEN = 8
#: Elementwise, but not tagged so.
_UNTAGGED = (aten.floor_divide, aten.masked_fill, aten.rsub, aten.where)
#: A reduction over a few coordinates is a chain of these.
_REDUCTIONS = {
    aten.all: aten.logical_and.default,
    aten.any: aten.logical_or.default,
    aten.amax: aten.maximum.default,
    aten.amin: aten.minimum.default,
}


class Unreadable(Exception):
    """The mask is not known to give each query a box of keys."""


@dataclass(frozen=True)
class Space:
    queries: Shape
    keys: Shape

    @property
    def ndim(self) -> int:
        return 1 + 2 * len(self.queries)

    def dims(self, axis: int) -> tuple[int, int]:
        """The dims of the space along which the query and the key move on one axis of the grid."""
        return 1 + axis, 1 + len(self.queries) + axis


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise call that is too large to compute. Its operands are terms and numbers."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: Shape
    dtype: torch.dtype

    @property
    def op(self) -> Any:
        """The ATen op, whichever its overload. None for a look-up in a table."""
        return getattr(self.function, "overloadpacket", None)


#: A function on the space. A tensor has its dims, or none at all.
Term = Tensor | Formula
#: For each dim of a tensor, the index that each point of the space reads.
_Index = Sequence[Tensor]


def formula_of(mask: fx.Node, constants: Mapping[str, Any], space: Space) -> Term:
    if not all(map(is_computable, ancestors([mask]))):
        raise Unreadable
    ones, (*outer, _, _) = [1] * len(space.queries), (1, 1, *type_of(mask).shape)
    shapes = (math.prod(outer), *ones, *ones), (1, *space.queries, *ones), (1, *ones, *space.keys)
    batch, query, key = (torch.arange(math.prod(s), device="cpu").view(s) for s in shapes)
    reader = _Reader(constants, space)
    return reader.broadcast(mask, [*_unravelled(batch, outer), query, key])


def apply(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Term:
    """Call an elementwise function on terms, or put that off if its result would be large."""
    terms = [x for x in leaves((args, kwargs), object) if isinstance(x, Term)]
    if (shape := _too_large(terms)) is None:
        return _shrunk(function(*args, **kwargs))

    def sample(x: Any) -> Any:
        return torch.ones(1, dtype=x.dtype, device="cpu") if isinstance(x, Term) and x.shape else x

    dtype = function(*map_leaves(sample, args), **map_leaves(sample, kwargs)).dtype
    return Formula(function, args, kwargs, shape, dtype)


def _looked_up(table: Tensor, index: _Index) -> Term:
    if (shape := _too_large(index)) is None:
        return _shrunk(table[tuple(index)])
    return Formula(lambda *own: table[own], tuple(index), {}, shape, table.dtype)


def _too_large(operands: Sequence[Term]) -> Shape | None:
    """Return the shape that some terms broadcast to, unless it is cheap to compute on them."""
    shape = tuple(torch.broadcast_shapes(*(x.shape for x in operands)))
    sizes = [x.numel() for x in operands if isinstance(x, Tensor)]
    is_cheap = len(sizes) == len(operands) and math.prod(shape) <= max([_SMALL, *sizes])
    return None if is_cheap else shape


def _shrunk(x: Tensor) -> Tensor:
    """Hold ``x`` once along each dim on which it does not depend."""
    for dim, size in enumerate(x.shape):
        if size > 1 and torch.equal(x, (first := x.narrow(dim, 0, 1)).expand_as(x)):
            x = first.clone()
    return x


def _unravelled(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    if math.prod(shape) == max(shape, default=1):
        return [flat if size > 1 else flat.new_zeros([1] * flat.ndim) for size in shape]
    return [_shrunk(flat // math.prod(shape[d + 1 :]) % size) for d, size in enumerate(shape)]


class _Reader:
    """Takes the nodes of a program at some indices, which it carries back towards the positions."""

    def __init__(self, constants: Mapping[str, Any], space: Space) -> None:
        self._constants = constants
        self._tokens = max(math.prod(space.queries), math.prod(space.keys))
        self._zero = torch.zeros([1] * space.ndim, dtype=torch.int64, device="cpu")
        #: Each term, with its index, which must stay alive for its id to be a key.
        self._known: dict[tuple[object, ...], tuple[Term, _Index]] = {}

    def broadcast(self, node: fx.Node, index: _Index) -> Term:
        """Take a node at the index of a tensor that it is broadcast to."""
        shape = type_of(node).shape
        own = zip(index[len(index) - len(shape) :], shape, strict=True)
        return self._at(node, [each if size > 1 else self._zero for each, size in own])

    def _at(self, node: fx.Node, index: _Index) -> Term:
        if (key := (node, *map(id, index))) not in self._known:
            self._known[key] = self._read(node, index), index
        return self._known[key][0]

    def _read(self, node: fx.Node, index: _Index) -> Term:
        if all(type_of(x).numel <= _PER_TOKEN * self._tokens for x in ancestors([node])):
            if (values := evaluate_in_full(node, self._constants)) is None:
                raise Unreadable
            return _looked_up(values, index)
        if (term := self._through_op(node, index)) is not None:
            return term
        # Such as a mask that is written row by row.
        if (blocks := evaluate([node], self._constants).get(node)) is None:
            raise Unreadable
        cuts = (torch.tensor(each[1:], device="cpu") for each in blocks.cuts)
        pairs = zip(index, cuts, strict=True)
        numbers = [_shrunk(torch.bucketize(i.contiguous(), each, right=True)) for i, each in pairs]
        return _looked_up(blocks.values, numbers)

    def _through_op(self, node: fx.Node, index: _Index) -> Term | None:
        """Take the operands of a node at the indices that it reads, if those are known."""
        if node.op == "get_attr":
            return None
        op: Any = node.target
        packet, named = op.overloadpacket, arguments(node)
        x: Any = named.get("self")
        if op is aten.full.default:
            return self._zero.new_full(self._zero.shape, named["fill_value"], dtype=_dtype(node))
        if op in (aten.expand.default, aten.clone.default):
            return self.broadcast(x, index)
        if is_elementwise(op) or packet in _UNTAGGED:
            args, kwargs = operands_on_cpu(node, lambda each: self.broadcast(each, index))
            kwargs.pop("memory_format", None)
            return apply(op, *args, **kwargs)
        if packet in (aten.tril, aten.triu):
            compare = aten.le.Tensor if packet is aten.tril else aten.ge.Tensor
            is_kept = apply(compare, index[-1], index[-2] + named["diagonal"])
            if _dtype(node) == torch.bool:
                return apply(aten.logical_and.default, is_kept, self._at(x, index))
            zero = self._zero.to(_dtype(node))
            return apply(aten.where.self, is_kept, self._at(x, index), zero)
        if packet in _REDUCTIONS and type_of(x).dtype == _dtype(node):
            return self._reduced(node, _REDUCTIONS[packet], index)
        source = _source_index(node, index, self._zero)
        return None if source is None else self.broadcast(x, source)

    def _reduced(self, node: fx.Node, op: Any, index: _Index) -> Term | None:
        named = arguments(node)
        x, dims = named["self"], leaves(named.get("dim"), int)
        if len(dims) != 1 or not 0 < (count := type_of(x).shape[dims[0]]) <= _PER_TOKEN:
            return None
        dim = dims[0] % type_of(x).ndim
        before, after = index[:dim], index[dim + named["keepdim"] :]
        term, *others = (self._at(x, [*before, self._zero + i, *after]) for i in range(count))
        for other in others:
            term = apply(op, term, other)
        return term


def _dtype(node: fx.Node) -> torch.dtype:
    return type_of(node).dtype


def _source_index(node: fx.Node, index: _Index, zero: Tensor) -> _Index | None:
    """The index at which an op reads its operand, if it only moves elements."""
    args: Any = node.args
    if node.target is aten.permute.default:
        return [index[args[1].index(dim)] for dim in range(len(index))]
    if node.target is aten.slice.Tensor:
        _, dim, start, _, step = args
        return along(index, dim, start + index[dim] * step)
    if node.target is aten.select.int:
        _, dim, place = args
        return [*index[:dim], zero + place, *index[dim:]]
    if node.target is aten.repeat.default:
        shape = type_of(args[0]).shape
        own = zip(index[len(index) - len(shape) :], shape, strict=True)
        return [_shrunk(each % size) for each, size in own]
    if node.target is aten.reshape.default:
        return _before_reshape(index, type_of(node).shape, type_of(args[0]).shape, zero)
    return None


def _before_reshape(index: _Index, after: Shape, before: Shape, zero: Tensor) -> _Index | None:
    """Each run of dims that holds the same elements in both shapes is flattened by itself."""
    found: list[Tensor] = []
    flat: Tensor | None = None
    size = 1
    for own, length in zip(index, after, strict=True):
        merged = own if flat is None else apply(torch.add, flat * length, own)
        if isinstance(merged, Formula):  # It merges queries with keys.
            return None
        flat, size = merged, size * length
        rest = before[len(found) :]
        sizes = [math.prod(rest[:count]) for count in range(len(rest) + 1)]
        if size in sizes:
            found += _unravelled(flat, rest[: sizes.index(size)])
            flat, size = None, 1
    return [*found, *[zero] * (len(before) - len(found))]  # The rest have size 1.
