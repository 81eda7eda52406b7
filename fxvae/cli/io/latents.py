"""Latent files, in the layouts that pipelines and other tools leave them in."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from math import inf
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxvae.cli import limits, outputs
from fxvae.cli.flags import SizeFlags
from fxvae.cli.models import comfyui, conventions
from fxvae.cli.models.shapes import Shapes
from fxvae.errors import InputError
from fxvae.support.messages import counted
from fxvae.support.tensor_files import TensorFile, read_tensors, write_tensor

_USUAL_KEYS = ("latents", "latent", "latent_tensor", "samples", "z")
_COUNT = "a whole number above 0", lambda x: x is None or (type(x) is int and x > 0)
#: What each field of a :class:`Record` may hold.
_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "scaled": ("true or false", lambda x: type(x) is bool),
    **dict.fromkeys(("width", "height", "frames", "version"), _COUNT),
    "fps": ("a number above 0", lambda x: x is None or (type(x) in (int, float) and 0 < x < inf)),
}


@dataclass(frozen=True)
class Record:
    """What ``encode`` notes in a safetensors file, so that ``decode`` gives the picture back."""

    scaled: bool = True
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    fps: float | None = None
    #: In version 1, scaled latents lack the scheduler's factor.
    version: int = 2

    def crop(self, picture: Tensor) -> Tensor:
        """Take off the padding that ``encode`` added."""
        picture = picture[..., : self.height, : self.width]
        return picture[:, :, : self.frames] if picture.ndim == 5 else picture


def write(path: Path, latents: Tensor, record: Record) -> None:
    with outputs.staged([path]) as (temporary,):
        write_tensor(temporary, "latents", latents, {"fxvae": json.dumps(asdict(record))})


def read(path: Path, shapes: Shapes, size: SizeFlags, key: str | None) -> tuple[Tensor, Record]:
    """Return float32 latents of shape [B, C, (T,) H, W], and what the file says about them."""
    contents = read_tensors(path)
    stored, record = _pick(path, contents.tensors, key), _record(path, contents)
    if not stored.is_floating_point() or not stored.numel():
        raise InputError(
            f"{path} holds {stored.dtype} of shape {list(stored.shape)}, "
            "and latents are floating-point and not empty."
        )
    stored = stored.float()
    if bad := int((~stored.isfinite()).sum()):
        raise InputError(
            f"{path} holds {counted(bad, 'NaN or infinite value')}. "
            "Whatever made it may have overflowed in float16."
        )
    is_comfyui = comfyui.MARK in contents.tensors
    if is_comfyui and stored.ndim == 4 and shapes.has_frames:  # Its first axis is always the batch.
        stored = stored[:, :, None]
    latents = _arrange(path, stored, shapes, size)
    if is_comfyui:
        latents, scaled = comfyui.interpret(path, shapes.model, latents)
        record = replace(record, scaled=scaled)
    elif record.version == 1 and record.scaled:
        latents = latents * conventions.scheduler_factor(shapes.model)
    _check_size(path, latents, record, shapes, size)
    return latents.contiguous(), record


def _pick(path: Path, tensors: dict[str, Tensor], key: str | None) -> Tensor:
    if not tensors:
        raise InputError(f"{path} holds no tensor.")
    names = ", ".join(name or "one with no name" for name in list(tensors)[:8])
    names += ", ..." if len(tensors) > 8 else ""
    if key is not None:
        if key not in tensors:
            raise InputError(f"{path} has no tensor {key!r}. It has: {names}.")
        return tensors[key]
    found = [name for name in _USUAL_KEYS if name in tensors] or list(tensors)
    if len(found) > 1:
        raise InputError(f"{path} holds several tensors: {names}. Pick one with --key.")
    return tensors[found[0]]


def _record(path: Path, contents: TensorFile) -> Record:
    if "fxvae" not in contents.metadata:
        return Record()
    try:
        noted = json.loads(contents.metadata["fxvae"])
        fields = {name: value for name, value in {**noted}.items() if name in _FIELDS}
    except (ValueError, TypeError) as error:
        raise InputError(f"The metadata of {path} is damaged: {error}") from error
    for name, value in fields.items():
        wanted, is_valid = _FIELDS[name]
        if not is_valid(value):
            raise InputError(
                f"The metadata of {path} is damaged: its {name} is {json.dumps(value)}, and must "
                f"be {wanted}."
            )
    return Record(**{"version": 1, **fields})


def _arrange(path: Path, stored: Tensor, shapes: Shapes, size: SizeFlags) -> Tensor:
    """Find the channel axis, and add or drop the axes of length 1 around it."""
    channels, video = shapes.latent_channels, shapes.has_frames
    where = f"{path} has shape {list(stored.shape)}"
    patch = conventions.latent_patch(shapes.model)
    match stored.shape:
        case (c, _, _) | (_, c, _, _) if patch > 1 and c == channels * patch**2:
            return torch.pixel_shuffle(stored if stored.ndim == 4 else stored[None], patch)
        case (c, _, _) if c == channels:
            return stored[None, :, None] if video else stored[None]
        case (_, _, features) if features in (channels, 4 * channels) and (
            size.area or stored.shape[0] == 1
        ):
            return _unpack(where, stored, shapes, size)
        case (b, c, _, _) if c == channels and video and (b > 1 or b == c):
            if size.frames is None:
                clip = "one video" if b == c else "one video with its frames first"
                raise InputError(
                    f"{where}: {b} images, or {clip}. "
                    "Pass --frames to say which, or save it as [B, C, T, H, W]."
                )
            if size.frames == 1:
                return stored[:, :, None]
            return stored[None] if b == c else stored.transpose(0, 1)[None]
        case (_, c, _, _) if c == channels:
            return stored[:, :, None] if video else stored
        case (c, _, _, _) if video and c == channels:
            return stored[None]
        case (_, c, t, _, _) if c == channels and (video or t == 1):
            return stored if video else stored[:, :, 0]
        case (_, _, c, _, _) if video and c == channels:  # As CogVideoX's denoiser has them.
            return stored.transpose(1, 2)
    wanted = f"[B, {channels}, {'T, ' if video else ''}H, W]"
    raise InputError(
        f"{where}, and this model takes latents of {channels} channels, as {wanted}. "
        "Were they made for another model?"
    )


def _unpack(where: str, tokens: Tensor, shapes: Shapes, size: SizeFlags) -> Tensor:
    """Lay out the [B, tokens, C·p·p] of a transformer, each token a p × p patch of latents."""
    batch, length, features = tokens.shape
    if size.area is None:
        raise InputError(
            f"{where}. This model takes {shapes.latent_channels} channels; "
            "if these are packed tokens, pass --size (and --frames) to lay them out."
        )
    patch = 1 if features == shapes.latent_channels else 2
    *_, height, width = shape = shapes.latent_shape(*size.area, size.frames)
    frames = shape[2] if shapes.has_frames else 1
    if height % patch or width % patch or length * patch**2 != frames * height * width:
        raise InputError(
            f"{where}, and {length} tokens do not make a picture of that --size and --frames."
        )
    patches = tokens.reshape(batch, frames, height // patch, width // patch, features)
    latents = torch.pixel_shuffle(patches.movedim(-1, 2), patch).transpose(1, 2)
    return latents if shapes.has_frames else latents[:, :, 0]


def _check_size(
    path: Path, latents: Tensor, record: Record, shapes: Shapes, size: SizeFlags
) -> None:
    """Raise if the latents are too large, or if a size flag contradicts them."""
    height, width = (side * shapes.scale for side in latents.shape[-2:])
    length = shapes.estimated_frames(latents.shape[2]) if shapes.has_frames else 1
    limits.check_size(str(path), width, height, len(latents) * length)
    if size.area not in (None, (width, height), (record.width, record.height)):
        raise InputError(f"{path} decodes to {width}x{height}, not to --size. Leave that flag out.")
    if size.frames not in (None, record.frames):
        frames = shapes.video_frames(latents.shape[2]) if shapes.has_frames else 1
        if frames != size.frames:
            made = counted(frames, "frame")
            raise InputError(f"{path} decodes to {made}, not to --frames. Leave that flag out.")
