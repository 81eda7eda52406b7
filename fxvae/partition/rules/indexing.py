"""Rules for lookups by a tensor of indices, such as a codebook's. Results follow the indices."""

from __future__ import annotations

from fxvae.geometry.layout import DimSharding
from fxvae.ir.ops import aten
from fxvae.ir.plan import Rewrite
from fxvae.partition.context import RuleContext, Unsplittable
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import (
    Dims,
    Operand,
    fetch_aligned,
    keep_shards,
    keep_shards_except,
)
from fxvae.partition.value import RuleResult, Value


@rule(aten.embedding.default)
def embedding(op: RuleContext) -> RuleResult:
    def dims(name: str, value: Value) -> Dims:
        return range(value.ndim) if name == "indices" else [None, op.type.ndim - 1]

    return keep_shards(op, dims, "looks up")


@rule(aten.index_select.default)
def index_select(op: RuleContext) -> RuleResult:
    dim = op["dim"] % op.type.ndim

    def dims(name: str, value: Value) -> Dims:
        if name == "index":
            return [dim] * value.ndim
        return [None if own == dim else own for own in range(value.ndim)]

    return keep_shards(op, dims, "looks up")


@rule(aten.index.Tensor)
def index(op: RuleContext) -> RuleResult:
    """The dims of the indices replace the indexed dims: in place if adjacent, else in front."""
    x, indices = op["self"], op["indices"]
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    width = max(indices[dim].ndim for dim in indexed)
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    rest = (dim for dim in range(op.type.ndim) if not first <= dim < first + width)
    followed = [None if dim in indexed else next(rest) for dim in range(x.ndim)]

    def dims(name: str, value: Value) -> Dims:
        return followed if name == "self" else range(first + width - value.ndim, first + width)

    return keep_shards(op, dims, "looks up")


@rule(aten.gather.default, aten.scatter, aten.scatter_add)
def gather_or_scatter(op: RuleContext) -> RuleResult:
    dim = op["dim"] % op.type.ndim
    if len({x.shape[:dim] + x.shape[dim + 1 :] for x in op.operands}) > 1:
        raise Unsplittable("its indices cover only a corner of the tensor")
    return keep_shards_except(op, [dim], "looks up")


@rule(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(op: RuleContext) -> RuleResult:
    """Each rank samples at its own points of the grid. Those may lie anywhere in the picture."""
    x, spatial = op["input"], range(2, op.type.ndim)
    followed: dict[str, Dims] = {
        "input": [0, 1, *[None] * len(spatial)],
        "grid": [0, *spatial, None],
    }

    def scaled(sharding: DimSharding) -> DimSharding | None:
        before, after = x.shape[sharding.dim], op.shape[sharding.dim]
        if sharding.dim in layout.sharded_dims or not x.layout.is_plain(sharding.dim):
            return None
        return sharding.moved(lambda cut: cut * after // before, after)

    # A grid that every rank has, such as an affine one, is cut as the picture is.
    layout = Operand(op["grid"], followed["grid"]).layout_in(op.shape)
    layout = layout.filled_from(x.layout.mapped(op.shape, scaled))
    if x.layout.shards_any(spatial):
        op.note(Rewrite.GATHER_KV, "each point may read any pixel of the picture")
    return op.run(layout, **fetch_aligned(op, layout, lambda name, _: followed[name]))


@rule(aten._cdist_forward.default)
def distances(op: RuleContext) -> RuleResult:
    ndim = op.type.ndim

    def dims(name: str, value: Value) -> Dims:
        return [*range(ndim - value.ndim, ndim - 2), ndim - (2 if name == "x1" else 1), None]

    return keep_shards(op, dims, "measures")
