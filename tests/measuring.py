"""Measures the memory that a call really holds, under any compiler."""

import ctypes
import gc
import sys

import pytest
import torch


class _Heap(ctypes.Structure):
    """glibc's ``mallinfo2``."""

    _fields_ = [(f"field_{i}", ctypes.c_size_t) for i in range(10)]


def peak_bytes(call, device="cpu"):
    """The most that ``call()`` has allocated at once, and its result.

    On a CPU the heap is read whenever a function returns, so the workspace inside a kernel does not
    count. On an accelerator it does.
    """
    if (device := torch.device(device)).type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats()
        before, result = module.memory_allocated(), call()
        return module.max_memory_allocated() - before, result
    if not (read := getattr(ctypes.PyDLL(None), "mallinfo2", None)):
        pytest.skip("Measuring the heap needs glibc 2.33.")
    read.restype, peak = _Heap, 0

    def in_use():
        heap = read()
        return heap.field_4 + heap.field_7  # In mapped blocks, and in arenas.

    def sample(frame, event, argument):
        nonlocal peak
        if event in ("c_return", "return"):
            peak = max(peak, in_use())

    gc.collect()
    before = in_use()
    sys.setprofile(sample)
    try:
        result = call()
    finally:
        sys.setprofile(None)
    return peak - before, result
