"""Pools with a fixed window. Adaptive ones are resampling, and live in ``interpolation``."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxvae.geometry.indices import Indices
from fxvae.geometry.layout import Layout
from fxvae.geometry.window import Window
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.plan import Payload, Rewrite
from fxvae.partition.context import RuleContext, Unsplittable
from fxvae.partition.registry import rule
from fxvae.partition.strategies import windowed
from fxvae.partition.strategies.formulas import accumulation_dtype, along_dim

aten = torch.ops.aten

_MAX_POOLS = {aten.max_pool1d.default: 1, aten.max_pool2d.default: 2, aten.max_pool3d.default: 3}
_INDEXED = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}
_AVERAGE_POOLS = {aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3}


def _windows(op: RuleContext, count: int) -> tuple[dict[int, Window], Layout]:
    x, kernel = op.input, op["kernel_size"]
    parameters = kernel, op["stride"] or kernel, op["padding"], op.args.get("dilation", 1)
    windows = windowed.windows_over(x, count, *parameters)
    layout = windowed.spatial_layout(op, windows, batch=range(x.ndim - count))
    out = windowed.output_layout(layout, op.shape, windows, Window.output_cut)
    if reason := windowed.describe_halo(out, windows):
        op.note(Rewrite.HALO, reason, Payload.HALO)
    return windows, out


def _halo_arguments(
    op: RuleContext, windows: Mapping[int, Window], out: Layout, fill: float
) -> Any:
    shard = op.fetch(op.input, windowed.sources(op.input, out, windows), fill)
    return {"self": shard, "padding": windowed.inner_padding(out, windows)}


@rule(*_MAX_POOLS, *_INDEXED)
def max_pool(op: RuleContext) -> Any:
    """Each rank pools the window under its own outputs."""
    if op.target in _INDEXED and op.uses_result(1):
        raise Unsplittable("it returns indices into the whole tensor")
    windows, out = _windows(op, {**_MAX_POOLS, **_INDEXED}[op.target])
    dtype = op.type.dtype
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    return op.run(out, **_halo_arguments(op, windows, out, lowest))


@rule(*_AVERAGE_POOLS)
def average_pool(op: RuleContext) -> Any:
    """The tile's pool divides by the whole kernel, so outputs that count less are scaled up."""
    windows, out = _windows(op, _AVERAGE_POOLS[op.target])
    arguments = _halo_arguments(op, windows, out, 0)
    cut = {dim: windows[dim] for dim in out.sharded_dims if dim in windows}

    def scales(dim: int, outputs: Indices) -> list[float]:
        window = cut[dim]
        margin = window.padding * op["count_include_pad"]
        counted = Indices.span(-margin, op.input.shape[dim] + margin)
        return [window.kernel / len(window.sources(Indices.of([o])) & counted) for o in outputs]

    uneven = [dim for dim in cut if set(scales(dim, Indices.span(0, op.shape[dim]))) != {1}]
    if op["divisor_override"] or not uneven:
        return op.run(out, **arguments)
    pooled = op.call(Buffer.holding(out.shards, op.type), **arguments)
    factors = PerRank([(dim, scales(dim, shard[dim])) for dim in uneven] for shard in out.shards)
    return op.compute(out, _rescale, pooled, factors, op.type.ndim, op.type.dtype)


def _rescale(
    x: Any, factors: Sequence[tuple[int, list[float]]], ndim: int, dtype: torch.dtype
) -> Any:
    for dim, scales in factors:
        x = aten.mul.Tensor(x, along_dim(scales, dim, ndim, accumulation_dtype(dtype)))
    return aten.to.dtype(x, dtype)
