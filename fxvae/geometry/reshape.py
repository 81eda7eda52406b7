"""Layouts under which a global reshape is a reshape of each tile."""

from __future__ import annotations

import math
from dataclasses import replace

from fxvae.geometry.indices import Shape
from fxvae.geometry.layout import Layout, Split


def reshaped(layout: Layout, shape: Shape) -> tuple[Layout, Layout] | None:
    """The layouts before and after reshaping to ``shape``, or None if the tiles cannot survive.

    The layout before is ``layout`` itself, unless its cuts fall inside what becomes one index.
    """
    pairs = [
        _reshape_split(split, layout.shape, shape) if split else (None, None)
        for split in layout.splits
    ]
    if any(pair is None for pair in pairs):
        return None
    before, after = zip(*filter(None, pairs), strict=True)
    return replace(layout, splits=before), Layout(shape, layout.grid, after)


def _stride(shape: Shape, dim: int) -> int:
    return math.prod(shape[dim + 1 :])


def _reshape_split(split: Split, old: Shape, new: Shape) -> tuple[Split, Split] | None:
    # In the flattened tensor the split is still periodic, with everything scaled by its stride.
    # It can move to the one new dim whose step is below that period and whose span is not.
    stride = _stride(old, split.dim)
    period = split.period * stride
    ragged = split.phase or old[split.dim] % split.period
    for dim, size in enumerate(new):
        step = _stride(new, dim)
        if (step, size) == (stride, old[split.dim]):
            return split, replace(split, dim=dim)
        if not ragged and step < period and period % step == 0 and (step * size) % period == 0:
            grain = math.lcm(stride, step)
            flat = [(cut * stride + grain // 2) // grain * grain for cut in split.cuts]
            before = Split(split.dim, tuple(cut // stride for cut in flat))
            return before, Split(dim, tuple(cut // step for cut in flat))
    return None
