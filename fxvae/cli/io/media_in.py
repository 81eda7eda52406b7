"""Photos and clips as people have them, read as a viewer would show them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import torch
import torch.nn.functional as F
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from fxvae.cli import limits
from fxvae.cli.flags import SizeFlags
from fxvae.cli.io import images, videos
from fxvae.cli.models.shapes import Shapes
from fxvae.errors import InputError

_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
_LUMA = torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)


@dataclass(frozen=True)
class Clip:
    """Frames of shape [T, C, H, W] in [0, 1]. A photo is a clip of one frame."""

    frames: Tensor
    fps: float | None

    def padded_for(self, shapes: Shapes) -> Tensor:
        """Repeat the last row, column and frame up to a size that the model keeps whole.

        For a model of still images, the frames become a batch.
        """
        length, _, height, width = self.frames.shape
        picture = self.frames.transpose(0, 1)[None] if shapes.has_frames else self.frames
        wanted = shapes.pixel_shape(width, height, length)
        padding = [
            side
            for dim in reversed(range(2, picture.ndim))
            for side in (0, wanted[dim] - picture.shape[dim])
        ]
        return F.pad(picture, padding, mode="replicate").contiguous()


def read(path: Path, size: SizeFlags, channels: int) -> Clip:
    """Read an image or a video by what it holds, whatever its name ends in."""
    try:
        with path.open("rb") as file:
            head = file.read(12)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        try:
            with Image.open(path) as image:
                if image.format != "MPEG":  # Pillow knows that format, but cannot decode it.
                    return _read_image(image, size, channels)
        except UnidentifiedImageError:
            if head[4:] in _HEIF_BRANDS:  # FFmpeg would give one tile of it.
                raise InputError("it is a HEIC photo; convert it to JPEG or PNG") from None
        return _read_video(path, size, channels)
    except (
        OSError,
        ValueError,
        SyntaxError,
        av.FFmpegError,
        Image.DecompressionBombError,
    ) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path} as an image or a video: {reason}.") from error


def _read_image(image: Image.Image, size: SizeFlags, channels: int) -> Clip:
    indices, milliseconds = images.shown_frames(image), []
    _check_limits(size, *image.size, len(indices))

    def frames() -> Iterator[Tensor]:
        for index in indices:
            image.seek(index)
            yield images.rgba(image)
            # A GIF that states no delay is played at ten frames a second.
            milliseconds.append(image.info.get("duration") or (100 if image.format == "GIF" else 0))

    stacked = _stack(frames(), size, channels)
    timed = len(indices) > 1 and sum(milliseconds) > 0
    return Clip(stacked, 1000 * len(milliseconds) / sum(milliseconds) if timed else None)


def _check_limits(size: SizeFlags, width: int, height: int, frames: int) -> None:
    limits.check_size("its size", *(size.area or (width, height)), size.frames or frames)


def _read_video(path: Path, size: SizeFlags, channels: int) -> Clip:
    # An open file, since FFmpeg takes a name with a colon in it for a URL.
    with path.open("rb") as file, av.open(file, "r") as container:
        stream = videos.main_stream(path, container)
        rate = stream.average_rate or stream.guessed_rate
        stated = stream.frames or int((container.duration or 0) / av.time_base * (rate or 0))
        _check_limits(size, videos.shown_width(stream, stream.width), stream.height, stated)
        stacked = _stack(videos.rgba_frames(container, stream), size, channels)
    return Clip(stacked, float(rate) if rate else None)


def _stack(frames: Iterable[Tensor], size: SizeFlags, channels: int) -> Tensor:
    taken = [_fit(frame, size.area, channels) for frame in itertools.islice(frames, size.frames)]
    if len(taken) < (size.frames or 1):
        raise InputError(f"it has only {len(taken)} of the {size.frames or 1} frames wanted")
    if len({frame.shape for frame in taken}) > 1:
        raise InputError("its frames differ in size; pass --size")
    return torch.stack(taken)


def _fit(rgba: Tensor, area: tuple[int, int] | None, channels: int) -> Tensor:
    """Give a frame the model's channels, over white if it takes no alpha, and the wanted size."""
    if channels not in (1, 3, 4):
        raise InputError(f"the model takes {channels} channels, which no picture has")
    frame = rgba if channels == 4 else rgba[:3] * rgba[3] + (1 - rgba[3])
    if channels == 1:
        frame = (frame * _LUMA).sum(0, keepdim=True)
    if area and area[::-1] != frame.shape[1:]:
        frame = F.interpolate(frame[None], area[::-1], mode="bicubic", antialias=True)[0]
    return frame.clamp(0, 1)
