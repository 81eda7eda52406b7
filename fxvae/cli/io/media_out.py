"""Decoded pictures as image, video or tensor files."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain, compress, pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fxvae.cli import console, outputs
from fxvae.errors import FxvaeWarning
from fxvae.support import tensor_files

_STILLS = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
_CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9"}
SUFFIXES = (*_STILLS, ".gif", *_CODECS, *tensor_files.SUFFIXES)

_BT709 = 1  # FFmpeg's number for its matrix, its primaries and its transfer curve alike.


def write(path: Path, picture: Tensor, fps: float) -> str:
    """Write [B, C, (T,) H, W] in [0, 1], to numbered files if one cannot hold it; say what to."""
    if path.suffix.lower() in tensor_files.SUFFIXES:
        with outputs.staged([path]) as (temporary,):
            tensor_files.write_tensor(temporary, "picture", picture, {})
        return f"{path}, {list(picture.shape)}"

    # [clips, T, C, H, W]. A batch of stills counts as one clip.
    clips = picture.transpose(1, 2) if picture.ndim == 5 else picture[None]
    paths = paths_for(path, len(picture), picture.shape[2] if picture.ndim == 5 else None)
    return _write_clips(paths, clips, (clips.shape[1], *clips.shape[-2:]), fps)


def paths_for(path: Path, batch: int, frames: int | None) -> list[Path]:
    """Return the files that a batch of clips goes to, or of stills if ``frames`` is None."""
    suffix = path.suffix.lower()
    if suffix in _STILLS:
        return outputs.numbered(path, batch * (frames or 1))
    is_one = frames is None or suffix in tensor_files.SUFFIXES
    return outputs.numbered(path, 1 if is_one else batch)


def takes_frames(path: Path) -> bool:
    """Whether :func:`write_frames` can write this kind of file."""
    return path.suffix.lower() in (*_STILLS, *_CODECS)


def write_frames(path: Path, frames: Iterator[Tensor], count: int, fps: float) -> str:
    """Like :func:`write`, for one clip's frames of [C, H, W] as they come."""
    first = next(frames)
    clip, extent = chain([first], frames), (count, *first.shape[1:])
    return _write_clips(paths_for(path, 1, count), [clip], extent, fps)


def _write_clips(
    paths: Sequence[Path], clips: Iterable[Iterable[Tensor]], extent: Sequence[int], fps: float
) -> str:
    """Write each clip to a file, or each frame if the files are stills. Say what was written."""
    suffix = paths[0].suffix.lower()
    if suffix in _STILLS:
        clips, extent = ([frame] for clip in clips for frame in clip), extent[1:]
    with outputs.staged(paths) as temporaries:
        for temporary, clip in zip(temporaries, clips, strict=True):
            if suffix in _CODECS:
                _write_video(temporary, clip, _CODECS[suffix], fps)
            else:
                _write_image(temporary, clip, fps)
    names = str(paths[0]) if len(paths) == 1 else f"{paths[0]} to {paths[-1].name}"
    return f"{names}, {console.extent(extent)}"


def _images(clip: Iterable[Tensor], *, alpha: bool) -> Iterator[Image.Image]:
    for frame in (each.clamp(0, 1) for each in clip):
        if len(frame) == 4 and not alpha:
            frame = frame[:3] * frame[3] + (1 - frame[3])
        levels = (frame * 255).round().to(torch.uint8)
        yield Image.fromarray(levels.permute(1, 2, 0).squeeze(2).contiguous().numpy())


def _write_image(path: Path, clip: Iterable[Tensor], fps: float) -> None:
    suffix = path.suffix.lower()
    first, *rest = _images(clip, alpha=suffix in (".png", ".webp", ".tif", ".tiff"))
    if rest:
        _write_gif(path, [first, *rest], fps)
    elif suffix in (".jpg", ".jpeg", ".webp"):
        first.save(path, quality=95)
    else:
        first.save(path)


def _write_gif(path: Path, images: Sequence[Image.Image], fps: float) -> None:
    if fps > 50:
        warnings.warn(
            f"Browsers slow down a GIF of over 50 frames a second, and none holds over 100. This "
            f"one has {fps:g}: pass --fps 50, or write an .mp4.",
            FxvaeWarning,
            stacklevel=1,
        )
    # Delays are in hundredths of a second. Rounding each frame's time, and not its delay, keeps
    # the errors from adding up.
    times = [math.ceil(round(100 * index / fps, 6)) for index in range(len(images) + 1)]
    delays = [10 * (stop - start) for start, stop in pairwise(times)]
    first, *rest = compress(images, delays)
    first.save(path, save_all=True, append_images=rest, duration=[*filter(None, delays)], loop=0)


def _write_video(path: Path, clip: Iterable[Tensor], codec: str, fps: float) -> None:
    import av

    images = _images(clip, alpha=codec == _CODECS[".webm"])
    width, height = (first := next(images)).size
    # Every player takes 4:2:0, but it has no room for an odd row or column.
    pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
    mode = "RGB"
    if first.mode == "RGBA":
        mode, pixel_format = "RGBA", "yuva420p"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), {"crf": "17"})
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height, stream.pix_fmt = width, height, pixel_format
        # Players guess the colours of an untagged video from its size.
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        for image in chain([first], images):
            levels = np.array(image.convert(mode))
            frame = av.VideoFrame.from_ndarray(levels, "rgba" if mode == "RGBA" else "rgb24")
            frame = frame.reformat(
                format=pixel_format, dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
