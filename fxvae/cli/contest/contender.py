"""One way to run a model, and what its own process does with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fxvae.api.handle import Handle
from fxvae.api.parallelize import parallelize
from fxvae.cli.contest.memory import Gauge
from fxvae.cli.io.artifacts import Exported
from fxvae.cli.launch import calls
from fxvae.cli.launch.comparison import full_float32, rounding_limit
from fxvae.cli.launch.launcher import own_device
from fxvae.cli.launch.values import check_values
from fxvae.cli.models import conventions
from fxvae.cli.models.loading import ModelSource
from fxvae.support import progress


@dataclass(frozen=True)
class Task:
    """The call that all contenders make."""

    source: ModelSource
    dtype: torch.dtype
    direction: calls.Direction
    #: Latents as a pipeline scales them, or a picture in [0, 1].
    input: Tensor
    seed: int = 0


@dataclass(frozen=True)
class Contender:
    name: str
    #: The model as it is, with its own tiling, under plain ``torch.compile``, as it was exported,
    #: or under ``fxvae.parallelize``.
    kind: Literal["eager", "tiling", "compile", "artifact", "fxvae"]
    devices: Sequence[torch.device]
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether every rank loads the model and calls it, as under torchrun. Otherwise the first
    #: starts a worker for each other device.
    all_call: bool = False
    #: Whether ``handle.tune`` comes before the first call.
    tunes: bool = False

    @property
    def is_exact(self) -> bool:
        return self.kind != "tiling" and self.options.get("strategy") != "overlap"

    @property
    def callers(self) -> Sequence[torch.device]:
        """The devices of the processes that call the model."""
        return self.devices if self.all_call else self.devices[:1]

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of ``parallelize``, or of ``load`` for an artifact."""
        return dict(self.options) if self.all_call else calls.options_on(self.devices, self.options)


class Memory(NamedTuple):
    """The bytes that the first rank holds beyond the loaded model."""

    #: During a warm call.
    peak: int
    #: Between two calls.
    kept: int


class Runner:
    """A contender in its process. The command calls these methods, from the top down."""

    def __init__(self, task: Task, contender: Contender) -> None:
        self._task, self._contender, self._lasting = task, contender, ExitStack()

    def load(self) -> None:
        task, device = self._task, own_device(self._contender.devices)
        self._lasting.enter_context(torch.no_grad())
        self._lasting.enter_context(full_float32(device))
        self._vae = task.source.load(task.dtype, device)
        self._plain = calls.function_of(self._vae, task.direction)
        argument = calls.argument_for(self._vae, task.direction, task.input)
        self._argument = argument.to(device, task.dtype)
        self._gauge = Gauge(device)

    def first_call(self) -> tuple[float, str]:
        """Return the seconds from the loaded model to its first result, and what tuning found."""
        self._tuning = ""

        def call() -> None:
            self._function = self._prepared()
            self._function(self._argument)

        _, seconds = calls.timed(call, self._argument.device, together=True)
        self._gauge.release()
        return seconds, self._tuning

    def turn(self, wants_result: bool) -> tuple[float, Tensor | None]:
        """Return the seconds of a warm call."""
        call, device = partial(self._function, self._argument), self._argument.device
        if device.type != "cpu":  # This fills the allocator again, and may record a device graph.
            call()
        with self._gauge.watching():
            result, seconds = calls.timed(call, device, self._task.seed, together=True)
        on_host = result.cpu() if wants_result else None
        if on_host is not None:
            check_values(on_host, self._task.dtype, is_finite=bool(on_host.isfinite().all()))
        if device.type != "cpu":  # The next contender needs the memory.
            del result
            self._gauge.release()
        return seconds, on_host

    def finish(self) -> Memory:
        memory = Memory(self._gauge.peak, min(self._gauge.release(), self._gauge.peak))
        self._lasting.close()
        return memory

    def rounding_limit(self, expected: Tensor) -> float:
        """In place of all calls, measure how far from ``expected`` a right result may be."""
        return rounding_limit(self._vae, self._plain, self._argument, expected, self._task.seed)

    def _prepared(self) -> calls.Function:
        task, contender, vae = self._task, self._contender, self._vae
        match contender.kind:
            case "eager":
                return self._plain
            case "tiling":
                vae.enable_tiling()
                return self._plain
            case "compile":
                return torch.compile(self._plain)
            case "artifact":
                assert isinstance(task.source, Exported)
                device = self._argument.device
                bound = task.source.bind(vae, task.direction, device, contender.keywords)
                return calls.function_of(bound, task.direction)
            case "fxvae":
                # On the model itself, so that what is tuned here serves the user's own calls.
                handle = self._lasting.enter_context(parallelize(vae, **contender.keywords))
                if contender.tunes:
                    self._tune(handle)
                return self._plain

    def _tune(self, handle: Handle) -> None:
        def show(stage: str, fraction: float) -> None:
            progress.announce(f"{stage} ({fraction:.0%})")

        method, x = self._task.direction, self._argument
        keywords = conventions.decode_keywords(self._vae)(x) if method == "decode" else {}
        self._tuning = " ".join(map(str, handle.tune([x], method, on_progress=show, **keywords)))
