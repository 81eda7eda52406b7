"""Attention: queries stay with their rank, and keys and values are gathered in true order."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.plan import Rewrite
from fxvae.partition.context import RuleContext, Unsplittable, sharded_dim_error
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Dims, Operand, broadcast, fetch_aligned
from fxvae.partition.value import Value

aten = torch.ops.aten


@rule(aten.scaled_dot_product_attention.default)
def attention(op: RuleContext) -> Any:
    query, ndim = op["query"], op.type.ndim
    if op["dropout_p"]:
        raise Unsplittable("its dropout draws random numbers in the order of the whole tensor")
    if query.ndim - 1 in query.layout.sharded_dims:
        raise sharded_dim_error(query, query.ndim - 1, "sums")
    if op["enable_gqa"] and query.ndim - 3 in query.layout.sharded_dims:
        raise sharded_dim_error(query, query.ndim - 3, "shares keys")

    def dims(name: str, value: Value) -> Dims:
        # Queries and masks follow the result but for their last dim; keys and values, but for two.
        whole = 2 if name in ("key", "value") else 1
        return [*broadcast(value, ndim)[:-whole], *[None] * whole]

    layout = Operand(query, dims("query", query)).layout_in(op.shape)
    operands: dict[str, Any] = fetch_aligned(op, layout, dims)
    if ndim - 2 in layout.sharded_dims:
        op.note(Rewrite.GATHER_KV, "each query reads the keys and values of all ranks")
        if op["is_causal"]:
            operands |= {"attn_mask": causal_mask(op, layout, ndim - 2), "is_causal": False}
    return op.run(layout, **operands)


def causal_mask(op: RuleContext, layout: Layout, dim: int, keys: int | None = None) -> Buffer:
    """The rows of the causal mask for each rank's queries, which lie along ``dim``."""
    keys = op["key"].shape[-2] if keys is None else keys
    owned = [shard[dim] for shard in layout.shards]
    device = op.type.device
    columns = Buffer(((keys,),) * len(owned), torch.int64, device)
    op.builder.call(aten.arange.default, keys, device=device, returns=columns)
    mask = Buffer(tuple((len(rows), keys) for rows in owned), torch.bool, device)
    op.builder.call(_at_or_before, columns, PerRank(owned), returns=mask)
    return mask


def _at_or_before(columns: Any, rows: Indices) -> Any:
    positions: Tensor = torch.tensor(list(rows), device="cpu")
    return aten.le.Tensor(columns, positions[:, None])
