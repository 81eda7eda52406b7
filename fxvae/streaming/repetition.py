"""Proves that a long clip only makes more passes through the loop of a short one.

The evidence is the ops of three dry runs, as nested tuples: of clips with n − 1 and with n passes,
which have been cut into chunks and agree, and of the clip in question. All that differs between the
first two must go on changing at the same rate. So a slice may move by a frame with each pass, and a
``cat`` may grow, but ``gains[i // 10]`` cannot stay still for ten passes and then jump.
"""

from __future__ import annotations

from typing import Any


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
    period = len(short) - len(shorter)
    if period < 0 or len(long) != len(short) + more * period:
        return False
    if not period:
        return all(continues(*items, more) for items in zip(shorter, short, long, strict=True))

    # Each step inserts `period` items. They are taken to go in a whole pass before the loop ends,
    # as what follows the loop may begin like another pass. With L for the loop's last passes:
    #   shorter = head + L      short = head + pass + L      long = head + passes + L
    split = _common_length(shorter, short) - period
    tail = len(shorter) - split
    head = min(split, len(long) - tail)
    if split < period or head < 0:
        return False
    ends = (*range(head), *range(-tail, 0))
    if not all(continues(shorter[i], short[i], long[i], more) for i in ends):
        return False
    # From one pass to the next, each item of `long` must change as it does in `short`.
    for i in range(head, len(long) - tail):
        j = split + (i - split) % period
        if not _moves_alike(short[j - period], short[j], long[i - period], long[i]):
            return False
    return True


def _common_length(a: Any, b: Any) -> int:
    """Return how far two sequences have the same ops, whatever their numbers."""

    def name(item: Any) -> Any:
        return item[0] if isinstance(item, tuple) and item and isinstance(item[0], str) else None

    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if name(x) != name(y))
    return next(differing, len(a))


def _moves_alike(a: Any, b: Any, c: Any, d: Any) -> bool:
    """Whether ``d`` differs from ``c`` as ``b`` does from ``a``."""
    if a == b:
        return bool(c == d)
    if type(a) is type(b) is type(c) is type(d) is int:
        return bool(d - c == b - a)
    is_alike = all(isinstance(each, tuple) and len(each) == len(a) for each in (a, b, c, d))
    return is_alike and all(map(_moves_alike, a, b, c, d))
