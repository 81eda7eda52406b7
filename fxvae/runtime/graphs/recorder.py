"""Records the work that a function launches on a device, without doing it."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from fxvae.support._torch.accelerators import npu_uses_private_formats, stop_allocating_to


class Recording(Protocol):
    def replay(self) -> None:
        """Launch the work again, on the same addresses, in the current stream."""

    def reset(self) -> None:
        """Destroy it now, whoever still refers to it."""


class Recorder(Protocol):
    """What device graphs need to know of one device."""

    #: The backend of process groups whose collectives it can record.
    backend: str
    total_memory: int

    def record(
        self, run: Callable[[], Sequence[Tensor]], beside: Recording | None
    ) -> tuple[Recording, Sequence[Tensor]]:
        """Return a recording, and the tensors that it writes its results to.

        It shares its memory with ``beside``, so the two must never run at the same time.
        """

    def is_recording(self) -> bool:
        """Whether this thread's launches go into a recording, which may be the user's."""

    def prepare(self, is_asked: bool) -> bool:
        """Return whether this process can record. Change it so only if the user has asked."""
        return True


class CudaRecorder(Recorder):
    backend = "nccl"
    graph_class = "CUDAGraph"

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream: Any = None
        self.total_memory = self._module.get_device_properties(device).total_memory

    def record(
        self, run: Callable[[], Sequence[Tensor]], beside: Any
    ) -> tuple[Recording, Sequence[Tensor]]:
        # The default stream cannot be recorded, and memory is reused only within one stream. Torch
        # hands out each stream again and again, but few others ask for one of high priority.
        self._stream = self._stream or self._module.Stream(self._device, priority=-1)
        pool = beside.pool() if beside else self._module.graph_pool_handle()
        try:
            return self._record(run, pool)
        except Exception:
            # After a failure, some releases of torch go on allocating for the graph, and refuse
            # to draw random numbers until another recording has ended well.
            stop_allocating_to(pool, self._device)
            self._record(lambda: [torch.zeros(1, device=self._device)], None)
            raise

    def _record(
        self, run: Callable[[], Sequence[Tensor]], pool: Any
    ) -> tuple[Recording, Sequence[Tensor]]:
        graph = getattr(self._module, self.graph_class)()
        with self._module.stream(self._stream), _without_collecting_garbage():
            # Other threads, such as NCCL's watchdog, must be free to go on using the device.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return graph, run()
            finally:
                graph.capture_end()

    def is_recording(self) -> bool:
        return bool(self._module.is_current_stream_capturing())


class NpuRecorder(CudaRecorder):
    """ACL graphs, whose interface is that of CUDA graphs."""

    backend = "hccl"
    graph_class = "NPUGraph"

    def prepare(self, is_asked: bool) -> bool:
        # Kernels for the private formats, which convolutions otherwise use, cannot be recorded.
        if is_asked:
            self._module.config.allow_internal_format = False
        return not npu_uses_private_formats()


#: By the type of device.
RECORDERS: dict[str, Callable[[torch.device], Recorder]] = {
    "cuda": CudaRecorder,
    "npu": NpuRecorder,
}


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """The garbage may hold another graph, and destroying that would spoil the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
