"""Turns whatever a decoder returns into 8-bit levels, and copies those to the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxvae.errors import InputError
from fxvae.frontend.models import models_of
from fxvae.frontend.signatures import signature_of
from fxvae.support._torch.modules import modules_of


def has_frames_first(model: Any) -> bool:
    """Whether a model returns [B, T, C, H, W], which no config records."""
    names = [kind.__name__ for kind in type(model).__mro__]
    return isinstance(model, nn.Module) and "AutoencoderKLAllegro" in names


class Levels:
    """Takes a result of one of ``owner``'s methods to uint8 [B, C, (T,) H, W], channels last.

    The dims stay in the model's order, so that ``split_dims`` and all rules see nothing new.
    """

    def __init__(self, owner: Any) -> None:
        self._has_frames_first = has_frames_first(owner)
        self._makes_video = any(isinstance(x, nn.Conv3d) for x in modules_of(models_of(owner)))

    def __call__(self, result: Any) -> Any:
        """Return the levels, or else the result as it is, if it has no picture."""
        pixels = self._picture_in(result)
        if pixels is None:
            return result
        if self._has_frames_first and pixels.ndim == 5:
            pixels = pixels.transpose(1, 2)
        wide = pixels if pixels.dtype == torch.float64 else pixels.float()
        levels = ((wide / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)
        layout = torch.channels_last if pixels.ndim == 4 else torch.channels_last_3d
        return levels.contiguous(memory_format=layout)

    def after(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that calls ``method`` and then this, so that one program has both."""

        def frames(*args: Any, **kwargs: Any) -> Any:
            return self(method(*args, **kwargs))

        frames.__signature__ = signature_of(method)  # type: ignore[attr-defined]
        return frames

    @staticmethod
    def deliver(levels: Any) -> HostCopy:
        return HostCopy(levels)

    def _picture_in(self, result: Any) -> Tensor | None:
        """Return the ``sample`` of a result, or else its first tensor of four or five dims."""
        if isinstance(result, Tensor):
            return result if result.ndim in (4, 5) else None
        # Wan's own code, and what follows it, returns a list of clips.
        clips = result if self._makes_video and isinstance(result, list) else []
        if clips and all(isinstance(x, Tensor) and x.ndim == 4 for x in clips):
            return torch.stack(clips)
        for part in _parts_of(result):
            if (picture := self._picture_in(part)) is not None:
                return picture
        return None


def _parts_of(result: Any) -> list[Any]:
    if hasattr(result, "sample") and isinstance(result.sample, Tensor):
        return [result.sample]
    if isinstance(result, list | tuple):
        return list(result)
    if isinstance(result, Mapping):
        return [result["sample"]] if "sample" in result else list(result.values())
    if result is None or isinstance(result, int | float | str) or not hasattr(result, "__dict__"):
        return []
    return [x for x in result.__dict__.values() if isinstance(x, Tensor | list | tuple)]


class HostCopy:
    """Levels on their way to host memory. An accelerator copies them beside its other work."""

    def __init__(self, levels: Any) -> None:
        if not (isinstance(levels, Tensor) and levels.ndim in (4, 5)):
            found = list(levels.shape) if isinstance(levels, Tensor) else type(levels).__name__
            raise InputError(
                "frames() needs a method that returns pictures, as [batch, channels, height, "
                f"width] or [batch, channels, frames, height, width], and this one returns {found}."
            )
        clip = levels.unsqueeze(2) if levels.ndim == 4 else levels
        self._frames, self._copied = clip.permute(0, 2, 3, 4, 1).contiguous(), None
        if not levels.is_cpu:
            side = torch.get_device_module(levels.device).Stream(levels.device)
            side.wait_stream(torch.accelerator.current_stream(levels.device.index))
            self._frames.record_stream(side)
            with side:
                self._frames = self._frames.to("cpu", non_blocking=True)  # That memory is pinned.
            self._copied = side.record_event()

    def wait(self) -> Tensor:
        """Return the frames, as [B, T, H, W, C]."""
        if self._copied:
            self._copied.synchronize()
        return self._frames


class AsReturned:
    """Stands in for :class:`Levels`, and leaves each piece as the method would return it."""

    def __call__(self, result: Any) -> Any:
        return result

    def after(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return method

    @staticmethod
    def deliver(result: Any) -> Ready:
        return Ready(result)


class Ready(NamedTuple):
    """Stands in for a :class:`HostCopy`, for a piece that stays on its device."""

    piece: Any

    def wait(self) -> Any:
        return self.piece


#: What the pieces of a clip are made into, and one such piece on its way to the caller.
Form = Levels | AsReturned
Delivery = HostCopy | Ready
