"""Proves that a long clip only makes more passes through the loops of a short one.

The evidence is the ops of three dry runs, as nested tuples: of two short clips, which have been
cut into chunks and agree, and of the clip in question. All that differs between the
first two must go on changing at the same rate. So a slice may move by a frame with each pass, and a
``cat`` may grow, but ``gains[i // 10]`` cannot stay still for ten passes and then jump.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class Repetition(NamedTuple):
    #: A place in the shorter sequence, among the loop's last passes.
    split: int
    #: How many more items the longer sequence has there.
    period: int


def continues(shorter: Any, short: Any, long: Any, more: int) -> bool:
    """Whether ``long`` is what ``more`` further steps like that from ``shorter`` to ``short`` give.

    ``more`` may be negative.
    """
    if shorter == short:
        return bool(long == short)
    if type(shorter) is type(short) is type(long) is int:
        return bool(long == short + more * (short - shorter))
    if not all(isinstance(each, tuple | list) for each in (shorter, short, long)):
        return False
    loops = find_loops(shorter, short)
    if loops is None or len(long) != len(short) + more * (len(short) - len(shorter)):
        return False

    # With H for all up to a loop's last pass, and L for that pass:
    #   shorter = H + L ...      short = H + pass + L ...      long = H + passes + L ...
    i = j = k = 0
    for split, period in (*loops, Repetition(len(shorter), 0)):
        inserted = (1 + more) * period
        count = split - i + min(inserted, 0)
        if split - i < period or count < 0:
            return False
        if not all(
            continues(shorter[i + n], short[j + n], long[k + n], more) for n in range(count)
        ):
            return False
        i, j, k = split, j + split - i, k + count
        # From one pass to the next, each item of `long` must change as it does in `short`.
        for n in range(inserted):
            own = j + n % period
            if not _moves_alike(short[own - period], short[own], long[k + n - period], long[k + n]):
                return False
        j, k = j + period, k + max(inserted, 0)
    return True


def find_loops(shorter: Sequence[Any], short: Sequence[Any]) -> list[Repetition] | None:
    """Return where ``short`` has more passes than ``shorter``. None if it differs in other ways."""
    missing = len(short) - len(shorter)
    if missing <= 0:
        return None if missing else []
    few, many = list(map(_name, shorter)), list(map(_name, short))
    loops, i, j = [], 0, 0
    while missing:
        while i < len(few) and few[i] == many[j]:
            i, j = i + 1, j + 1
        periods = range(min(missing, j), 0, -1)
        period = next((n for n in periods if many[j : j + n] == many[j - n : j]), None)
        if period is None:
            return None
        # What follows a loop may begin like another pass, so go a whole pass back.
        loops.append(Repetition(i - period, period))
        j, missing = j + period, missing - period
    return loops


def _name(item: Any) -> str | None:
    """Return the name of an op, or the dtype of a tensor."""
    return item[0] if isinstance(item, tuple) and item and isinstance(item[0], str) else None


def _moves_alike(a: Any, b: Any, c: Any, d: Any) -> bool:
    """Whether ``d`` differs from ``c`` as ``b`` does from ``a``."""
    if a == b:
        return bool(c == d)
    if type(a) is type(b) is type(c) is type(d) is int:
        return bool(d - c == b - a)
    is_alike = all(isinstance(each, tuple) and len(each) == len(a) for each in (a, b, c, d))
    return is_alike and all(map(_moves_alike, a, b, c, d))
