"""Split a diffusion VAE across devices. The result equals one device's.

    vae.decode = torch.compile(vae.decode, backend="vae_pp")

The names in ``__all__`` are the public interface. All other modules are private, and
docs/architecture.md says what lives where.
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
    MemoryLimitError,
    MismatchError,
    MissingRankError,
    OptionError,
    PlanError,
    QueueFullError,
    RankFailedError,
    UnsupportedOpError,
)

if TYPE_CHECKING:
    from fxvae import compat
    from fxvae.aot.export import export
    from fxvae.aot.load import load
    from fxvae.api.handle import Handle
    from fxvae.api.inspection import explain, simulate
    from fxvae.api.parallelize import parallelize
    from fxvae.debug.api import diff
    from fxvae.debug.divergence import Divergence
    from fxvae.debug.report import Diff
    from fxvae.frontend.stream import Stream
    from fxvae.ir.local import Local
    from fxvae.partition.register_rule import register_rule
    from fxvae.report.explanation import Explanation
    from fxvae.runtime.observation import Observation, observe

__all__ = [
    "ArtifactError",
    "CaptureError",
    "CompilerError",
    "Diff",
    "Divergence",
    "Explanation",
    "FxvaeError",
    "FxvaeWarning",
    "GroupError",
    "Handle",
    "InputError",
    "Local",
    "MemoryLimitError",
    "MismatchError",
    "MissingRankError",
    "Observation",
    "OptionError",
    "PlanError",
    "QueueFullError",
    "RankFailedError",
    "Stream",
    "UnsupportedOpError",
    "compat",
    "diff",
    "explain",
    "export",
    "load",
    "observe",
    "parallelize",
    "register_rule",
    "simulate",
]

#: These need torch, which takes seconds to import, so they load on first use.
_HOMES = {
    "Local": "fxvae.ir.local",
    "register_rule": "fxvae.partition.register_rule",
    "Diff": "fxvae.debug.report",
    "Divergence": "fxvae.debug.divergence",
    "Explanation": "fxvae.report.explanation",
    "Handle": "fxvae.api.handle",
    "Observation": "fxvae.runtime.observation",
    "Stream": "fxvae.frontend.stream",
    "diff": "fxvae.debug.api",
    "explain": "fxvae.api.inspection",
    "export": "fxvae.aot.export",
    "load": "fxvae.aot.load",
    "observe": "fxvae.runtime.observation",
    "parallelize": "fxvae.api.parallelize",
    "simulate": "fxvae.api.inspection",
}


def __getattr__(name: str) -> Any:
    if name == "compat":
        return import_module("fxvae.compat")
    if name not in _HOMES:
        raise AttributeError(f"module 'fxvae' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
