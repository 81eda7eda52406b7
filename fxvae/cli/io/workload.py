"""A model's decode or encode with an input of a given size, for commands that only inspect it."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from fxvae.cli.flags import SizeFlags
from fxvae.cli.models import conventions
from fxvae.cli.models.loading import ModelSource
from fxvae.cli.models.shapes import Shapes


def made_up_input(
    shapes: Shapes, size: SizeFlags, *, encode: bool, seed: int = 0, device: str = "cpu"
) -> Tensor:
    """Return seeded latents, or seeded noise in [0, 1] of the size that a picture is padded to."""
    shape = (shapes.pixel_shape if encode else shapes.latent_shape)(*size.or_default())
    if device == "meta":
        return torch.empty(shape, device=device)
    draw = torch.rand if encode else torch.randn
    return draw(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def on_meta(
    source: ModelSource, dtype: torch.dtype, size: SizeFlags, *, encode: bool
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Return the method and its argument, with no weights read or allocated."""
    vae = source.skeleton(dtype)
    argument = made_up_input(Shapes(vae), size, encode=encode, device="meta")
    return method_of(vae, encode=encode), argument.to(dtype)


def method_of(vae: Any, *, encode: bool) -> Callable[[Tensor], Tensor]:
    """Return the commands' decoder or encoder as a method of the model, so that it can replay."""
    function = conventions.encoder(vae) if encode else conventions.decoder(vae)
    return MethodType(lambda _, x: function(x), vae)
