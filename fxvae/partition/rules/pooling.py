"""Rules for pools with a fixed window. Adaptive pools are in ``interpolation.py``.

The width of the halo comes from ``geometry/window.py``.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.ops import aten
from fxvae.ir.plan import Payload, Rewrite
from fxvae.partition.context import RuleContext, Unsplittable
from fxvae.partition.registry import rule
from fxvae.partition.strategies.formulas import accumulation_dtype, along_dim
from fxvae.partition.strategies.windowed import Windowed, shard_windowed
from fxvae.partition.value import RuleResult

_MAX_POOLS = {aten.max_pool1d.default: 1, aten.max_pool2d.default: 2, aten.max_pool3d.default: 3}
_INDEXED = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}
_AVERAGE_POOLS = {aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3}


def _fetch_windows(op: RuleContext, count: int, fill: float) -> tuple[Windowed, dict[str, object]]:
    """Fetch the inputs under each rank's outputs, and return the arguments of its local pool."""
    kernel = op["kernel_size"]
    parameters = kernel, op["stride"] or kernel, op["padding"], op.args.get("dilation", 1)
    windowed = shard_windowed(op, count, parameters, batch=range(op.input.ndim - count))
    if reason := windowed.describe_halo():
        op.note(Rewrite.HALO, reason, Payload.HALO)
    inputs = op.fetch(op.input, windowed.sources(windowed.out.shards), fill)
    return windowed, {"self": inputs, "padding": windowed.inner_padding()}


@rule(*_MAX_POOLS, *_INDEXED)
def max_pool(op: RuleContext) -> RuleResult:
    """Each rank pools the window under its own outputs."""
    if op.target in _INDEXED and op.uses_result(1):
        raise Unsplittable("it returns indices into the unsharded tensor")
    dtype = op.type.dtype
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    windowed, arguments = _fetch_windows(op, (_MAX_POOLS | _INDEXED)[op.target], lowest)
    return op.run(windowed.out, **arguments)


@rule(*_AVERAGE_POOLS)
def average_pool(op: RuleContext) -> RuleResult:
    """Each rank pools the window under its own outputs, and corrects the divisor at the edges.

    The local pool takes fetched padding for data, and always divides by the full kernel size.
    """
    windowed, arguments = _fetch_windows(op, _AVERAGE_POOLS[op.target], 0)
    out, windows = windowed.out, windowed.sharded

    def scales(dim: int, outputs: Indices) -> list[float]:
        window = windows[dim]
        margin = window.padding if op["count_include_pad"] else 0
        counted = Indices.span(-margin, op.input.shape[dim] + margin)
        return [window.kernel / len(window.sources(Indices.of([o])) & counted) for o in outputs]

    uneven = [dim for dim in windows if set(scales(dim, Indices.span(0, op.shape[dim]))) != {1}]
    if op["divisor_override"] or not uneven:
        return op.run(out, **arguments)
    pooled = op.call(Buffer.holding(out.shards, op.type), **arguments)
    factors = PerRank({dim: scales(dim, shard[dim]) for dim in uneven} for shard in out.shards)
    return op.compute(out, _rescale, pooled, factors, op.type.ndim, op.type.dtype)


def _rescale(x: Tensor, factors: dict[int, list[float]], ndim: int, dtype: torch.dtype) -> Tensor:
    for dim, scales in factors.items():
        x = aten.mul.Tensor(x, along_dim(scales, dim, ndim, accumulation_dtype(dtype)))
    return aten.to.dtype(x, dtype)
