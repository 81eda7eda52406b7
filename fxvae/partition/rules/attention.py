"""Rules for attention: queries stay on their rank, and keys and values are gathered in order."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.ops import aten
from fxvae.ir.plan import Rewrite
from fxvae.partition.context import RuleContext, Unsplittable, require_unsharded
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Dims, Operand, broadcast, fetch_aligned
from fxvae.partition.value import RuleResult, Value


@rule(aten.scaled_dot_product_attention.default)
def attention(op: RuleContext) -> RuleResult:
    query, ndim = op["query"], op.type.ndim
    if op["dropout_p"]:
        raise Unsplittable("its dropout draws random numbers in the order of the unsharded tensor")
    require_unsharded(query, [query.ndim - 1], "sums")
    if op["enable_gqa"]:
        require_unsharded(query, [query.ndim - 3], "shares keys")

    def dims(name: str, value: Value) -> Dims:
        # Each output reads the last dim of queries and masks, and the last two of keys and values.
        mixed = 2 if name in ("key", "value") else 1
        return [*broadcast(value, ndim)[:-mixed], *[None] * mixed]

    layout = Operand(query, dims("query", query)).layout_in(op.shape)
    operands = fetch_aligned(op, layout, dims)
    if ndim - 2 in layout.sharded_dims:
        op.note(Rewrite.GATHER_KV, "each query reads the keys and values of all ranks")
        if op["is_causal"]:
            operands |= {"attn_mask": _causal_mask(op, layout, ndim - 2), "is_causal": False}
    return op.run(layout, **operands)


def _causal_mask(op: RuleContext, layout: Layout, dim: int) -> Buffer:
    """Make the rows of the causal mask for each rank's queries, which lie along ``dim``.

    The op's own ``is_causal`` would count each rank's queries from 0.
    """
    keys, device = op["key"].shape[-2], op.type.device
    owned = [shard[dim] for shard in layout.shards]
    columns = Buffer(((keys,),) * len(owned), torch.int64, device)
    op.builder.call(aten.arange.default, keys, device=device, returns=columns)
    mask = Buffer(tuple((len(rows), keys) for rows in owned), torch.bool, device)
    return op.builder.call(_at_or_before, columns, PerRank(owned), returns=mask)


def _at_or_before(columns: Tensor, rows: Indices) -> Tensor:
    return aten.le.Tensor(columns, torch.tensor(list(rows), device="cpu")[:, None])
