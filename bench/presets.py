"""Builds a full-size model in a process that may have an earlier commit's fxvae."""

try:
    from fxvae.cli.models.presets import build_preset
except ImportError:
    from fxvae.models.presets import build_preset

__all__ = ["build_preset"]
