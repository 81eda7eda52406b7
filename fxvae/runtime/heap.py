"""Keeps the resident set of a CPU rank near the memory that its tensors take.

Bands have many sizes, so the gaps that glibc keeps in its heap add up to half of a limit. Giving
them back costs a page fault for each page that is used again, and so is done only when needed.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable

import psutil
import torch

#: Gaps in a smaller heap are not worth their page faults.
_NEGLIGIBLE = 2**25


def trim() -> None:
    """Give the gaps in the heap back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def trimmer(device: torch.device, peak: Callable[[], int]) -> Callable[[], None]:
    """Return a function that trims the heap if the process has grown by ``peak`` bytes from now."""
    if device.type != "cpu":
        return lambda: None
    process = psutil.Process()
    most = process.memory_info().rss + max(peak(), _NEGLIGIBLE)

    def trim_if_grown() -> None:
        if process.memory_info().rss > most:
            trim()

    return trim_if_grown
