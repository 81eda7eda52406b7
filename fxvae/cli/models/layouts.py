"""The names that a VAE's weights have in the files of its authors and of ComfyUI.

A layout is a function from a file's weights to the same weights under diffusers' names. Diffusers
has one for some classes. The tables here serve the others, and the depths that it does not expect.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

Weights = dict[str, Tensor]
Layout = Callable[[Weights], Weights]
#: Patterns and their replacements, applied to each name in order.
Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]


def layouts_of(model: Any) -> list[Layout]:
    """Return the layouts that a file for this model may have. One may raise on a foreign file."""
    class_name = type(model).__name__
    found: list[Layout] = [partial(_renamed, _OLDER_DIFFUSERS)]
    if loader := SINGLE_FILE_LOADABLE_CLASSES.get(class_name):
        convert = loader["checkpoint_mapping_fn"]  # type: ignore[index]
        # Converters differ on whether they expect the prefix.
        found += [partial(_converted, convert, model.config, prefix) for prefix in ("", "vae.")]
    if rules := _RULES.get(class_name):
        found.append(partial(_renamed, rules(model.config)))
    return found


def _converted(convert: Any, config: Any, prefix: str, weights: Weights) -> Weights:
    original = {prefix + name: tensor for name, tensor in weights.items()}
    return dict(convert(checkpoint=original, config=dict(config)))


def _renamed(rules: Rules, weights: Weights) -> Weights:
    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in weights.items()}


_OLDER_DIFFUSERS: Rules = [
    (r"(attentions\.\d+)\.(query|key|value)\.", lambda m: f"{m[1]}.to_{m[2][0]}."),
    (r"(attentions\.\d+)\.proj_attn\.", r"\1.to_out.0."),
]


def _latent_diffusion(config: Any, last_norm: str = "conv_norm_out") -> Rules:
    """Latent diffusion's names, which number the decoder's levels from the finest."""
    coarsest = len(config["block_out_channels"]) - 1
    return [
        (r"\.up\.(\d+)\.", lambda m: f".up_blocks.{coarsest - int(m[1])}."),
        (r"\.down\.", ".down_blocks."),
        (r"\.mid\.(block|attn)_(\d+)\.", lambda m: f".mid_block.{m[1]}.{int(m[2]) - 1}."),
        (r"\.block\.", ".resnets."),
        (r"\.attn\.(\d+)\.norm\.", r".attentions.\1.group_norm."),
        (r"\.attn\.(\d+)\.proj_out\.", r".attentions.\1.to_out.0."),
        (r"\.attn\.(\d+)\.([qkv])\.", r".attentions.\1.to_\2."),
        (r"\.(up|down)sample\.", r".\1samplers.0."),
        (r"\.nin_shortcut\.", ".conv_shortcut."),
        (r"\.norm_out\.", f".{last_norm}."),
        (r"^(?:en|de)coder\.(\w*quant_conv)\.", r"\1."),  # FLUX.2 keeps these in its halves.
    ]


def _wan(config: Any) -> Rules:
    """Wan's names, which number layers by their place in a sequence."""
    resnets = config["num_res_blocks"] + 1

    def level(match: re.Match[str]) -> str:
        index, place = divmod(int(match[1]), resnets + 1)
        layer = f"resnets.{place}" if place < resnets else "upsamplers.0"
        return f".up_blocks.{index}.{layer}."

    return [
        # Wan 2.2 has a sequence for each level, and Wan 2.1 one for all.
        (
            r"\.(up|down)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)",
            r".\1_blocks.\2.\1sampler.",
        ),
        (r"\.(up|down)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
        (r"\.upsamples\.(\d+)\.", level),
        (r"\.downsamples\.", ".down_blocks."),
        (r"\.middle\.1\.", ".mid_block.attentions.0."),
        (r"\.middle\.([02])\.", lambda m: f".mid_block.resnets.{int(m[1]) // 2}."),
        (r"^conv1\.", "quant_conv."),
        (r"^conv2\.", "post_quant_conv."),
        (r"coder\.conv1\.", "coder.conv_in."),
        (r"\.head\.0\.", ".norm_out."),
        (r"\.head\.2\.", ".conv_out."),
        (r"\.residual\.0\.", ".norm1."),
        (r"\.residual\.2\.", ".conv1."),
        (r"\.residual\.3\.", ".norm2."),
        (r"\.residual\.6\.", ".conv2."),
        (r"\.shortcut\.", ".conv_shortcut."),
    ]


_RULES: dict[str, Callable[[Any], Rules]] = {
    "AutoencoderKL": _latent_diffusion,
    "AutoencoderKLFlux2": _latent_diffusion,
    "AutoencoderKLHunyuanVideo": _latent_diffusion,  # ComfyUI's file. Tencent's needs no renaming.
    "AutoencoderKLCogVideoX": partial(_latent_diffusion, last_norm="norm_out"),
    "AutoencoderKLWan": _wan,
    "AutoencoderKLQwenImage": _wan,
    "AutoencoderKLQwenImage21": _wan,
}
