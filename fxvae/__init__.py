"""Split a diffusion VAE across devices. The result equals one device's.

    vae.decode = torch.compile(vae.decode, backend="vae_pp")

The names in ``__all__`` are the public interface. All other modules are private, and
docs/architecture.md says what lives where.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fxvae import errors
from fxvae.errors import *  # noqa: F403

if TYPE_CHECKING:
    from fxvae import compat as compat
    from fxvae.aot.export import export as export
    from fxvae.aot.load import load as load
    from fxvae.api.handle import Handle as Handle
    from fxvae.api.inspection import explain as explain
    from fxvae.api.inspection import simulate as simulate
    from fxvae.api.parallelize import parallelize as parallelize
    from fxvae.debug.api import diff as diff
    from fxvae.debug.divergence import Divergence as Divergence
    from fxvae.debug.report import Diff as Diff
    from fxvae.frontend.stream import Stream as Stream
    from fxvae.ir.local import Local as Local
    from fxvae.partition.register_rule import register_rule as register_rule
    from fxvae.report.explanation import Explanation as Explanation
    from fxvae.runtime.observation import Observation as Observation
    from fxvae.runtime.observation import observe as observe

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
_PUBLIC = sorted(["compat", *_HOMES, *(name for name in vars(errors) if not name.startswith("_"))])

if not TYPE_CHECKING:  # A type checker cannot compute the list, and goes by the imports above.
    __all__ = _PUBLIC


def __getattr__(name: str) -> Any:
    if name == "compat":
        return import_module("fxvae.compat")
    if name not in _HOMES:
        raise AttributeError(f"module 'fxvae' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return _PUBLIC
