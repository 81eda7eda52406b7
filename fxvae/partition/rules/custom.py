"""Ops that a user has declared local: each output reads only the inputs near it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxvae.errors import InputError
from fxvae.geometry.indices import Indices, Region, everything
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Payload, Rewrite
from fxvae.ir.provenance import describe
from fxvae.ir.types import TensorType
from fxvae.partition.context import RuleContext, Unsplittable, sharded_dim_error
from fxvae.partition.strategies.aligned import Dims, aligned_layout, keep_shards
from fxvae.partition.value import RegionRequest, Value
from fxvae.support.trees import leaves, map_leaves


@dataclass(frozen=True)
class Local:
    """Says that an op gives the right result on a tile of its arguments.

    Tensors with as many dims as the result are cut like it. Those with fewer, such as a norm's
    weight, come whole.
    """

    #: Dims along which an output may read all of the input, such as the channels of a norm.
    whole: Sequence[int] = ()
    #: For some dims, how far to either side an output reads. The op runs on the tile and that
    #: margin, which stops at the edge of the tensor, so the op's own padding applies there.
    halo: Mapping[int, int] = field(default_factory=dict)


def run_locally(op: RuleContext, local: Local) -> Any:
    ndim = op.type.ndim
    if not all(-ndim <= dim < ndim for dim in (*local.whole, *local.halo)):
        raise InputError(f"{local} names a dim that the result of {describe(op.node)} lacks.")
    whole = {dim % ndim for dim in local.whole}

    def dims(name: str, value: Value) -> Dims:
        if value.ndim != ndim:
            return [None] * value.ndim
        fits = (size in (1, op.shape[dim]) for dim, size in enumerate(value.shape))
        return [dim if fit and dim not in whole else None for dim, fit in enumerate(fits)]

    layout = aligned_layout(op, dims)
    halo = {
        dim % ndim: n for dim, n in local.halo.items() if dim % ndim in layout.sharded_dims and n
    }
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
        return Indices.span(max(own.start - halo[dim], 0), min(own.stop + halo[dim], op.shape[dim]))

    def region(value: Value, box: Region) -> Region:
        pairs = zip(everything(value.shape), dims("", value), strict=True)
        return tuple(all_ if dim is None or len(all_) == 1 else box[dim] for all_, dim in pairs)

    boxes = layout.each_dim(grown)
    needs = [
        RegionRequest(value, tuple(region(value, box) for box in boxes)) for value in op.operands
    ]
    shards = dict(zip(op.operands, op.builder.fetch(*needs), strict=True))
    changed = {
        name: map_leaves(lambda leaf: shards[leaf] if isinstance(leaf, Value) else leaf, argument)
        for name, argument in op.args.items()
        if leaves(argument, Value)
    }
    op.note(Rewrite.HALO, "its registered rule asks for a halo", Payload.HALO)
    made = op.call(Buffer.holding(boxes, op.type), **changed)
    return op.result(layout, op.trim(made, boxes, layout.shards))
