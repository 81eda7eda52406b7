"""Loads a model, and decodes or encodes with it on the route of ``fxvae.parallelize``."""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.api.parallelize import parallelize
from fxvae.cli import console
from fxvae.cli.flags import RunFlags
from fxvae.cli.io.artifacts import Exported
from fxvae.cli.launch.comparison import Comparison, distance, full_float32, psnr
from fxvae.cli.models import conventions
from fxvae.cli.models.loading import ModelSource
from fxvae.errors import FxvaeWarning, InputError, MissingRankError
from fxvae.frontend.stream import Stream
from fxvae.runtime.devices import threads_each
from fxvae.support import progress
from fxvae.support.messages import counted
from fxvae.workers.processes import AGAIN

Function = Callable[[Tensor], Tensor]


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
    direction: Literal["decode", "encode"]
    source: ModelSource
    dtype: torch.dtype
    #: Latents, or a picture in [0, 1].
    tensor: Tensor
    #: Whether the latents, read or written, are scaled as in a pipeline.
    scaled: bool
    options: dict[str, Any]
    flags: RunFlags
    #: Takes a clip's frames of [C, H, W] as they are decoded, if the model can stream.
    write_frames: Callable[[Iterator[Tensor]], str] | None = None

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
            argument = self._argument(vae).to(devices[0], self.dtype)
            with self._split(vae, argument, devices) as split:
                if isinstance(split, Stream):
                    stage("decoding and writing frame by frame")
                    return self._stream(vae, split, argument, ranks)
                result, first_seconds = self._timed(split, argument, together=True)
                self._check_values(result)
                if self.flags.check:
                    stage("timing the split")
                    result, split_seconds = self._timed(split, argument, together=True)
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

    def _describe(self, devices: Sequence[torch.device]) -> str:
        ranks = dist.get_world_size() if dist.is_initialized() else len(devices)
        text = f"{ranks} on {devices[0].type}, {str(self.dtype).removeprefix('torch.')}"
        if devices[0].type == "cpu":
            text += f", {counted(threads_each(len(devices)), 'thread')} each"
        return text

    @contextmanager
    def _split(
        self, vae: Any, argument: Tensor, devices: Sequence[torch.device]
    ) -> Iterator[Function | Stream]:
        """Yield the split call, or a stream if the frames can be written as they come."""
        if isinstance(self.source, Exported):
            yield self._function(self.source.bind(vae, self.direction, devices[0], self.options))
            return
        options = dict(self.options)
        if len(devices) > 1:
            options.pop("inputs", None)  # One process has the input, so no two can differ.
            options["devices"] = devices
        # This holds the function that `fxvae plan` shows. Messages name it after its class.
        holder = type(type(vae).__name__, (SimpleNamespace,), {})(model=vae)
        setattr(holder, self.direction, self._function(vae))
        try:
            with parallelize(holder, **options) as handle:
                may_stream = self.write_frames and options.get("strategy") != "overlap"
                if may_stream and (stream := handle.stream(dim=2)).is_flat(argument):
                    yield stream
                else:
                    yield getattr(holder, self.direction)
        except MissingRankError as error:  # A command makes no next call.
            raise MissingRankError(str(error).replace(AGAIN, "")) from error

    def _stream(self, vae: Any, stream: Stream, latents: Tensor, ranks: str) -> Outcome | None:
        def frames() -> Iterator[Tensor]:
            for latent in latents.split(1, dim=2):
                pixels = stream.decode(latent)
                self._check_values(pixels)
                yield from self._finish(vae, pixels.cpu())[0].unbind(1)

        if not console.is_first_rank():
            deque(frames(), maxlen=0)
            return None
        assert self.write_frames
        start = time.perf_counter()
        return Outcome(self.write_frames(frames()), ranks, time.perf_counter() - start)

    def _function(self, vae: Any) -> Function:
        return conventions.encoder(vae) if self.direction == "encode" else conventions.decoder(vae)

    def _argument(self, vae: Any) -> Tensor:
        if self.direction == "encode":
            return conventions.to_pixels(vae, self.tensor)
        return conventions.unscale_latents(vae, self.tensor) if self.scaled else self.tensor

    def _finish(self, vae: Any, result: Tensor) -> Tensor:
        if self.direction == "decode":
            return conventions.to_picture(vae, result)
        return conventions.scale_latents(vae, result) if self.scaled else result.float()

    def _check_values(self, result: Tensor) -> None:
        if not result.isfinite().all():
            advice = "Check the weights, and whether the input is --scaled or --unscaled."
            if self.dtype == torch.float16:
                advice = "Many VAEs overflow in float16: try --dtype bfloat16."
            raise InputError(f"The model gave NaN or infinite values. {advice}")
        if not all(result.select(dim, -1).any() for dim in range(2, result.ndim)):
            warnings.warn(
                "The model left the last row, column or frame all zeros. "
                "If it works in tiles of a fixed size, they do not cover this input.",
                FxvaeWarning,
                stacklevel=1,
            )

    def _timed(
        self, function: Function, argument: Tensor, *, together: bool = False
    ) -> tuple[Tensor, float]:
        synchronize = torch.get_device_module(argument.device).synchronize
        torch.manual_seed(self.flags.seed)
        if together and dist.is_initialized():
            dist.all_reduce(torch.zeros(1, device=argument.device))  # A barrier, on this device.
        synchronize()
        start = time.perf_counter()
        result = function(argument)
        synchronize()
        return result, time.perf_counter() - start

    def _compare(self, vae: Any, argument: Tensor, result: Tensor, seconds: float) -> Comparison:
        plain = self._function(vae)
        torch.manual_seed(self.flags.seed + 1)
        warm_up = plain(argument)
        expected, plain_seconds = self._timed(plain, argument)
        error = distance(result, expected)
        limit = max(1e-4, 2 * torch.finfo(self.dtype).eps)
        if self.options.get("strategy") == "overlap":
            return Comparison(seconds, plain_seconds, error, limit, psnr(result, expected))
        draws_noise = distance(warm_up, expected) > limit
        if error > limit and not draws_noise:
            # How much rounding adds up to depends on the model, so measure it in a wider type.
            # If one device is off by e, and the split by up to 2e, they differ by up to 3e.
            wider = torch.float64 if self.dtype == torch.float32 else torch.float32
            lacks_it = wider == torch.float64 and argument.device.type == "npu"
            device = "cpu" if lacks_it else argument.device
            vae.to(device, wider)
            truth = plain(argument.to(device, wider))
            limit = max(limit, 3 * distance(expected, truth))
        return Comparison(seconds, plain_seconds, error, limit)
