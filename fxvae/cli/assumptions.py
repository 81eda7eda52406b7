"""What fxvae assumes of an NPU, CANN and HCCL, as small trials for ``fxvae check``.

Each is a method that raises if its assumption does not hold. Its docstring names that.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

import fxvae
from fxvae.cli.launch.comparison import distance, least_limit
from fxvae.cli.launch.launcher import ProcessError, launched, own_device
from fxvae.errors import FxvaeError, FxvaeWarning, RankFailedError
from fxvae.ir.row_sums import RowSums
from fxvae.runtime.sync.consistency import sync_call
from fxvae.runtime.sync.groups import find_group
from fxvae.support._torch.distributed import functional_collectives
from fxvae.targets.ascend import compile_ge
from fxvae.targets.cache_folder import KERNELS, cache_folders
from fxvae.targets.target import Runner

_DTYPE = torch.float16
_MEBIBYTE = 2**20


def try_assumptions(devices: Sequence[torch.device], timeout: float) -> Iterator[tuple[str, str]]:
    """Yield each assumption, and why it does not hold. That is empty if it does."""
    one = [_Trials.hash, _Trials.fused_norm, _Trials.cache, _Trials.memory]
    several = [_Trials.zero_counts, _Trials.gathers, _Trials.streams, _Trials.graphs, _Trials.abort]
    launches = [(devices[:1], one)]
    if len(devices) > 1:
        launches = [(devices[:1], [*one, _Trials.workers]), (devices, several)]
    for places, pending in launches:
        while pending:  # A failure ends the processes, so the next trial gets new ones.
            with launched(_Trials(devices, timeout), places, timeout) as processes:
                failure = ""
                while pending and not failure:
                    processes.ask((trial := pending.pop(0)).__name__)
                    try:
                        processes.answer(timeout)
                    except ProcessError as error:
                        failure = str(error)
                    yield str(trial.__doc__).rstrip("."), failure


class _Sample(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convolution = partial(nn.Conv2d, 32, 32, 3, padding=1)
        self.layers = nn.Sequential(convolution(), nn.GroupNorm(8, 32), nn.SiLU(), convolution())

    def decode(self, z: Tensor) -> Any:
        return self.layers(z)


@dataclass(frozen=True)
class _Trials:
    devices: Sequence[torch.device]
    timeout: float

    def hash(self) -> None:
        """The device hashes weights as a CPU does, with 64-bit products that wrap around."""
        x = torch.randn(2**17 + 3, generator=torch.Generator().manual_seed(0)).bfloat16()
        own, expected = (RowSums([each]).start([each])() for each in (x.to(self._device), x))
        _require(own == expected, 'A change of weights may go unnoticed. Pass weight_cache="off".')

    def fused_norm(self) -> None:
        """The fused group norm and SiLU equals the two apart."""
        self._decode()

    def cache(self) -> None:
        """GE keeps a compiled graph on disk, and loads it from there."""

        def models() -> dict[Any, int]:
            found = (cache_folders()[-1] / KERNELS).glob("ge-*/*.om")
            return {path: path.stat().st_mtime_ns for path in found}

        self._decode(rows=72)
        before = models()
        torch.compiler.reset()
        self._decode(rows=72)
        _require(bool(before) and models() == before, "Each restart will compile again.")

    def memory(self) -> None:
        """GE takes its workspace from torch's allocator, and gives it back after each call."""
        npu = torch.get_device_module(self._device)

        def call(run: Callable[[], Tensor]) -> Tensor:
            before = npu.memory_allocated()
            npu.reset_peak_memory_stats()
            result = run()
            kept, peak = npu.memory_allocated() - before, npu.max_memory_allocated() - before
            is_bound = kept < result.nbytes + _MEBIBYTE < peak
            _require(is_bound, "memory_limit is no bound under GE.")
            return result

        self._decode(call, rows=2048)

    def workers(self) -> None:
        """GE's graphs run on the communicator that the option devices opens."""
        self._decode(devices=list(self.devices))

    def zero_counts(self) -> None:
        """HCCL takes an all-to-all with counts of zero in a GE graph."""
        rank, size = dist.get_rank(), dist.get_world_size()
        x = torch.full([8], rank + 1, dtype=_DTYPE, device=self._device)
        (received,) = self._passing_on(x)(x)
        _require(received.tolist() == [(rank - 1) % size + 1] * 8, 'Pass exchange="all_gather".')

    def gathers(self) -> None:
        """Halos can also travel by all-gather."""
        self._decode(exchange="all_gather")

    def streams(self) -> None:
        """A GE graph can be called from a second stream."""
        npu = torch.get_device_module(self._device)

        def call(run: Callable[[], Tensor]) -> Tensor:
            run()
            npu.synchronize()
            with npu.stream(npu.Stream()):
                return run().cpu()

        self._decode(call)

    def graphs(self) -> None:
        """An ACL graph records kernels and collectives, and replays them to the same bits."""
        with warnings.catch_warnings(action="error", category=FxvaeWarning):
            self._decode(
                lambda run: [run() for _ in range(3)][-1], compiler="eager", device_graphs=True
            )

    def abort(self) -> None:
        """An abort frees the ranks that wait for one that has failed, and the next call works."""
        group, x = find_group(None), torch.ones(8, dtype=_DTYPE, device=self._device)
        run = self._passing_on(x)

        def call(fails: bool) -> list[float]:
            with sync_call(group, self.timeout) as sync:
                sync.share(None)
                with sync.collectives(self._device):
                    if fails and group.rank == group.size - 1:
                        raise InterruptedError
                    return run(x)[0].tolist()

        expected = call(fails=False)
        with suppress(InterruptedError, RankFailedError, RuntimeError):
            call(fails=True)
        _require(call(fails=False) == expected, "Restart the job after an error on one rank.")

    @property
    def _device(self) -> torch.device:
        return own_device(self.devices)

    @torch.no_grad()
    def _decode(
        self,
        call: Callable[[Callable[[], Tensor]], Tensor] = lambda run: run(),
        rows: int = 64,
        **options: Any,
    ) -> None:
        """Compare a small split model with the plain one. ``call`` makes the split call."""
        torch.manual_seed(0)
        model = _Sample().to(self._device, _DTYPE)
        z = torch.randn(1, 32, rows, 64).to(self._device, _DTYPE)
        expected, options = model.decode(z), {"compiler": "ascend_ge", **options}
        with fxvae.parallelize(model, timeout=self.timeout, **options):
            error = distance(call(partial(model.decode, z)), expected)
        _require(error <= 4 * least_limit(_DTYPE), f"The result is off by {error:.1e}.")

    def _passing_on(self, x: Tensor) -> Runner:
        """Compile a GE graph that sends a tensor to the next rank, and nothing to any other."""
        group, graph = find_group(None), fx.Graph()

        def counts(step: int) -> list[int]:
            return [len(x) * (r == (group.rank + step) % group.size) for r in range(group.size)]

        arguments = graph.placeholder("x"), counts(-1), counts(1), group.name
        sent = graph.call_function(functional_collectives.all_to_all_single.default, arguments)
        graph.output((graph.call_function(functional_collectives.wait_tensor.default, (sent,)),))
        return compile_ge(fx.GraphModule({}, graph), [x], {})


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise FxvaeError(otherwise)
