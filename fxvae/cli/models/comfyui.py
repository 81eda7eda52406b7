"""What ComfyUI's Save Latent node writes: the latents that ComfyUI's own VAE takes.

For most models those are unscaled. For some, its VAE undoes the scaling itself.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxvae.cli.models.conventions import unscale_latents
from fxvae.errors import InputError

#: An empty tensor of this name marks the file.
MARK = "latent_format_version_0"

_SCALED = {
    "AutoencoderKLFlux2",
    "AutoencoderKLLTXVideo",
    "AutoencoderKLLTX2Video",
    "LTX2VideoDiffusionDecoderModel",
    "AutoencoderKLMiniMaxH3",
    "AutoencoderKLMiniMaxH3Image",
}


def interpret(path: Path, vae: Any, latents: Tensor) -> tuple[Tensor, bool]:
    """Return the latents for ``vae``, and whether they are scaled. It needs no weights."""
    class_name = type(vae).__name__
    if class_name == "AutoencoderTiny":
        raise InputError(
            f"ComfyUI saved {path} for a full VAE, and a tiny autoencoder does not know that "
            "VAE's scaling. Pass the full VAE as --model."
        )
    if class_name == "AutoencoderKLCosmos":
        # Its statistics are per frame, and ComfyUI starts again at the end of their table.
        period = len(vae.config["latents_mean"]) // latents.shape[1]
        return torch.cat([unscale_latents(vae, x) for x in latents.split(period, 2)], 2), False
    return latents, class_name in _SCALED
