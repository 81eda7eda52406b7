"""Released VAE architectures at full size, with seeded random weights and no download.

The table imports no torch, so that a command line can list and check names at once.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fxvae.errors import InputError
from fxvae.support.messages import choices_hint

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Architecture:
    """A diffusers class, and the part of its config that differs from the class's defaults."""

    class_name: str
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def model_class(self) -> Any:
        import diffusers

        found = getattr(diffusers, self.class_name, None)
        if found is None:
            raise InputError(
                f"diffusers {diffusers.__version__} has no class {self.class_name}. "
                "Upgrade diffusers, or pick another model."
            )
        return found

    def empty(self) -> Any:
        """Return the model with its parameters on the meta device and its buffers real."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            model = self.model_class.from_config(dict(self.config))
        return model.eval().requires_grad_(False)


def _ldm(**config: Any) -> Architecture:
    """Return the autoencoder of latent diffusion, which the image models below all share."""
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "block_out_channels": (128, 256, 512, 512),
        "layers_per_block": 2,
        "sample_size": 1024,
    }
    return Architecture("AutoencoderKL", blocks | config)


_LDM_16: dict[str, Any] = {
    "latent_channels": 16,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}

_WAN22 = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "patch_size": 2,
    "in_channels": 12,
    "out_channels": 12,
    "scale_factor_spatial": 16,
    "latents_mean": (
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542,
        0.2813, 0.0891, 0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109,
        0.2665, -0.2108, -0.2158, 0.2502, -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899,
        -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748,
        0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ),
    "latents_std": (
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344,
        0.5894, 1.0901, 0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804,
        0.5833, 1.4146, 0.8986, 0.5659, 0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999,
        0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887,
        0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ),
}  # fmt: skip

# An entry with no config is a class whose defaults are the released model.
PRESETS: Mapping[str, Architecture] = {
    "sd": _ldm(scaling_factor=0.18215, sample_size=512),
    "sdxl": _ldm(scaling_factor=0.13025),
    "flux": _ldm(**_LDM_16, scaling_factor=0.3611, shift_factor=0.1159),
    "sd3": _ldm(**_LDM_16, scaling_factor=1.5305, shift_factor=0.0609),
    "flux2": Architecture("AutoencoderKLFlux2"),
    "wan2.1": Architecture("AutoencoderKLWan"),
    "wan2.2": Architecture("AutoencoderKLWan", _WAN22),
    "qwen-image": Architecture("AutoencoderKLQwenImage"),
    "hunyuan-video": Architecture("AutoencoderKLHunyuanVideo"),
    "cogvideox": Architecture("AutoencoderKLCogVideoX"),
    "cogvideox-5b": Architecture("AutoencoderKLCogVideoX", {"scaling_factor": 0.7}),
    "ltx": Architecture("AutoencoderKLLTXVideo"),
}


def build_preset(
    name: str,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Any:
    """Return a preset in eval mode. Its weights depend on ``seed`` alone, on any device."""
    import torch

    if name not in PRESETS:
        raise InputError(f"There is no preset {name!r}.{choices_hint(name, PRESETS)}")
    model = PRESETS[name].empty()
    generator = torch.Generator().manual_seed(seed)
    weights = {key: _draw(key, empty, generator) for key, empty in model.named_parameters()}
    model.load_state_dict(weights, strict=False, assign=True)
    return cast(model, dtype or torch.float32).to(device)


def cast(model: Any, dtype: torch.dtype) -> Any:
    """``model.to(dtype)``, without the warning that diffusers logs for every cast."""
    import torch

    return torch.nn.Module.to(model, dtype)


def _draw(key: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draw a parameter that keeps the size of activations about the same from layer to layer."""
    if key.endswith("bias"):
        centre, reach = 0.0, 0.05
    elif like.squeeze().ndim <= 1:  # The gain of a norm.
        centre, reach = 1.0, 0.1
    else:  # Uniform on ±a has variance a²/3, and a variance of 1/fan_in preserves the input's.
        centre, reach = 0.0, (3 / like[0].numel()) ** 0.5
    weight = like.new_empty(like.shape, device="cpu")
    return weight.uniform_(centre - reach, centre + reach, generator=generator)
