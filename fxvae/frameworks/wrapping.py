"""What the recipes put around a method that is split, to keep a framework's habits out of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fxvae.frontend.sharing import replace, shared
from fxvae.support.trees import map_tensors, tensors_in


def set_during(owner: Any, name: str, holders: Sequence[Any], **attributes: Any) -> None:
    """Wrap a method of ``owner``, so that each of ``holders`` has some attributes while it runs."""
    method = getattr(owner, name)

    def change(undo: ExitStack) -> None:
        for holder in holders:
            for attribute, value in attributes.items():
                replace(undo, holder, attribute, value)

    @functools.wraps(method, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with shared(change, change):
            return method(*args, **kwargs)

    setattr(owner, name, wrapped)


def joined(pieces: Iterable[Any], on_frames: Callable[[Tensor], object] | None) -> Any:
    """Hand the frames of each piece to ``on_frames`` as it comes, and return the whole result."""
    frames = []
    for piece in pieces:
        frames.append(tensors_in(piece)[0])
        if on_frames:
            on_frames(frames[-1])
    return piece if len(frames) == 1 else map_tensors(lambda _: torch.cat(frames, 2), piece)
