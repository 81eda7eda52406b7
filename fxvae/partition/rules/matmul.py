"""Matrix products. Attention written by hand becomes all-gather KV by the same reasoning."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from fxvae.geometry.layout import Layout, Split
from fxvae.ir.plan import Buffer, Rewrite
from fxvae.partition.context import Op, Unsplittable
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import (
    Dims,
    Operand,
    broadcast,
    common_layout,
    fetch_aligned,
    tiled_layout,
)
from fxvae.partition.strategies.formulas import accumulation_dtype
from fxvae.partition.strategies.partial_reduce import Summaries
from fxvae.partition.value import Value

aten = torch.ops.aten

#: The names of the two factors, and of the term that is added to their product.
_ARGUMENTS = {
    aten.linear.default: ("input", "weight", "bias"),
    aten.matmul.default: ("self", "other", None),
    aten.mm.default: ("self", "mat2", None),
    aten.bmm.default: ("self", "mat2", None),
    aten.addmm.default: ("mat1", "mat2", "self"),
    aten.baddbmm.default: ("batch1", "batch2", "self"),
}


def _factor_dims(op: Op, left: Value, right: Value) -> tuple[Dims, Dims]:
    """The dims of the result that each factor follows. The summed dim comes after the last."""
    summed = op.type.ndim
    rows, columns = left.ndim > 1, right.ndim > 1
    batch = summed - rows - columns
    left_dims = [*range(batch - left.ndim + 2, batch), *[batch] * rows, summed]
    matrix = [summed, *[summed - 1] * columns]
    if op.target is aten.linear.default:
        matrix.reverse()
    return left_dims, [*range(batch - right.ndim + 2, batch), *matrix]


@rule(*_ARGUMENTS)
def matmul(op: Op) -> Any:
    left, right, term = _ARGUMENTS[op.target]
    dims = dict(zip((left, right), _factor_dims(op, op[left], op[right]), strict=True))
    factors = [Operand(op[name], followed) for name, followed in dims.items()]
    summed = op.type.ndim
    space = _iteration_layout((*op.shape, op[left].shape[-1]), factors)
    out = space.carried(op.shape, {dim: dim for dim in range(summed)})
    operands = fetch_aligned(op, space, lambda name, x: dims.get(name) or broadcast(x, summed))
    if summed not in space.cut_dims:
        if any(factor.under(space).regions != factor.value.layout.tiles for factor in factors):
            op.note(Rewrite.GATHER_KV, "each row of one factor meets all of the other")
        return op.run(out, **operands)

    # Each rank multiplies its share of the summed dim, in full precision, and the shares are added.
    parts = Summaries(space, [summed], out)
    dtype = accumulation_dtype(op.type.dtype)
    wide = [_widened(op, operands[name], dtype) for name in (left, right)]
    product = aten.linear.default if op.target is aten.linear.default else aten.matmul.default
    share = op.draft.call(product, *wide, returns=parts.buffer(dtype, op.type.device))
    scales = op.args.get("alpha", 1), op.args.get("beta", 1)
    shares = parts.collect(op, share)
    return op.compute(out, _add_shares, *shares, operands.get(term or ""), *scales, op.type.dtype)


def _iteration_layout(shape: tuple[int, ...], factors: list[Operand]) -> Layout:
    """Cut the result like a factor if possible, and the summed dim only if nothing else is cut."""
    summed = len(shape) - 1
    outer = [Operand(x, [None if d == summed else d for d in dims]) for x, dims in factors]
    # In Q @ K.T the two are as large; the stable sort then lets the queries stay.
    preferred, any_ = common_layout(shape, outer), common_layout(shape, factors)
    splits: list[Split | None] = [
        a or b for a, b in zip(preferred.splits, any_.splits, strict=True)
    ]
    return Layout(shape, any_.grid, tuple(splits))


def _widened(op: Op, factor: Any, dtype: torch.dtype) -> Any:
    if factor.dtype == dtype:
        return factor
    wide = Buffer(factor.shapes, dtype, factor.device)
    return op.draft.call(aten.to.dtype, factor, dtype, returns=wide)


def _add_shares(shares: Any, term: Any, alpha: float, beta: float, dtype: torch.dtype) -> Any:
    total = aten.sum.dim_IntList(shares, [0])
    total = total if alpha == 1 else aten.mul.Tensor(total, alpha)
    total = aten.add.Tensor(total, term, alpha=beta) if term is not None and beta else total
    return aten.to.dtype(total, dtype)


@rule(aten._int_mm.default, aten._weight_int8pack_mm.default, aten._scaled_mm.default)
def quantised_matmul(op: Op) -> Any:
    """Each rank multiplies its own rows, with their scales. These kernels take only dense ones."""
    rows, scale = op.shape[0], op.args.get("scale_a")
    if scale and scale.type.numel != 1 and scale.shape != (rows, 1):
        raise Unsplittable("it has a scale for each block, and not for each row")

    def dims(name: str, value: Value) -> Dims:
        has_rows = name in ("self", "scale_a") and value.ndim == 2
        return [0, None] if has_rows else [None] * value.ndim

    layout = tiled_layout(op, dims, "multiplies")
    is_thin = any(0 < len(tile[0]) <= 16 for tile in layout.tiles)
    if op.target is aten._int_mm.default and op.type.device.type == "cuda" and is_thin:
        raise Unsplittable("its CUDA kernel needs more than 16 rows on each rank")
    operands = fetch_aligned(op, layout, dims)
    tile = operands["self"]
    operands["self"] = op.draft.call(aten.contiguous.default, tile, returns=replace(tile))
    return op.run(layout, **operands)
