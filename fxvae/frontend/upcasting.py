"""The dtypes in which a pipeline may call its VAE.

Some float16 VAEs overflow, and say so with ``force_upcast``. SDXL's pipelines then cast them to
float32 around each call. Stable Diffusion's do not, though their VAEs say the same.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def may_upcast(vae: Any, pipeline: type) -> bool:
    """Return whether a float16 VAE may be called in float32. Only diffusers' pipelines tell."""
    if not getattr(getattr(vae, "config", None), "force_upcast", False):
        return False
    if not pipeline.__module__.startswith("diffusers.pipelines."):
        return True
    classes = (each for each in pipeline.__mro__ if each.__module__.startswith("diffusers."))
    try:
        return any("force_upcast" in inspect.getsource(each) for each in classes)
    except OSError:  # It was installed without its source.
        return True


@contextmanager
def in_float32(models: Sequence[nn.Module]) -> Iterator[None]:
    """Cast the weights for the length of the block. Each then gets its own dtype back."""
    dtypes = [weight.dtype for weight in _weights(models)]
    try:
        for model in models:
            nn.Module.to(model, torch.float32)  # Diffusers' own `to` logs advice for users.
        yield
    finally:
        for weight, dtype in zip(_weights(models), dtypes, strict=True):
            weight.data = weight.data.to(dtype)


def _weights(models: Sequence[nn.Module]) -> Iterator[Tensor]:
    for model in models:
        for named in (model.named_parameters, model.named_buffers):
            yield from (weight for _, weight in named(remove_duplicate=False))
