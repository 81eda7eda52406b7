"""Interpolation and adaptive pooling: slice the sources of the owned outputs, run, and trim.

By a whole factor, a slice sees the same sampling grid as the whole tensor, so the op itself runs
on it. At any other ratio it would not. There the cut dim is resampled with the taps that the op
has on the whole tensor, and the op does only the other dims. A dim that is not cut gets taps too
if torch's kernels disagree on it, since a tile need not get the kernel of the whole.
"""

from __future__ import annotations

from typing import Any

import torch

from fxvae.geometry.indices import Indices
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Payload, Rewrite
from fxvae.partition.context import RuleContext, Unsplittable, sharded_dim_error
from fxvae.partition.registry import rule
from fxvae.partition.strategies.taps import Resize, Taps, apply_taps, taps_along
from fxvae.simplify.upsampling import nearest_repeats

aten = torch.ops.aten

_MAXIMA = (aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
_ANTIALIASED = tuple(
    getattr(aten, name).vec
    for name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
    if hasattr(aten, name)  # Lanczos is not in every release.
)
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
    **dict.fromkeys(_ANTIALIASED, (2, None)),
    aten._adaptive_avg_pool2d.default: (2, None),
    aten._adaptive_avg_pool3d.default: (3, None),
    aten.adaptive_max_pool2d.default: (2, None),
    aten.adaptive_max_pool3d.default: (3, None),
}


@rule(*_KINDS, always=True)
def interpolate(op: RuleContext) -> Any:
    x, (count, margin) = op.input, _KINDS[op.target]
    is_maximum = op.target in _MAXIMA
    if is_maximum and op.uses_result(1):
        if x.layout.is_replicated:
            return op.run()
        raise Unsplittable("it returns indices into the whole tensor")
    spatial = range(x.ndim - count, x.ndim)
    scales = dict(zip(spatial, op.args.get("scale_factors") or [None] * count, strict=True))
    out = x.layout.mapped(
        op.shape, lambda sharding: _scaled(op, sharding, scales.get(sharding.dim))
    )
    resized = [dim for dim in spatial if not _is_same(op, dim, scales[dim])]
    tapped = [dim for dim in resized if _needs_taps(op, out, dim, scales[dim])]
    if tapped and margin != 0 and not (is_maximum or op.type.dtype.is_floating_point):
        if set(spatial) & set(x.layout.sharded_dims):
            raise Unsplittable("it weighs integers in fixed point, with a precision of its choice")
        tapped = []
    if x.layout.is_replicated and not tapped:
        return op.run()
    taps = {dim: taps_along(_whole_call(op), dim - spatial.start) for dim in tapped}
    sliced = [dim for dim in resized if dim in out.sharded_dims and dim not in taps]

    def sources(dim: int, outputs: Indices) -> Indices:
        all_ = Indices.span(0, x.shape[dim])
        if outputs and dim in taps:
            return taps[dim].sources(outputs)
        if outputs and dim in sliced:
            factor, extra = op.shape[dim] // x.shape[dim], margin or 0
            start, stop = outputs.start // factor - extra, -(-outputs.stop // factor) + extra
            return Indices.span(start, stop) & all_
        return outputs if dim in out.sharded_dims else all_

    def made(dim: int, outputs: Indices) -> Indices:
        if dim not in sliced or not outputs:
            return outputs
        factor, read = op.shape[dim] // x.shape[dim], sources(dim, outputs)
        return Indices.span(read.start * factor, read.stop * factor)

    inputs, boxes = out.each_dim(sources), out.each_dim(made)
    shard = op.fetch(x, inputs)
    for dim, found in taps.items():
        shard = _resample(op, shard, dim, found, out, is_maximum)
    if not x.layout.is_replicated:
        reason = "each rank resamples the inputs under its own outputs"
        op.note(Rewrite.SLICE_AND_TRIM, reason, Payload.HALO)
    if not taps or len(taps) < len(resized):
        changed: dict[str, Any] = {"input" if "input" in op.args else "self": shard}
        if op.args.get("scale_factors"):
            changed["scale_factors"] = [1.0 if dim in taps else scales[dim] for dim in spatial]
        else:
            changed["output_size"] = PerRank([len(box[dim]) for dim in spatial] for box in boxes)
        shard = Buffer.holding(boxes, op.type)
        op.call((shard, None) if is_maximum else shard, **changed)
    value = op.result(out, op.trim(shard, boxes, out.shards))
    return (value, None) if is_maximum else value


def _is_same(op: RuleContext, dim: int, scale: float | None) -> bool:
    return op.shape[dim] == op.input.shape[dim] and scale in (None, 1)


def _scaled(op: RuleContext, sharding: DimSharding, scale: float | None) -> DimSharding | None:
    x, dim = op.input, sharding.dim
    if _is_same(op, dim, scale):
        return sharding
    if not x.layout.is_plain(dim):
        raise sharded_dim_error(x, dim, "resamples")
    return sharding.moved(lambda cut: -(-cut * op.shape[dim] // x.shape[dim]), op.shape[dim])


def _needs_taps(op: RuleContext, out: Layout, dim: int, scale: float | None) -> bool:
    """Whether the op, run on a tile, might resize ``dim`` otherwise than it does on the whole."""
    size, new, margin = op.input.shape[dim], op.shape[dim], _KINDS[op.target][1]
    if margin == 0:
        return not nearest_repeats(size, new, scale)
    if new == size:  # Some kernels then ignore the scale.
        return True
    # On a CPU, antialiasing gives all rows of a single column the weights of the first.
    if op.target in _ANTIALIASED and any(len(shard[-1]) == 1 for shard in out.shards):
        return True
    if dim not in out.sharded_dims:
        return False
    is_whole_factor = new % size == 0 and scale in (None, new // size)
    return margin is None or not is_whole_factor or bool(op["align_corners"])


def _whole_call(op: RuleContext) -> Resize:
    x, (count, margin), scales = op.input, _KINDS[op.target], op.args.get("scale_factors")
    return Resize(
        op.target,
        is_nearest=margin == 0,
        channels=x.shape[-count - 1],
        sizes=x.shape[-count:],
        new_sizes=op.shape[-count:],
        scales=tuple(scales) if scales else None,
        align_corners=op.args.get("align_corners"),
        dtype=x.type.dtype,
        device=x.type.device,
        channels_last=info_of(op.node).reads_channels_last,
    )


def _resample(
    op: RuleContext, shard: Buffer, dim: int, taps: Taps, out: Layout, is_maximum: bool
) -> Buffer:
    shapes = tuple(
        (*shape[:dim], len(own[dim]), *shape[dim + 1 :])
        for shape, own in zip(shard.shapes, out.shards, strict=True)
    )
    local = PerRank(taps.local(own[dim]) if own[dim] else None for own in out.shards)
    result = Buffer(shapes, shard.dtype, shard.device)
    op.builder.call(
        apply_taps, shard, dim, local, op.type.ndim, shard.dtype, is_maximum, returns=result
    )
    return result
