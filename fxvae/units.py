"""Quantities as people read them."""

from __future__ import annotations


def in_bytes(count: float) -> str:
    """Such as ``212 MiB``."""
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def in_multiply_adds(count: float) -> str:
    """Such as ``1.26 TMAC``."""
    return _scaled(count, 1000, ("MAC", "kMAC", "MMAC", "GMAC", "TMAC", "PMAC"))


def _scaled(count: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while count >= 999.5 and power < len(units) - 1:
        count, power = count / base, power + 1
    return f"{count:.3g} {units[power]}"
