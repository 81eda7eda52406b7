"""What each rank does for ``decode`` and ``encode``."""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.cli import console
from fxvae.cli.flags import RunFlags
from fxvae.cli.io import media_out
from fxvae.cli.io.artifacts import Exported
from fxvae.cli.launch.comparison import Comparison, distance, full_float32, psnr
from fxvae.cli.models import conventions
from fxvae.cli.models.loading import ModelSource
from fxvae.errors import FxvaeWarning, InputError
from fxvae.frontend.methods import SplitMethod
from fxvae.frontend.stream import Stream
from fxvae.options import Options
from fxvae.support import progress
from fxvae.support.messages import counted

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Outcome:
    #: None if the job has written it.
    result: Tensor | None
    ranks: int
    hardware: str
    first_seconds: float
    comparison: Comparison | None

    def report(self) -> None:
        """Print the figures, and raise if the check failed."""
        console.report("ranks", f"{self.ranks} on {self.hardware}")
        if self.comparison is None:
            console.report("time", f"{self.first_seconds:.2f} s, compiling included")
        else:
            self.comparison.report(self.first_seconds)


@dataclass(frozen=True)
class Video:
    """Where to write a clip as it is decoded, and how much of it."""

    #: One video file, or one image file for each frame.
    paths: list[Path]
    fps: float
    frames: int
    height: int
    width: int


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
    #: With this, a model that can stream never holds the whole clip.
    video: Video | None = None

    @torch.no_grad()
    def run(self, device: torch.device) -> Outcome | None:
        """Do this rank's part of the job. Only the first rank returns an outcome."""
        precision = full_float32(device) if self.flags.check else nullcontext()
        with console.progress() as stage, progress.listen(stage), precision:
            stage("loading the model")
            vae = self.source.load(self.dtype, device)
            argument = self._argument(vae).to(device, self.dtype)
            if self.video and (stream := self._stream(vae, argument)):
                start = time.perf_counter()
                self._write(self.video, self._frames(vae, stream, argument, self.video, stage))
                seconds = time.perf_counter() - start
                return self._outcome(None, device, seconds) if console.is_first_rank() else None
            split = self._split(vae, device)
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
                comparison = self._compare(vae, argument, result, split_seconds)
        return self._outcome(self._finish(vae, result.cpu()), device, first_seconds, comparison)

    def _outcome(
        self,
        result: Tensor | None,
        device: torch.device,
        seconds: float,
        comparison: Comparison | None = None,
    ) -> Outcome:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        hardware = f"{device.type}, {str(self.dtype).removeprefix('torch.')}"
        if device.type == "cpu":
            hardware += f", {counted(torch.get_num_threads(), 'thread')} each"
        return Outcome(result, ranks, hardware, seconds, comparison)

    def _stream(self, vae: Any, latents: Tensor) -> Stream | None:
        if self.options.get("strategy") == "overlap":
            return None
        holder = SimpleNamespace(vae=vae, decode=self._function(vae))
        stream = SplitMethod(holder, "decode", Options.parse(self.options)).stream(dim=2)
        return stream if stream.is_flat(latents) else None

    def _frames(
        self, vae: Any, stream: Stream, latents: Tensor, video: Video, stage: Callable[[str], None]
    ) -> Iterator[Tensor]:
        left = video.frames
        stage("decoding and writing frame by frame")
        for latent in latents.split(1, dim=2):
            pixels = stream.decode(latent)
            self._check_values(pixels)
            picture = self._finish(vae, pixels.cpu())[0, :, :left, : video.height, : video.width]
            left -= picture.shape[1]
            yield from picture.unbind(1)

    @staticmethod
    def _write(video: Video, frames: Iterator[Tensor]) -> None:
        if console.is_first_rank():
            media_out.write_frames(video.paths, frames, video.fps)
        deque(frames, maxlen=0)

    def _split(self, vae: Any, device: torch.device) -> Function:
        if isinstance(self.source, Exported):
            return self._function(self.source.bind(vae, self.direction, device, self.options))
        return torch.compile(self._function(vae), backend="vae_pp", options=self.options)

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
