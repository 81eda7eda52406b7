"""Layouts under which a global reshape is a reshape of each tile."""

from __future__ import annotations

import math
from dataclasses import replace

from fxvae.geometry.indices import Shape
from fxvae.geometry.layout import DimSharding, Layout


def reshaped(layout: Layout, shape: Shape) -> tuple[Layout, Layout] | None:
    """The layouts before and after reshaping to ``shape``, or None if the tiles cannot survive.

    The layout before is ``layout`` itself, unless its cuts fall inside what becomes one index.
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
    # In the flattened tensor the split is still periodic, with everything scaled by its stride.
    # It can move to the one new dim whose step is below that period and whose span is not.
    stride = _stride(old, sharding.dim)
    period = sharding.period * stride
    ragged = sharding.phase or old[sharding.dim] % sharding.period
    for dim, size in enumerate(new):
        step = _stride(new, dim)
        if (step, size) == (stride, old[sharding.dim]):
            return sharding, replace(sharding, dim=dim)
        if not ragged and step < period and period % step == 0 and (step * size) % period == 0:
            grain = math.lcm(stride, step)
            flat = [(cut * stride + grain // 2) // grain * grain for cut in sharding.cuts]
            before = DimSharding(sharding.dim, tuple(cut // stride for cut in flat))
            return before, DimSharding(dim, tuple(cut // step for cut in flat))
    return None
