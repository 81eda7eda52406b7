"""Builds a full-size model in a process that may have an earlier commit's fxvae."""

try:
    from fxvae.cli.models.presets import build_preset
except ImportError:
    from fxvae.models.presets import build_preset

__all__ = ["LATENTS", "build_preset"]

LATENTS = {"sd": (1, 4, 32, 32), "qwen-image": (1, 16, 1, 32, 32), "wan2.1": (1, 16, 3, 16, 16)}
