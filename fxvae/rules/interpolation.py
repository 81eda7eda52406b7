"""Interpolation and adaptive pooling: slice the sources of the owned outputs, run, and trim.

By a whole factor, a slice sees the same sampling grid as the whole tensor, so the op itself runs
on it. At any other ratio it would not. There the cut dim is resampled with the weights that the
op uses at the global size, and the op does only the other dims.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices
from fxvae.geometry.layout import Layout, Split
from fxvae.plan.steps import Buffer, PerRank, Rewrite
from fxvae.rules.formulas import accumulation_dtype
from fxvae.rules.op import Op, Unsplittable, cut_error
from fxvae.rules.registry import rule

aten = torch.ops.aten

#: For each op, its number of dims, and how many inputs beside the nearest one an output reads
#: when upsampling by a whole factor; None if such a slice does not behave like the whole.
_KINDS: dict[Any, tuple[int, int | None]] = {
    aten.upsample_nearest1d.vec: (1, 0),
    aten.upsample_nearest2d.vec: (2, 0),
    aten.upsample_nearest3d.vec: (3, 0),
    aten._upsample_nearest_exact1d.vec: (1, 0),
    aten._upsample_nearest_exact2d.vec: (2, 0),
    aten._upsample_nearest_exact3d.vec: (3, 0),
    aten.upsample_linear1d.vec: (1, 1),
    aten.upsample_bilinear2d.vec: (2, 1),
    aten.upsample_trilinear3d.vec: (3, 1),
    aten.upsample_bicubic2d.vec: (2, 2),
    aten._upsample_bilinear2d_aa.vec: (2, None),
    aten._upsample_bicubic2d_aa.vec: (2, None),
    aten._adaptive_avg_pool2d.default: (2, None),
    aten._adaptive_avg_pool3d.default: (3, None),
    aten.adaptive_max_pool2d.default: (2, None),
    aten.adaptive_max_pool3d.default: (3, None),
}
_MAXIMA = (aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)


@dataclass(frozen=True)
class Taps:
    """Output ``o`` is the sum over ``k`` of ``weights[k, o] * x[indices[k, o]]``."""

    indices: Tensor
    weights: Tensor

    def sources(self, outputs: Indices) -> Indices:
        read = self.indices[:, outputs.start : outputs.stop]
        return Indices.span(int(read.min()), int(read.max()) + 1)

    def local(self, outputs: Indices) -> Taps:
        """The taps of some outputs, counted from the first input that they read."""
        owned = slice(outputs.start, outputs.stop)
        return Taps(self.indices[:, owned] - self.sources(outputs).start, self.weights[:, owned])


@lru_cache(maxsize=256)
def _taps(
    target: Any, size: int, new: int, scale: float | None, align: bool | None, dtype: torch.dtype
) -> Taps:
    """Read the op's weights off its response to each input alone, so that they round alike."""
    count, margin = _KINDS[target]
    ones = [1] * (count - 1)
    args: list[Any] = [[*ones, new]] if scale is None else [None]
    args += [] if align is None else [align]
    if target._overloadname == "vec":
        args += [None if scale is None else [*map(float, ones), scale]]
    if margin == 0:  # Nearest: one tap, which numbered inputs give away.
        numbers = torch.arange(size, dtype=dtype, device="cpu").view(1, 1, *ones, size)
        indices = target(numbers, *args).view(1, new).long()
        return Taps(indices, torch.ones_like(indices, dtype=dtype))
    impulses = torch.eye(size, dtype=dtype, device="cpu").view(size, 1, *ones, size)
    response = target(impulses, *args)
    matrix = (response[0] if target in _MAXIMA else response).view(size, new)
    touched = (matrix != 0).int()
    first, last = touched.argmax(0), size - 1 - touched.flip(0).argmax(0)
    wanted = first + torch.arange(int((last - first).max()) + 1, device="cpu")[:, None]
    indices = torch.minimum(wanted, last)
    return Taps(indices, matrix.gather(0, indices) * (wanted <= last))


@rule(*_KINDS)
def interpolate(op: Op) -> Any:
    x, (count, margin) = op.input, _KINDS[op.target]
    is_maximum = op.target in _MAXIMA
    if is_maximum and op.uses_result(1):
        raise Unsplittable("it returns indices into the whole tensor")
    spatial = range(x.ndim - count, x.ndim)
    scales = dict(zip(spatial, op.args.get("scale_factors") or [None] * count, strict=True))
    out = x.layout.mapped(op.shape, lambda split: _scaled(op, split, scales.get(split.dim)))
    resized = [dim for dim in out.cut_dims if dim in spatial and not _is_same(op, dim, scales[dim])]
    taps = {dim: _taps_unless_whole(op, dim, scales[dim]) for dim in resized}

    def sources(dim: int, outputs: Indices) -> Indices:
        all_ = Indices.span(0, x.shape[dim])
        if dim not in resized or not outputs:
            return outputs if dim in out.cut_dims else all_
        if found := taps[dim]:
            return found.sources(outputs)
        factor, extra = op.shape[dim] // x.shape[dim], margin or 0
        return Indices.span(outputs.start // factor - extra, outputs.stop // factor + extra) & all_

    def made(dim: int, outputs: Indices) -> Indices:
        if dim not in resized or taps[dim] or not outputs:
            return outputs
        factor, read = op.shape[dim] // x.shape[dim], sources(dim, outputs)
        return Indices.span(read.start * factor, read.stop * factor)

    inputs, boxes = out.each_dim(sources), out.each_dim(made)
    tile = op.fetch(x, inputs)
    for dim, found in taps.items():
        if found:
            tile = _resample(op, tile, dim, found, out, is_maximum)
    op.note(Rewrite.SLICE_AND_TRIM, "each rank resamples the inputs under its own outputs")
    changed: dict[str, Any] = {"input" if "input" in op.args else "self": tile}
    if op.args.get("scale_factors"):
        changed["scale_factors"] = [1.0 if taps.get(dim) else scales[dim] for dim in spatial]
    else:
        changed["output_size"] = PerRank([len(box[dim]) for dim in spatial] for box in boxes)
    result = Buffer.holding(boxes, op.type)
    op.call((result, None) if is_maximum else result, **changed)
    value = op.result(out, op.trim(result, boxes, out.tiles))
    return (value, None) if is_maximum else value


def _is_same(op: Op, dim: int, scale: float | None) -> bool:
    return op.shape[dim] == op.input.shape[dim] and scale in (None, 1)


def _scaled(op: Op, split: Split, scale: float | None) -> Split | None:
    x, dim = op.input, split.dim
    if _is_same(op, dim, scale):
        return split
    if not x.layout.is_plain(dim):
        raise cut_error(x, dim, "resamples")
    return split.moved(lambda cut: -(-cut * op.shape[dim] // x.shape[dim]), op.shape[dim])


def _taps_unless_whole(op: Op, dim: int, scale: float | None) -> Taps | None:
    """None if the op upsamples ``dim`` by a whole factor, in a way that a slice reproduces."""
    size, new, align = op.input.shape[dim], op.shape[dim], op.args.get("align_corners")
    margin, factor = _KINDS[op.target][1], new // size
    is_whole = margin is not None and not align and new % size == 0 and scale in (None, factor)
    if is_whole and margin:
        return None
    dtype = torch.promote_types(op.type.dtype, torch.float32)
    taps = _taps(op.target, size, new, scale, align, dtype)
    # Nearest rounds its source index in floating point, which for a few factors falls one short.
    exact = is_whole and taps.indices[0].tolist() == [o // factor for o in range(new)]
    return None if exact else taps


def _resample(op: Op, tile: Buffer, dim: int, taps: Taps, out: Layout, is_maximum: bool) -> Buffer:
    shapes = tuple(
        (*shape[:dim], len(own[dim]), *shape[dim + 1 :])
        for shape, own in zip(tile.shapes, out.tiles, strict=True)
    )
    local = PerRank(taps.local(own[dim]) if own[dim] else None for own in out.tiles)
    result = Buffer(shapes, tile.dtype, tile.device)
    op.draft.append(
        _apply_taps, (tile, dim, local, op.type.ndim, tile.dtype, is_maximum), {}, result
    )
    return result


def _apply_taps(x: Any, dim: int, taps: Taps, ndim: int, dtype: torch.dtype, maximum: bool) -> Any:
    picked: Sequence[Any] = [aten.index_select.default(x, dim, row) for row in taps.indices]
    if maximum or bool((taps.weights == 1).all() and len(picked) == 1):
        return reduce(aten.maximum.default, picked)
    shape = [-1 if own == dim else 1 for own in range(ndim)]
    weights = taps.weights.to(accumulation_dtype(taps.weights.dtype))
    terms = (aten.mul.Tensor(p, w.view(shape)) for p, w in zip(picked, weights, strict=True))
    return aten.to.dtype(reduce(aten.add.Tensor, terms), dtype)
