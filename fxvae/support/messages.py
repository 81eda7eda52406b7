"""Formats counts, lists, spelling hints and tables for messages."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence


def plural(noun: str, number: int) -> str:
    return noun if number == 1 else f"{noun}s"


def counted(number: int, noun: str) -> str:
    """Format a count with its noun, as in ``2 ranks``."""
    return f"{number} {plural(noun, number)}"


def listed(noun: str, numbers: Collection[int]) -> str:
    """Format a list, as in ``ranks 1, 3``. An empty list gives an empty string."""
    return f"{plural(noun, len(numbers))} {', '.join(map(str, numbers))}" if numbers else ""


def spelling_hint(given: object, valid: Iterable[str]) -> str:
    """Return the nearest valid spelling, as a sentence to append; empty if none is near."""
    nearest = difflib.get_close_matches(str(given).lower(), list(valid), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def choices_hint(given: object, valid: Collection[str]) -> str:
    """Return the nearest valid spelling and then all of them, as sentences to append."""
    return f"{spelling_hint(given, valid)} Choose from: {', '.join(valid)}."


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table, aligned to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
