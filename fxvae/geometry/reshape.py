"""Finds the layouts under which a global reshape is a local reshape of each shard."""

from __future__ import annotations

import math
from dataclasses import replace

from fxvae.geometry.indices import Shape
from fxvae.geometry.layout import DimSharding, Layout


def reshaped(layout: Layout, shape: Shape) -> tuple[Layout, Layout] | None:
    """Return the layouts before and after a reshape to ``shape``, or None if there are none.

    The layout before is ``layout`` itself, unless a cut falls inside what becomes a single index.
    That cut is moved, and the caller must reshard first.
    """
    pairs = [
        _reshape_sharding(sharding, layout.shape, shape) if sharding else (None, None)
        for sharding in layout.shardings
    ]
    if any(pair is None for pair in pairs):
        return None
    before, after = zip(*filter(None, pairs), strict=True)
    return replace(layout, shardings=before), Layout(shape, layout.grid, after)


def _stride(shape: Shape, dim: int) -> int:
    return math.prod(shape[dim + 1 :])


def _reshape_sharding(
    sharding: DimSharding, old: Shape, new: Shape
) -> tuple[DimSharding, DimSharding] | None:
    # In the flattened tensor the sharding is still periodic, scaled by the stride of its dim.
    # It can move to the one new dim whose step is below that period and whose span is not.
    stride = _stride(old, sharding.dim)
    period = sharding.period * stride
    ragged = sharding.phase or old[sharding.dim] % sharding.period
    for dim, size in enumerate(new):
        step = _stride(new, dim)
        if (step, size) == (stride, old[sharding.dim]):
            return sharding, replace(sharding, dim=dim)
        if not ragged and step < period and period % step == 0 and (step * size) % period == 0:
            # Round each cut to the nearest place that is a boundary in both shapes.
            unit = math.lcm(stride, step)
            flat = [(cut * stride + unit // 2) // unit * unit for cut in sharding.cuts]
            before = DimSharding(sharding.dim, tuple(cut // stride for cut in flat))
            return before, DimSharding(dim, tuple(cut // step for cut in flat))
    return None
