"""Loads a model, and decodes or encodes with it on the route of ``fxvae.parallelize``."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.cli import console
from fxvae.cli.flags import RunFlags
from fxvae.cli.io.artifacts import Exported
from fxvae.cli.io.media_in import Padded
from fxvae.cli.launch.calls import (
    Direction,
    Function,
    argument_for,
    function_of,
    options_on,
    parallelized,
    timed,
)
from fxvae.cli.launch.comparison import (
    Comparison,
    distance,
    full_float32,
    least_limit,
    psnr,
    rounding_limit,
)
from fxvae.cli.launch.launcher import own_device
from fxvae.cli.launch.pieces import Pieces, marking_decoder
from fxvae.cli.launch.values import check_values
from fxvae.cli.models import conventions
from fxvae.cli.models.loading import ModelSource
from fxvae.runtime.devices import threads_each
from fxvae.runtime.observation import observe
from fxvae.support import progress
from fxvae.support.messages import counted

T = TypeVar("T")

_STAGES = {"decode": "decoding", "encode": "encoding"}


@dataclass(frozen=True)
class Outcome:
    #: The picture or the latents. If the job has written them, what ``write_frames`` returned.
    result: Tensor | str
    #: How many there were, and on what.
    ranks: str
    first_seconds: float
    comparison: Comparison | None = None

    def report(self) -> None:
        """Print the figures, and raise if the check failed."""
        console.report("ranks", self.ranks)
        if self.comparison is None:
            console.report("time", f"{self.first_seconds:.2f} s, compiling included")
        else:
            self.comparison.report(self.first_seconds)


@dataclass(frozen=True)
class Job:
    direction: Direction
    source: ModelSource
    dtype: torch.dtype
    #: Latents, a picture in [0, 1], or a file that has one.
    input: Tensor | Padded
    #: Whether the latents, read or written, are scaled as in a pipeline.
    scaled: bool
    options: dict[str, Any]
    flags: RunFlags
    #: Takes each clip's uint8 frames of [H, W, C] as they are decoded, and says what it wrote.
    write_frames: Callable[[Iterator[Iterator[Tensor]]], str] | None = None

    def needs_all_to_call(self) -> bool:
        """Whether each rank must run the job itself, as each loads its own part of an artifact."""
        return isinstance(self.source, Exported)

    @torch.no_grad()
    def run(self, devices: Sequence[torch.device]) -> Outcome | None:
        """Do the job on the first device, with a worker on each other one.

        In a process group, each rank passes its own device, and only the first gets an outcome.
        """
        ranks, threads = self._describe(devices), threads_each(len(devices))
        precision = full_float32(devices[0]) if self.flags.check else nullcontext()
        with console.progress() as stage, progress.listen(stage), precision:
            stage("loading the model")
            vae = self.source.load(self.dtype, devices[0])
            if self._takes_pieces():
                made, seconds = self._in_pieces(vae, devices, stage)
                return Outcome(made, ranks, seconds) if console.is_first_rank() else None
            argument = self._argument(vae).to(devices[0], self.dtype)
            show = partial(stage, _STAGES[self.direction])
            with self._split(vae, devices) as split:
                call = partial(split, argument)
                with observe(on_progress=show):
                    result, first_seconds = self._timed(call, devices[0])
                self._check_values(result)
                if self.flags.check:
                    stage("timing the split")
                    result, split_seconds = self._timed(call, devices[0])
            if not console.is_first_rank():
                return None
            comparison = None
            if self.flags.check:
                stage("timing one device")
                with ExitStack() as undo:
                    undo.callback(torch.set_num_threads, torch.get_num_threads())
                    torch.set_num_threads(threads)
                    comparison = self._compare(vae, argument, result, split_seconds)
        return Outcome(self._finish(vae, result.cpu()), ranks, first_seconds, comparison)

    def run_as_rank(self, devices: Sequence[torch.device]) -> Outcome | None:
        """Do one rank's part, where the launcher has started a process on each of ``devices``."""
        return self.run([own_device(devices)])

    def _describe(self, devices: Sequence[torch.device]) -> str:
        ranks = dist.get_world_size() if dist.is_initialized() else len(devices)
        text = f"{ranks} on {devices[0].type}, {str(self.dtype).removeprefix('torch.')}"
        if devices[0].type == "cpu":
            text += f", {counted(threads_each(len(devices)), 'thread')} each"
        return text

    def _takes_pieces(self) -> bool:
        has_pieces = self.write_frames is not None or isinstance(self.input, Padded)
        return has_pieces and not (self.flags.check or isinstance(self.source, Exported))

    def _in_pieces(
        self, vae: Any, devices: Sequence[torch.device], stage: console.Stage
    ) -> tuple[Tensor | str, float]:
        """Return the result and the seconds of a job that reads or writes as it goes."""
        function = marking_decoder(vae) if self.write_frames else function_of(vae, self.direction)
        keywords = options_on(devices, self.options)
        with parallelized(vae, self.direction, function, keywords) as (handle, split):
            show = partial(stage, _STAGES[self.direction])
            pieces = Pieces(vae, handle, devices[0], self.dtype, show)
            if isinstance(self.input, Padded):
                may_stream = self.options.get("strategy") != "overlap"
                encode = partial(pieces.encoded, self.input, split, may_stream)
                latents, seconds = self._timed(encode, devices[0])
                self._check_values(latents)
                return self._finish(vae, latents), seconds
            assert self.write_frames
            write = self.write_frames if console.is_first_rank() else _drop
            clips = pieces.decoded(self._argument(vae))
            return self._timed(partial(write, clips), devices[0])

    @contextmanager
    def _split(self, vae: Any, devices: Sequence[torch.device]) -> Iterator[Function]:
        if isinstance(self.source, Exported):
            bound = self.source.bind(vae, self.direction, devices[0], self.options)
            yield function_of(bound, self.direction)
        else:
            plain, keywords = function_of(vae, self.direction), options_on(devices, self.options)
            with parallelized(vae, self.direction, plain, keywords) as (_, split):
                yield split

    def _argument(self, vae: Any) -> Tensor:
        tensor = self.input.whole() if isinstance(self.input, Padded) else self.input
        return argument_for(vae, self.direction, tensor, self.scaled)

    def _finish(self, vae: Any, result: Tensor) -> Tensor:
        if self.direction == "decode":
            return conventions.to_picture(vae, result)
        return conventions.scale_latents(vae, result) if self.scaled else result.float()

    def _check_values(self, result: Tensor) -> None:
        check_values(result, self.dtype, is_finite=bool(result.isfinite().all()))

    def _timed(self, work: Callable[[], T], device: torch.device) -> tuple[T, float]:
        return timed(work, device, self.flags.seed, together=True)

    def _compare(self, vae: Any, argument: Tensor, result: Tensor, seconds: float) -> Comparison:
        plain, seed = function_of(vae, self.direction), self.flags.seed
        plain(argument)
        expected, plain_seconds = timed(partial(plain, argument), argument.device, seed)
        error, limit = distance(result, expected), least_limit(self.dtype)
        if self.options.get("strategy") == "overlap":
            return Comparison(seconds, plain_seconds, error, limit, psnr(result, expected))
        if error > limit:
            limit = rounding_limit(vae, plain, argument, expected, seed)
        return Comparison(seconds, plain_seconds, error, limit)


def _drop(clips: Iterator[Iterator[Tensor]]) -> str:
    """Take part in a decode, on a rank that writes nothing."""
    deque(chain.from_iterable(clips), maxlen=0)
    return ""
