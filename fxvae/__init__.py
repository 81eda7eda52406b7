"""Split a diffusion VAE across devices, exactly.

    vae.decode = torch.compile(vae.decode, backend="vae_pp")

The names in ``__all__`` are the public interface. All other modules are private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fxvae.errors import (
    ArtifactError,
    CaptureError,
    CompilerError,
    FxvaeError,
    FxvaeWarning,
    GroupError,
    InputError,
    MismatchError,
    MissingRankError,
    OptionError,
    PlanError,
    RankFailedError,
    UnsupportedOpError,
)

if TYPE_CHECKING:
    from fxvae.aot.export import export
    from fxvae.aot.load import load
    from fxvae.inspection import explain, simulate
    from fxvae.report import Explanation

__all__ = [
    "ArtifactError",
    "CaptureError",
    "CompilerError",
    "Explanation",
    "FxvaeError",
    "FxvaeWarning",
    "GroupError",
    "InputError",
    "MismatchError",
    "MissingRankError",
    "OptionError",
    "PlanError",
    "RankFailedError",
    "UnsupportedOpError",
    "explain",
    "export",
    "load",
    "simulate",
]

#: These need torch, which takes seconds to import, so they load on first use.
_HOMES = {
    "Explanation": "fxvae.report",
    "explain": "fxvae.inspection",
    "export": "fxvae.aot.export",
    "load": "fxvae.aot.load",
    "simulate": "fxvae.inspection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxvae' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
