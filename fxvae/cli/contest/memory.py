"""Reads how much memory this process holds on its device."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from fxvae.runtime import heap

#: The seconds between two readings of a CPU's memory. A layer that matters takes longer.
_INTERVAL = 0.005


class Gauge:
    """Counts from the memory at its creation: a CPU's resident set, or what an allocator holds.

    So it sees prepared weights, the pool of device graphs and the gaps between tensors.
    """

    def __init__(self, device: torch.device) -> None:
        self._allocator = None if device.type == "cpu" else torch.get_device_module(device)
        self._process = psutil.Process()
        #: The most bytes in any block of :meth:`watching`.
        self.peak = self._zero = 0
        held = self.release()
        # The unused ends of an allocator's blocks are room for later tensors, and so are counted.
        self._zero = self._allocator.memory_allocated() if self._allocator else held

    def release(self) -> int:
        """Give free memory back, so that other processes can have it. Return the bytes left."""
        gc.collect()
        if self._allocator:
            self._allocator.empty_cache()
        else:
            heap.trim()
        return self._held()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._allocator:
            self._allocator.reset_peak_memory_stats()
            yield
            self.peak = max(self.peak, self._allocator.max_memory_reserved() - self._zero)
            return
        ended = threading.Event()
        (reader := threading.Thread(target=self._read_until, args=[ended])).start()
        try:
            yield
        finally:
            ended.set()
            reader.join()

    def _read_until(self, ended: threading.Event) -> None:
        while True:
            has_ended = ended.wait(_INTERVAL)
            self.peak = max(self.peak, self._held())
            if has_ended:
                return

    def _held(self) -> int:
        allocator = self._allocator
        held: int = allocator.memory_reserved() if allocator else self._process.memory_info().rss
        return max(held - self._zero, 0)
