"""Rules for lookups by a tensor of indices, such as a codebook's. Results follow the indices."""

from __future__ import annotations

from fxvae.ir.ops import aten
from fxvae.partition.context import RuleContext, Unsplittable
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Dims, keep_shards, keep_shards_except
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


@rule(aten._cdist_forward.default)
def distances(op: RuleContext) -> RuleResult:
    ndim = op.type.ndim

    def dims(name: str, value: Value) -> Dims:
        return [*range(ndim - value.ndim, ndim - 2), ndim - (2 if name == "x1" else 1), None]

    return keep_shards(op, dims, "measures")
