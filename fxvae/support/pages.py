"""Asks Linux for huge pages, as NumPy does for its arrays and torch does not.

The first write to each 4 KiB of a fresh tensor is a page fault, which takes longer than an
elementwise kernel does for those bytes. A page of 2 MiB has one fault, and one entry in the TLB.
"""

from __future__ import annotations

import ctypes
import mmap
import sys

import torch

HUGE_PAGE = 2**21
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def prefer_huge_pages(memory: torch.UntypedStorage) -> None:
    """Advise on the huge pages that lie wholly inside some memory of a CPU. It is only a hint."""
    start = -(-memory.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    stop = (memory.data_ptr() + memory.nbytes()) // HUGE_PAGE * HUGE_PAGE
    if _LIBC and start < stop:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_HUGEPAGE)
