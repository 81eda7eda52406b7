"""Proves which keys each query sees along one axis, by bisection.

A *cell* is one query and a run of keys. Interval arithmetic bounds each factor over a cell. If the
bounds show all of its keys or hide them all, it is decided, and otherwise it is halved. Only the
cells at the two ends of a window stay open, so a million tokens take twenty rounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxvae.geometry.reach import Reach
from fxvae.ir.ops import aten
from fxvae.simplify.masks.factors import hides, shows
from fxvae.simplify.masks.formulas import Formula, Space, Term, Unreadable

#: The most cells of one round, and how many more for each query.
_MOST_CELLS, _CELLS_PER_QUERY = 2**21, 8

#: With all other operands fixed, these only rise or only fall with each. So over a box of operands
#: they are least and greatest at its corners. Rounding keeps that order.
_MONOTONE = {
    getattr(aten, name)
    for names in ("add sub rsub mul neg", "ge gt le lt", "maximum minimum where masked_fill")
    for name in names.split()
}
_MONOTONE_ON_BOOLEANS = {
    getattr(aten, f"{kind}_{name}")
    for kind in ("bitwise", "logical")
    for name in ("and", "or", "not", "xor")
}
_MAY_WRAP = {aten.add, aten.sub, aten.rsub, aten.mul, aten.neg, aten.abs}
_MONOTONE_IN_FIRST = {aten.floor_divide, aten.div, aten.clamp, aten.clamp_min, aten.clamp_max}


class _Bounds(NamedTuple):
    low: Tensor
    high: Tensor


def windows_of(factors: Sequence[Term], space: Space, axis: int) -> Reach:
    queries, keys = space.queries[axis], space.keys[axis]
    query = torch.arange(queries, device="cpu")
    start, length = torch.zeros_like(query), 1 << (keys - 1).bit_length()
    shown = []
    while len(query):
        if not length or len(query) > _MOST_CELLS + _CELLS_PER_QUERY * queries:
            raise Unreadable  # A key is neither shown nor hidden, or the windows are many.
        is_shown, is_hidden = _Cells(space.dims(axis), query, start, length).verdicts(factors)
        shown.append(torch.stack([query, start, (start + length).clamp_max(keys)])[:, is_shown])
        is_open, length = ~(is_shown | is_hidden), length // 2
        query, start = (
            query[is_open].repeat(2),
            torch.cat([start[is_open], start[is_open] + length]),
        )
        query, start = query[start < keys], start[start < keys]
    return _as_reach(torch.cat(shown, 1), queries)


def _as_reach(cells: Tensor, queries: int) -> Reach:
    """Return the windows that cells make up, if those of each query are evenly spaced keys."""
    query, start, stop = cells

    def by_query(values: Tensor, how: str) -> Tensor:
        return values.new_zeros(queries).scatter_reduce(0, query, values, how, include_self=False)

    starts, stops = by_query(start, "amin"), by_query(stop, "amax")
    counts = by_query(stop - start, "sum")
    widest = counts.argmax()
    step = max(int((stops - starts - 1)[widest]) // max(int(counts[widest]) - 1, 1), 1)
    is_on_step = ((start - starts[query]) % step == 0) & ((stop - start == 1) | (step == 1))
    if not (counts.all() and is_on_step.all() and ((counts - 1) * step + 1).equal(stops - starts)):
        raise Unreadable
    return Reach(tuple(starts.tolist()), tuple(stops.tolist()), step)


class _Cells:
    """Bounds terms over some cells of ``length`` keys each."""

    def __init__(self, dims: tuple[int, int], query: Tensor, start: Tensor, length: int) -> None:
        self._dims, self._query, self._block, self._length = dims, query, start // length, length
        self._known: dict[Formula, _Bounds] = {}
        #: The cells for which all bounds so far hold.
        self._holds = torch.ones_like(query, dtype=torch.bool)

    def verdicts(self, factors: Sequence[Term]) -> tuple[Tensor, Tensor]:
        """Return the cells that all factors are known to show, and those that one hides."""
        is_shown, is_hidden = self._holds.clone(), ~self._holds
        for factor in factors:
            self._known, self._holds = {}, torch.ones_like(is_shown)
            low, high = self._bounds(factor)
            is_shown &= self._holds & shows(low) & shows(high)
            is_hidden |= self._holds & hides(low) & hides(high)
        return is_shown, is_hidden

    def _bounds(self, term: Any) -> _Bounds:
        """A number, or a tensor with no dims, is its own bounds."""
        if isinstance(term, Formula):
            if term not in self._known:
                self._known[term] = self._of_formula(term)
            return self._known[term]
        if isinstance(term, Tensor) and term.ndim:
            return self._of_table(term.reshape([term.shape[dim] for dim in self._dims]))
        return _Bounds(term, term)

    def _of_table(self, table: Tensor) -> _Bounds:
        rows, columns = table.shape
        row = self._query.clamp_max(rows - 1)
        if columns == 1 or self._length == 1:
            values = table[row, self._block.clamp_max(columns - 1)]
            return _Bounds(values, values)
        padding = table[:, -1:].expand(-1, -columns % self._length)
        blocks = torch.cat([table, padding], 1).view(rows, -1, self._length)
        return self._checked(blocks.amin(2)[row, self._block], blocks.amax(2)[row, self._block])

    def _of_formula(self, term: Formula) -> _Bounds:
        op, operands = term.op, list(map(self._bounds, term.args))
        if any(isinstance(x, Term) for x in term.kwargs.values()):
            raise Unreadable
        varying = [each for each in operands if each.low is not each.high]
        if not varying:
            value = term.function(*(each.low for each in operands), **term.kwargs)
            return _Bounds(value, value)
        if op in (aten.eq, aten.ne):
            return _equality(operands[0], operands[1], negated=op is aten.ne)
        if not _is_monotone(term, operands) and op is not aten.abs:
            for low, high in varying:  # Nothing is known of it, unless its operands stand still.
                self._holds &= low == high
        ends = ({id(x): x for x in each}.values() for each in operands)
        corners = torch.stack([self._at_corner(term, corner) for corner in product(*ends)])
        low, high = corners.amin(0), corners.amax(0)
        if op is aten.abs:
            low = low.masked_fill((operands[0].low < 0) & (operands[0].high > 0), 0)
        return self._checked(low, high)

    def _at_corner(self, term: Formula, operands: Sequence[Any]) -> Tensor:
        value = term.function(*operands, **term.kwargs)
        if _is_integer(value) and term.op in _MAY_WRAP:  # Then the corners would bound nothing.
            exact = (x.double() if _is_integer(x) else x for x in operands)
            self._holds &= term.function(*exact, **term.kwargs) == value
        return value

    def _checked(self, low: Tensor, high: Tensor) -> _Bounds:
        self._holds &= low <= high  # Not so for a NaN.
        return _Bounds(low, high)


def _is_monotone(term: Formula, operands: Sequence[_Bounds]) -> bool:
    op, first = term.op, operands[0].low
    if op is aten._to_copy:
        return first.dtype == torch.bool or term.dtype.is_floating_point
    if op in _MONOTONE_ON_BOOLEANS:
        return all(getattr(low, "dtype", torch.bool) == torch.bool for low, _ in operands)
    if op in _MONOTONE_IN_FIRST:
        return all(low is high for low, high in operands[1:])
    return op in _MONOTONE


def _equality(a: _Bounds, b: _Bounds, negated: bool) -> _Bounds:
    always = (a.low == b.high) & (a.high == b.low)
    never = (a.low > b.high) | (a.high < b.low)
    return _Bounds(never, ~always) if negated else _Bounds(always, ~never)


def _is_integer(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype != torch.bool and not x.is_floating_point()
