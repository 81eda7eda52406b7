"""Photos and clips as people have them, read as a viewer would show them."""

from __future__ import annotations

import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.container import InputContainer
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile
from torch import Tensor

from fxvae.cli import limits
from fxvae.cli.flags import SizeFlags
from fxvae.errors import InputError
from fxvae.models.shapes import Shapes

# Other formats use further frames for previews, depth maps, pages or layers.
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
#: Resizing leaves floats a little outside of their range.
_OVERSHOOT = 0.25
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
    length = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1
    milliseconds = []
    _check_limits(size, *image.size, length)

    def frames() -> Iterator[Tensor]:
        for index in range(length):
            image.seek(index)
            yield _rgba(ImageOps.exif_transpose(image), _white(image))
            milliseconds.append(image.info.get("duration", 0))

    stacked = _stack(frames(), size, channels)
    timed = length > 1 and sum(milliseconds) > 0
    return Clip(stacked, 1000 * len(milliseconds) / sum(milliseconds) if timed else None)


def _check_limits(size: SizeFlags, width: int, height: int, frames: int) -> None:
    limits.check_size("its size", *(size.area or (width, height)), size.frames or frames)


def _white(image: Image.Image) -> float:
    """Return the value that stands for white, if the image is deep grey."""
    if image.mode == "F":
        low, high = np.min(values := np.array(image)), np.max(values)
        if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
            raise InputError(
                f"its values run from {low:g} to {high:g}, where floats must run from 0 to 1"
            )
        return 1
    if not isinstance(image, TiffImageFile):
        return 65535
    if image.mode == "I":
        low, high = image.getextrema()
        raise InputError(
            f"its signed or 32-bit values run from {low} to {high}, and it does not say which is "
            "white; save it in 8 or 16 unsigned bits"
        )
    bits: int = image.tag_v2.get(BITSPERSAMPLE, [1])[0]
    return (1 << bits) - 1


def _rgba(image: Image.Image, white: float) -> Tensor:
    """Return [4, H, W] in [0, 1], in sRGB."""
    if image.mode.startswith(("I", "F")):  # Deep grey, which `convert` would clip at 255.
        grey = torch.from_numpy(np.array(image, dtype=np.float32))
        grey = (grey / white).clamp(0, 1)
        return torch.stack([grey, grey, grey, torch.ones_like(grey)])
    return torch.from_numpy(np.array(_in_srgb(image).convert("RGBA"))).permute(2, 0, 1) / 255


def _in_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if not profile or image.mode not in ("RGB", "RGBA", "CMYK"):
        return image
    source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
    mode = "RGBA" if image.mode == "RGBA" else "RGB"
    try:
        return ImageCms.profileToProfile(image, source, target, outputMode=mode) or image
    except ImageCms.PyCMSError as error:
        warnings.warn(f"Taking the colours as sRGB, as the profile is bad: {error}", stacklevel=1)
        return image


def _read_video(path: Path, size: SizeFlags, channels: int) -> Clip:
    # An open file, since FFmpeg takes a name with a colon in it for a URL.
    with path.open("rb") as file, av.open(file, "r") as container:
        if not container.streams.video:
            raise InputError("it has no video stream")
        if "mp4" in container.format.name and (missing := _missing_bytes(path)):
            raise InputError(f"it is truncated by {missing} bytes")
        stream = container.streams.video[0]
        rate = stream.average_rate or stream.guessed_rate
        stated = stream.frames or int((container.duration or 0) / av.time_base * (rate or 0))
        _check_limits(size, stream.width, stream.height, stated)
        stacked = _stack(map(_upright_rgba, _decode(container, stream)), size, channels)
    return Clip(stacked, float(rate) if rate else None)


def _missing_bytes(path: Path) -> int:
    """Return how far the samples of an MP4 or a MOV file reach past its end.

    Counting frames would not tell, as a clip that was trimmed states more than it plays.
    """
    start, end = 0, path.stat().st_size
    with path.open("rb") as file:
        while start < end:
            # A box begins with its size and its kind. A size of 1 says that 64 bits follow.
            file.seek(start)
            size, kind = int.from_bytes(file.read(4)), file.read(4)
            if size == 1:
                size = int.from_bytes(file.read(8))
            if size < 8:  # The last box need not state its size.
                break
            start += size
            if kind == b"mdat" and start > end:
                return start - end
    return 0


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Yield the frames. FFmpeg takes a cut between two packets for the end, so look for one."""
    packets, seconds = 0, 0.0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            seconds = max(seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            if packet.is_corrupt:
                raise InputError("it is truncated or damaged")
            packets += packet.size > 0
            yield from stream.decode(packet)
    # Other containers only estimate their length.
    stated = (container.duration or 0) / av.time_base
    slack = max(0.1, 1.5 * seconds / max(packets, 1))  # The last frame may state no duration.
    if "matroska" in container.format.name and seconds + slack < stated:
        raise InputError(f"it is truncated after {seconds:.1f} of {stated:.1f} seconds")


def _upright_rgba(frame: av.VideoFrame) -> Tensor:
    deep = frame.format.components[0].bits > 8
    array = frame.to_ndarray(
        format="rgba64le" if deep else "rgba",
        src_color_range=frame.color_range,
        dst_color_range="JPEG",
        # RGB has no matrix. But PyAV 16 heeds the frame's own only if this one differs from it.
        dst_colorspace="FCC",
    ).astype(np.float32)
    rgba = torch.from_numpy(array).permute(2, 0, 1) / (65535 if deep else 255)
    # Phones store portrait clips sideways, with the turn that sets them upright.
    return rgba.rot90(round(frame.rotation / 90), (1, 2))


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
