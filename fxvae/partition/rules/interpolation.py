"""Rules for interpolation and adaptive pooling: fetch what a rank's outputs read, run, and trim.

At an integer factor, a slice has the same sampling grid as the unsharded tensor, so the op itself
runs on it. At any other ratio it does not. The sharded dim is then resampled with explicit taps
(see ``strategies/taps.py``), and the op does only the other dims. An unsharded dim gets taps too if
torch's kernels disagree on it, since a shard may get another kernel than the unsharded tensor.
"""

from __future__ import annotations

from typing import cast

from torch import fx

from fxvae.geometry.indices import Indices, along
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments, aten
from fxvae.ir.plan import Payload, Rewrite
from fxvae.ir.types import TensorType
from fxvae.partition.context import RuleContext, Unsplittable, sharded_dim_error
from fxvae.partition.registry import rule
from fxvae.partition.strategies.taps import Resize, Taps, apply_taps, taps_along
from fxvae.partition.value import RuleResult, Value
from fxvae.simplify.upsampling import nearest_repeats
from fxvae.support._torch.dispatch import OpOverload
from fxvae.support.trees import leaves

_MAXIMA = (aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
_ANTIALIASED = tuple(
    getattr(aten, name).vec
    for name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
    if hasattr(aten, name)  # Lanczos is not in every release.
)
#: For each op, its number of dims, and how many inputs beside the nearest one an output reads
#: when upsampling by an integer factor. That is None if the op cannot be run on a slice.
_KINDS: dict[OpOverload, tuple[int, int | None]] = {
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
def interpolate(op: RuleContext) -> RuleResult:
    x, (count, margin) = op.input, _KINDS[op.target]
    is_maximum = op.target in _MAXIMA
    if is_maximum and op.uses_result(1):
        if x.layout.is_replicated:
            return op.run()
        raise Unsplittable("it returns indices into the unsharded tensor")
    spatial = range(x.ndim - count, x.ndim)
    scales = dict(zip(spatial, op.args.get("scale_factors") or [None] * count, strict=True))
    out = x.layout.mapped(op.shape, lambda s: _scaled(op, s, scales.get(s.dim)))
    resized = [dim for dim in spatial if not _is_same(op, dim, scales[dim])]
    tapped = [dim for dim in resized if _needs_taps(op, out, dim, scales[dim])]
    if tapped and margin != 0 and not (is_maximum or op.type.dtype.is_floating_point):
        if set(spatial) & set(x.layout.sharded_dims):
            raise Unsplittable("it weighs integers in fixed point, at a precision that may vary")
        tapped = []
    if is_maximum and tapped:
        # The gradient goes to the first maximum in row-major order, so rows are searched first.
        tapped = (resized if op.is_differentiated else tapped)[::-1]
    if x.layout.is_replicated and not tapped:
        return op.run()
    taps = {dim: taps_along(resize_of(op.node), dim - spatial.start) for dim in tapped}
    sliced = [dim for dim in resized if dim in out.sharded_dims and dim not in taps]

    def sources(dim: int, outputs: Indices) -> Indices:
        all_ = Indices.span(0, x.shape[dim])
        if outputs and dim in taps:
            return taps[dim].sources(outputs)
        if outputs and dim in sliced:
            # At factor f, output o lies over input o // f, and reads ``margin`` more on each side.
            factor, extra = op.shape[dim] // x.shape[dim], margin or 0
            start, stop = outputs.start // factor - extra, -(-outputs.stop // factor) + extra
            return Indices.span(start, stop) & all_
        return outputs if dim in out.sharded_dims else all_

    def made(dim: int, outputs: Indices) -> Indices:
        """Return the outputs that the op makes from those sources, before they are trimmed."""
        if dim not in sliced or not outputs:
            return outputs
        factor, read = op.shape[dim] // x.shape[dim], sources(dim, outputs)
        return Indices.span(read.start * factor, read.stop * factor)

    inputs, boxes = out.each_dim(sources), out.each_dim(made)
    shard = op.fetch(x, inputs)
    for dim, found in taps.items():
        shard = _resample(op, shard, dim, found, out)
    if not x.layout.is_replicated:
        reason = "each rank resamples the inputs under its own outputs"
        op.note(Rewrite.SLICE_AND_TRIM, reason, Payload.HALO)
    if not taps or len(taps) < len(resized):
        changed: dict[str, object] = {"input" if "input" in op.args else "self": shard}
        if op.args.get("scale_factors"):
            changed["scale_factors"] = [1.0 if dim in taps else scales[dim] for dim in spatial]
        else:
            changed["output_size"] = PerRank([len(box[dim]) for dim in spatial] for box in boxes)
        shard = Buffer.holding(boxes, op.type)
        op.call((shard, None) if is_maximum else shard, **changed)
    value = Value.of(out, op.trim(shard, boxes, out.shards))
    return (value, None) if is_maximum else value


def _is_same(op: RuleContext, dim: int, scale: float | None) -> bool:
    """Whether the op leaves ``dim`` unchanged."""
    return op.shape[dim] == op.input.shape[dim] and scale in (None, 1)


def _scaled(op: RuleContext, sharding: DimSharding, scale: float | None) -> DimSharding | None:
    """Scale the cuts of a dim by the ratio of its sizes."""
    x, dim = op.input, sharding.dim
    if _is_same(op, dim, scale):
        return sharding
    if not x.layout.is_plain(dim):
        raise sharded_dim_error(x, dim, "resamples")
    return sharding.moved(lambda cut: -(-cut * op.shape[dim] // x.shape[dim]), op.shape[dim])


def _needs_taps(op: RuleContext, out: Layout, dim: int, scale: float | None) -> bool:
    """Whether the op might resize ``dim`` of a shard differently than that of the full tensor."""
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
    is_integer_factor = new % size == 0 and scale in (None, new // size)
    return margin is None or not is_integer_factor or bool(op["align_corners"])


def resize_of(node: fx.Node) -> Resize:
    """Describe the call on the unsharded tensor."""
    x, named = type_of(node.all_input_nodes[0]), arguments(node)
    target = cast(OpOverload, node.target)
    (count, margin), scales = _KINDS[target], named.get("scale_factors")
    return Resize(
        target,
        is_nearest=margin == 0,
        channels=x.shape[-count - 1],
        sizes=x.shape[-count:],
        new_sizes=leaves(info_of(node).type, TensorType)[0].shape[-count:],
        scales=tuple(scales) if scales else None,
        align_corners=named.get("align_corners"),
        dtype=x.dtype,
        device=x.device,
        channels_last=info_of(node).reads_channels_last,
    )


def _resample(op: RuleContext, shard: Buffer, dim: int, taps: Taps, out: Layout) -> Buffer:
    """Resize one dim of each rank's shard with explicit taps."""
    pairs = zip(shard.shapes, out.shards, strict=True)
    shapes = tuple(along(shape, dim, len(own[dim])) for shape, own in pairs)
    local = PerRank(taps.local(own[dim]) if own[dim] else None for own in out.shards)
    args = shard, dim, local, op.type.ndim, shard.dtype, op.target in _MAXIMA
    return op.builder.call(apply_taps, *args, returns=Buffer(shapes, shard.dtype, shard.device))
