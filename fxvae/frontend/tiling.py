"""Notices that a diffusers autoencoder is cutting the picture into tiles of its own."""

from __future__ import annotations

import re

from torch import fx

#: A frame of a stack trace. Allegro has no other way to run.
_TILED = re.compile(r'(?<!allegro\.py)", line \d+, in _?(spatial_)?tiled_(de|en)code\b')


def tiling_hints(module: fx.GraphModule) -> dict[str, str]:
    """Warnings by subject, for one of Dynamo's graphs."""
    if not any(_TILED.search(node.stack_trace or "") for node in module.graph.nodes):
        return {}
    return {
        "tiling": "The VAE's own tiling is on, so the result equals its tiled one, seams included. "
        "Splitting already divides the memory among the ranks: turn tiling off with "
        "vae.disable_tiling() to remove the seams, and the work on the overlaps."
    }
