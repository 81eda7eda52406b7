"""Formats and parses quantities with their units."""

from __future__ import annotations

import re
from decimal import Decimal


def in_bytes(count: float) -> str:
    """Format a size, as in ``212 MiB``."""
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def parse_bytes(text: str) -> int:
    """Parse ``8GiB``, ``1.5 GB`` or ``4096``. A unit with no ``i`` is a power of 1000."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if not found:
        raise ValueError(text)
    power = " kmgt".index(found[2] or " ")
    return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** power)


def in_seconds(count: float) -> str:
    """Format a time, as in ``12.5 ms``."""
    return _scaled(count * 1e6, 1000, ("µs", "ms", "s"))


def in_multiply_adds(count: float) -> str:
    """Format an amount of work, as in ``1.26 TMAC``."""
    return _scaled(count, 1000, ("MAC", "kMAC", "MMAC", "GMAC", "TMAC", "PMAC"))


def _scaled(count: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while count >= 999.5 and power < len(units) - 1:
        count, power = count / base, power + 1
    return f"{count:.3g} {units[power]}"
