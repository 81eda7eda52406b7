"""The rule for ops that a user has declared local: each output reads only the inputs near it."""

from __future__ import annotations

from typing import Any

from fxvae.errors import InputError
from fxvae.geometry.indices import Indices, Region, everything
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Payload, Rewrite
from fxvae.ir.program import Program
from fxvae.ir.provenance import describe
from fxvae.ir.types import TensorType
from fxvae.partition.context import RuleContext, Unsplittable, sharded_dim_error
from fxvae.partition.registry import find_rule
from fxvae.partition.strategies.aligned import Dims, aligned_layout, keep_shards
from fxvae.partition.value import RegionRequest, RuleResult, Value, map_values


def local_ops(program: Program) -> set[Any]:
    """Return the ops of a program that are declared local."""
    declared = {node.target for node in program.graph.nodes if info_of(node).local}
    return {op for op in declared if (found := find_rule(op)) and found.split is run_locally}


def run_locally(op: RuleContext) -> RuleResult:
    """Run the op on each shard and its halo, and trim the halo off the result."""
    if (local := info_of(op.node).local) is None:
        raise Unsplittable("its rule has not seen this call")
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
