"""Gives a rank's part of local attention back to the library whose op the model has called.

Its fused kernel copies no keys. It knows only whole grids, so the rank's keys, halo included, are
taken for one, and the queries are padded to match. That is done only if the kernel's windows on
this small grid are those that the queries must have.
"""

from __future__ import annotations

import importlib
import math
from contextlib import suppress
from typing import Any

import torch

from fxvae.geometry.indices import Shape
from fxvae.geometry.reach import Reach
from fxvae.ir.builder import proxy_type
from fxvae.ir.instructions import trim
from fxvae.ir.local_attention import LibraryCall
from fxvae.ir.ops import aten

#: Where the libraries have fused kernels.
_DEVICES = ("cuda",)
#: With the padding, there may be this many times the queries. Beyond that, tiles waste less.
_MOST_GROWTH = 3


def by_library(query: Any, key: Any, value: Any, reach: list[Reach], call: LibraryCall) -> Any:
    """Write the library's call on proxies. None if it cannot make just these results."""
    queries, grid = (proxy_type(x).shape[1:-2] for x in (query, key))
    if proxy_type(query).device.type not in _DEVICES or not call.takes(grid):
        return None
    places = list(map(_place, reach, call.reach(grid)))
    if None in places or math.prod(grid) > _MOST_GROWTH * math.prod(queries):
        return None
    if not (library := _library(call)):
        return None
    bounds = [(dim, own.start, own.stop) for dim, own in enumerate(filter(None, places), 1)]
    amounts = [n for dim, start, stop in reversed(bounds) for n in (start, grid[dim - 1] - stop)]
    if any(amounts):
        query = aten.pad.default(query, [0, 0, 0, 0, *amounts], "constant", None)
    operands = list(map(aten.contiguous.default, (query, key, value)))
    if "q_shape" in call.arguments:
        return trim(_on_tiles(library, call, operands, grid), bounds)
    result = getattr(library, call.op).default(*operands, **call.arguments)
    return trim(result[0] if isinstance(proxy_type(result), tuple) else result, bounds)


def _place(part: Reach, whole: Reach) -> range | None:
    """Return the queries of ``whole`` that have the windows of ``part``."""
    for start in range(len(whole) - len(part) + 1):
        own = slice(start, start + len(part))
        if (whole.starts[own], whole.stops[own]) == (part.starts, part.stops):
            return range(own.start, own.stop)
    return None


def _library(call: LibraryCall) -> Any:
    """Return the library's ops. A worker has yet to import the package, which has their name."""
    ops = getattr(torch.ops, call.library)
    if not hasattr(ops, call.op):
        with suppress(ImportError):
            importlib.import_module(call.library)
    return ops if hasattr(ops, call.op) else None


def _on_tiles(natten: Any, call: LibraryCall, operands: list[Any], grid: Shape) -> Any:
    """NATTEN's kernels for Hopper and Blackwell take the tokens tile by tile."""
    named, suffix = call.arguments, f"_{len(grid)}d"
    dilation, tiles = named["dilation"], [named["q_tile_shape"], *[named["kv_tile_shape"]] * 2]

    def padded(tile: list[int]) -> list[int]:
        """The grid of the tokens that lie a dilation apart, in whole tiles."""
        return [-(-n // (t * d)) * t for n, t, d in zip(grid, tile, dilation, strict=True)]

    permute, unpermute = (getattr(natten, f"token_{x}{suffix}") for x in ("permute", "unpermute"))
    tiled = (permute.default(x, t, dilation, True) for x, t in zip(operands, tiles, strict=True))
    shapes = {"q_shape": padded(tiles[0]), "kv_shape": padded(tiles[1]), "qkv_shape": list(grid)}
    result = getattr(natten, call.op).default(*tiled, **named | shapes)[0]
    return unpermute.default(result, list(grid), tiles[0], dilation, True)
