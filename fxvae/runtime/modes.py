"""Translates the ``mode`` of ``torch.compile``, such as ``"max-autotune"``, into options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fxvae.errors import OptionError
from fxvae.options import Options
from fxvae.support._torch.dynamo import inductor_modes
from fxvae.support.messages import choices_hint
from fxvae.support.once import warn_once
from fxvae.targets import choose_compiler

_CUDA_GRAPHS = "triton.cudagraphs"


def parse_with_mode(given: Mapping[str, Any] | None) -> tuple[Options, str]:
    """Validate options that may include ``mode``."""
    others = dict(given or {})
    mode = others.pop("mode", None)
    if mode is None:
        mode = "default"
    if not isinstance(mode, str) or mode not in inductor_modes():
        raise OptionError(f"mode={mode!r} is not valid.{choices_hint(mode, inductor_modes())}")
    return Options.parse(others), mode


def apply_mode(options: Options, mode: str, device: torch.device) -> Options:
    """Add the mode's settings to ``compiler_options``. Warns once of any that are left out."""
    settings = dict(inductor_modes()[mode])
    if not settings:
        return options
    compiler = choose_compiler(options, device)
    if compiler != "inductor":
        name = getattr(compiler, "__name__", compiler)
        warn_once(
            f"mode {mode}",
            f"mode={mode!r} is left out: it holds settings of Inductor, and the compiler here is "
            f"{name!r}. The call is split all the same.",
        )
        return options
    if settings.pop(_CUDA_GRAPHS, False):
        warn_once(
            f"mode {mode}",
            f"mode={mode!r} asks for CUDA graphs, which fxvae cannot record yet, so they are left "
            'out. All else applies. "default" and "max-autotune-no-cudagraphs" ask for none.',
        )
    return replace(options, compiler_options={**settings, **options.compiler_options})
