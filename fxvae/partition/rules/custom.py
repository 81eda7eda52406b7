"""The rule for ops that a user has declared local: each output reads only the inputs near it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fxvae.errors import InputError
from fxvae.geometry.indices import Indices, Region, everything
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Payload, Rewrite
from fxvae.ir.provenance import describe
from fxvae.ir.types import TensorType
from fxvae.partition.context import RuleContext, Unsplittable, sharded_dim_error
from fxvae.partition.strategies.aligned import Dims, aligned_layout, keep_shards
from fxvae.partition.value import RegionRequest, RuleResult, Value, map_values


@dataclass(frozen=True)
class Local:
    """Tells :func:`register_rule` that an op gives the right result on a shard of its arguments.

    Tensors with as many dims as the result are sharded like it. Those with fewer, such as a norm's
    weight, are replicated.

    Args:
        whole: Dims along which an output may read all of the input, such as the channels of a
            norm. If one of them is sharded, the op runs on gathered tensors.
        halo: For each dim in it, how many neighbours to either side an output reads. The halo stops
            at the edge of the tensor, so the op's own padding applies there.

    Example::

        @fxvae.register_rule("mylib::blur")
        def _(x, radius):
            return fxvae.Local(halo={-2: radius, -1: radius})
    """

    whole: Sequence[int] = ()
    halo: Mapping[int, int] = field(default_factory=dict)


def run_locally(op: RuleContext, local: Local) -> RuleResult:
    """Run the op on each shard and its halo, and trim the halo off the result."""
    ndim = op.type.ndim
    if not all(-ndim <= dim < ndim for dim in (*local.whole, *local.halo)):
        raise InputError(f"{local} names a dim that the result of {describe(op.node)} lacks.")
    mixed = {dim % ndim for dim in local.whole}

    def dims(name: str, value: Value) -> Dims:
        if value.ndim != ndim:
            return [None] * value.ndim
        fits = (size in (1, op.shape[dim]) for dim, size in enumerate(value.shape))
        return [dim if fit and dim not in mixed else None for dim, fit in enumerate(fits)]

    layout = aligned_layout(op, dims)
    halo = {d % ndim: n for d, n in local.halo.items() if n and d % ndim in layout.sharded_dims}
    if not halo:
        return keep_shards(op, dims)
    if not isinstance(info_of(op.node).type, TensorType):
        raise Unsplittable("an op with a halo must return one tensor")
    for dim in halo:
        if not layout.is_plain(dim):
            raise sharded_dim_error(op.input, dim, "slides")

    def grown(dim: int, own: Indices) -> Indices:
        if not own or dim not in halo:
            return own
        # Output o reads the inputs [o - n, o + n], as far as they lie inside the tensor.
        return Indices.span(max(own.start - halo[dim], 0), min(own.stop + halo[dim], op.shape[dim]))

    def region(value: Value, box: Region) -> Region:
        pairs = zip(everything(value.shape), dims("", value), strict=True)
        return tuple(all_ if dim is None or len(all_) == 1 else box[dim] for all_, dim in pairs)

    boxes = layout.each_dim(grown)
    requests = (RegionRequest(x, tuple(region(x, box) for box in boxes)) for x in op.operands)
    shards = dict(zip(op.operands, op.builder.fetch(*requests), strict=True))
    args, kwargs = map_values(shards.__getitem__, op.given)
    op.note(Rewrite.HALO, "its registered rule asks for a halo", Payload.HALO)
    made = op.builder.append(op.target, args, kwargs, Buffer.holding(boxes, op.type))
    return Value.of(layout, op.trim(made, boxes, layout.shards))
