"""Measures the memory that a call really holds, under any compiler."""

import ctypes
import gc
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from unittest import mock

import psutil
import pytest
import torch

from fxvae.support._torch.distributed import functional_collectives


class _Heap(ctypes.Structure):
    """glibc's ``mallinfo2``."""

    _fields_ = [(f"field_{i}", ctypes.c_size_t) for i in range(10)]


def peak_bytes(call, device="cpu"):
    """The most that ``call()`` has allocated at once, and its result.

    On a CPU the heap is read whenever a function returns, so the workspace inside a kernel does not
    count. On an accelerator it does. Reading the heap walks its free blocks, which takes many times
    as long in a process that has run other tests: measure a long call on ``fresh`` ranks.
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


@contextmanager
def blocking_collectives():
    """Make each collective one kernel, as far as ``peak_bytes`` can see.

    Gloo's threads hold a workspace until the other ranks have come, and the buffers a moment
    longer. Whether a peak includes those would depend on how the threads are scheduled.
    """
    with ExitStack() as patches:
        for name in ("all_gather_into_tensor", "all_to_all_single"):
            op = getattr(functional_collectives, name).default
            patches.enter_context(mock.patch.object(op, "_op", partial(_blocking, op._op)))
        yield


def _blocking(collective, *args):
    sample = sys.getprofile()
    sys.setprofile(None)
    result = functional_collectives.wait_tensor(collective(*args))
    deadline = time.monotonic() + 60
    while _another_thread_runs():
        assert time.monotonic() < deadline, "gloo's threads keep running"
    sys.setprofile(sample)
    return result


def _another_thread_runs():
    time.sleep(0.001)  # To free a tensor, it may need the GIL.
    others = {thread.id for thread in psutil.Process().threads()} - {threading.get_native_id()}
    with suppress(psutil.NoSuchProcess):
        return any(psutil.Process(each).status() != psutil.STATUS_SLEEPING for each in others)
    return True
