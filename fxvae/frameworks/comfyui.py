"""A ComfyUI node that takes a VAE and devices, and gives a VAE that is split across them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae.api.parallelize import parallelize
from fxvae.errors import InputError, OptionError
from fxvae.frameworks.environment import options_from_environment
from fxvae.frameworks.wrapping import set_during
from fxvae.options.parsers import DEVICES
from fxvae.runtime.devices import chosen_devices

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]


class SplitVae:
    CATEGORY = "latent"
    DESCRIPTION = "Splits a VAE across devices, and fits it into their free memory, with no seams."
    FUNCTION = "split"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        devices = {"default": "all", "tooltip": 'Either "all", or a list such as cuda:0, cuda:1'}
        return {"required": {"vae": ("VAE",), "devices": ("STRING", devices)}}

    def split(self, vae: Any, devices: str) -> tuple[Any]:
        """The VAE that was given stays as it is."""
        vae.throw_exception_if_invalid()
        ranks = _devices(devices, vae.device)
        split = copy.copy(vae)
        split.patcher = _whole_weights(vae)
        methods = _Methods(split.patcher.model)
        parallelize(methods, devices=ranks, **options_from_environment())
        # That path works in strips of one shared buffer, to save the memory that bands do here.
        if fused := [each for each in methods.model.modules() if vars(each).get("fused_norm")]:
            for name in ("decode", "encode"):
                set_during(methods, name, fused, fused_norm=False)
        split.first_stage_model = model = copy.copy(methods.model)
        model.decode = partial(_decode, methods.decode)
        model.encode = partial(_encode, methods.encode)
        split.disable_offload = True  # ComfyUI may unload the weights, but not some of them.
        whole = vars(split).setdefault("fxvae_unsplit", vae)
        split.memory_used_decode = _share(whole.memory_used_decode, len(ranks))
        split.memory_used_encode = _share(whole.memory_used_encode, len(ranks))
        return (split,)


NODE_CLASS_MAPPINGS = {"FxvaeSplitVae": SplitVae}
NODE_DISPLAY_NAME_MAPPINGS = {"FxvaeSplitVae": "Split VAE (fxvae)"}


class _Methods:
    """Takes the split methods in place of the model, which other nodes go on using unsplit."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def decode(self, z: Tensor, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.model, "comfy_has_chunked_io", False):  # Or it would make one on the host.
            kwargs["output_buffer"] = z.new_empty(self.model.decode_output_shape(z.shape))
        return self.model.decode(z, *args, **kwargs)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.encode(*args, **kwargs)


def _decode(
    split: Callable[..., Any], *args: Any, output_buffer: Tensor | None = None, **kwargs: Any
) -> Any:
    """Fill ComfyUI's buffer afterwards. As an argument, it would be sent to every rank."""
    pixels = split(*args, **kwargs)
    return pixels if output_buffer is None else output_buffer.copy_(pixels)


def _encode(
    split: Callable[..., Any], x: Tensor, *args: Any, device: Any = None, **kwargs: Any
) -> Any:
    """Move the frames first. A model that is given ``device`` would move them piece by piece."""
    return split(x.to(device=device), *args, **kwargs)


def _whole_weights(vae: Any) -> Any:
    """Return a model patcher that puts all of the VAE's weights on its device before a call.

    A dynamic one fetches each as its layer runs, into memory that the next layer may take over.
    """
    patcher = vae.patcher
    if not (hasattr(patcher, "is_dynamic") and patcher.is_dynamic()):
        return patcher
    if patcher.cached_patcher_init is None:
        raise InputError(
            "ComfyUI loads this VAE's weights on demand, and its loader cannot load them again "
            "whole. Use the node Load VAE, or start ComfyUI with --disable-dynamic-vram."
        )
    whole = patcher.clone(disable_dynamic=True)
    whole.model.to(vae.vae_dtype)  # It has the file's, as a dynamic patcher casts in each layer.
    return whole


def _devices(text: str, own: torch.device) -> list[torch.device]:
    names = text.replace(",", " ").split()
    devices = chosen_devices(DEVICES("devices", "all" if names == ["all"] else names), own)
    if devices[0] != own:
        raise OptionError(f"ComfyUI runs this VAE on {own}, so add that to the devices: {text}")
    return devices


def _share(estimate: Callable[..., float], ranks: int) -> Callable[..., float]:
    """ComfyUI unloads other models until its estimate is free, and sizes batches by it."""
    return lambda *args: estimate(*args) / ranks
