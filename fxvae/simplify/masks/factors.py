"""Divides the formula of a mask into factors, each of which depends on one axis of the grid.

A query sees a key if every factor lets it. A factor is boolean, or is added to the scores.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fxvae.ir.ops import aten
from fxvae.simplify.masks.formulas import Formula, Space, Term, Unreadable, apply

#: Adding this much to a score leaves its key a weight of exactly 0, as does ``finfo(dtype).min``.
_HIDES = -(2.0**100)

_AND = (aten.bitwise_and, aten.logical_and, aten.mul)
_OR = (aten.bitwise_or, aten.logical_or)
_NOT = (aten.bitwise_not, aten.logical_not)


def shows(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else x == 0


def hides(x: Tensor) -> Tensor:
    return ~x if x.dtype == torch.bool else x.double() <= _HIDES


def factors_by_axis(mask: Term, space: Space) -> list[list[Term]]:
    axes = range(len(space.queries))
    found: list[list[Term]] = [[] for _ in axes]
    for factor in _factors(mask):
        shape = factor.shape or [1] * space.ndim
        if shape[0] > 1:  # It differs between samples or heads.
            raise Unreadable
        used = [axis for axis in axes if any(shape[dim] > 1 for dim in space.dims(axis))]
        if isinstance(factor, Tensor):
            for axis, part in enumerate(_projections(factor.reshape(shape), space)):
                found[axis].append(part)
        elif len(used) == 1:
            found[used[0]].append(factor)
        else:
            raise Unreadable
    return found


def _projections(table: Tensor, space: Space) -> list[Tensor]:
    """Return what a table shows along each axis, if it is their product."""
    shown, all_ = shows(table), set(range(space.ndim))
    others = (sorted(all_ - set(space.dims(axis))) for axis in range(len(space.queries)))
    parts = [shown.any(dims, keepdim=True) for dims in others]
    if not (shown | hides(table)).all() or not reduce(torch.logical_and, parts).equal(shown):
        raise Unreadable
    return parts


def _factors(term: Term) -> Iterator[Term]:
    parts = _parts(term) if isinstance(term, Formula) else []
    for part in parts:
        yield from _factors(part)
    if not parts:
        yield term


def _parts(term: Formula) -> list[Term]:
    """Return terms that together show what ``term`` does, if its last op says so."""
    op, args = _op(term), term.args
    is_closed = not term.kwargs and all(_has_dtype(x, term.dtype) for x in args)
    if term.dtype == torch.bool:
        if op in _AND and is_closed:
            return list(args)
        if op in _NOT and is_closed and all(_has_dtype(x, torch.bool) for x in args[0].args):
            if _op(args[0]) in _OR:
                return list(map(_negated, args[0].args))
            if _op(args[0]) in _NOT:
                return [args[0].args[0]]
        return _bounded(term)
    if op is aten.add and is_closed:
        return list(args)
    if op is aten._to_copy and args[0].dtype.is_floating_point:
        return [args[0]]
    if op is aten.masked_fill and _is_always(hides, args[2]):
        return [args[0], _negated(args[1])]
    if op is aten.masked_fill and _is_always(shows, args[2]) and _is_always(hides, args[0]):
        return [args[1]]
    if op is aten.where and _is_always(hides, args[2]):
        return [args[0], _as_term(args[1], term.dtype)]
    if op is aten.where and _is_always(hides, args[1]):
        return [_negated(args[0]), _as_term(args[2], term.dtype)]
    return []


def _bounded(term: Formula) -> list[Term]:
    """A maximum is below a bound if each of its operands is, as with a distance on a grid."""
    greatest, *bound = term.args
    if _op(term) not in (aten.le, aten.lt) or _op(greatest) is not aten.maximum:
        return []
    if not all(_has_dtype(x, greatest.dtype) for x in greatest.args):
        return []
    return [apply(term.function, x, *bound) for x in greatest.args]


def _op(term: Any) -> Any:
    return term.op if isinstance(term, Formula) else None


def _has_dtype(x: Any, dtype: torch.dtype) -> bool:
    return isinstance(x, Term) and x.dtype == dtype


def _negated(term: Term) -> Term:
    return apply(aten.logical_not.default, term)


def _as_term(x: Any, dtype: torch.dtype) -> Term:
    return x if isinstance(x, Formula) else torch.as_tensor(x, dtype=dtype, device="cpu")


def _is_always(test: Any, x: Any) -> bool:
    return not isinstance(x, Formula) and bool(test(_as_term(x, torch.float64)).all())
