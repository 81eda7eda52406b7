"""Group, layer and RMS norm. Instance and batch norm arrive as moments and pointwise ops."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.ops import elementwise
from fxvae.partition.context import RuleContext, sharded_dim_error
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Operand, broadcast, keep_shards, keep_shards_except
from fxvae.partition.strategies.formulas import accumulation_dtype
from fxvae.partition.strategies.partial_reduce import moments, reduce_over
from fxvae.partition.value import Value

aten = torch.ops.aten


@rule(aten.group_norm.default)
def group_norm(op: RuleContext) -> Any:
    x = op.input
    if x.layout.sharded_dims == (0,):
        rest = [None] * (x.ndim - 1)
        return keep_shards(op, lambda name, _: [0, *rest] if name == "input" else [None])
    return normalise_groups(op, op["num_groups"])


def normalise_groups(op: RuleContext, groups: int) -> Value:
    """Moments are taken per channel, so the tile is never reshaped, whatever its memory format."""
    x = op.input
    if 1 in x.layout.sharded_dims:
        raise sharded_dim_error(x, 1, "groups")
    variance, mean = moments(op, x, range(2, x.ndim))
    channels = x.shape[1]
    grouped = PerRank([shape[0], groups, channels // groups] for shape in mean.shapes)
    affine = [op[name] and op.fetch(op[name], op[name].layout.replicated()) for name in _AFFINE]
    shapes = grouped, PerRank(map(list, mean.shapes))
    scale, shift = (Buffer(mean.shapes, mean.dtype, mean.device) for _ in range(2))
    statistics = variance, mean, *affine, op["eps"], *shapes
    op.builder.call(_scale_and_shift, *statistics, returns=(scale, shift))
    return op.compute(x.layout, _affine, op.fetch(x), scale, shift, op.type.dtype)


_AFFINE = ("weight", "bias")


def _scale_and_shift(
    variance: Any,
    mean: Any,
    weight: Any,
    bias: Any,
    eps: float,
    grouped: list[int],
    shape: list[int],
) -> tuple[Any, Any]:
    variance, mean = aten.reshape.default(variance, grouped), aten.reshape.default(mean, grouped)
    centre = aten.mean.dim(mean, [2], True)
    spread = aten.add.Tensor(variance, aten.square.default(aten.sub.Tensor(mean, centre)))
    scale = aten.rsqrt.default(aten.add.Tensor(aten.mean.dim(spread, [2], True), eps))
    scale = aten.expand.default(scale, grouped)
    if weight is not None:
        scale = aten.mul.Tensor(scale, aten.reshape.default(weight, grouped[1:]))
    shift = aten.neg.default(aten.mul.Tensor(centre, scale))
    if bias is not None:
        shift = aten.add.Tensor(shift, aten.reshape.default(bias, grouped[1:]))
    return aten.reshape.default(scale, shape), aten.reshape.default(shift, shape)


@elementwise
def _affine(x: Any, scale: Any, shift: Any, dtype: torch.dtype) -> Any:
    return aten.to.dtype(aten.addcmul.default(shift, x, scale), dtype)


@rule(aten.layer_norm.default, aten.rms_norm.default)
def trailing_norm(op: RuleContext) -> Any:
    x = op.input
    dims = range(x.ndim - len(op["normalized_shape"]), x.ndim)
    if not set(dims) & set(x.layout.sharded_dims):
        return keep_shards_except(op, dims)
    eps = torch.finfo(accumulation_dtype(x.type.dtype)).eps if op["eps"] is None else op["eps"]
    centred = op.target is aten.layer_norm.default
    return normalise_trailing(op, dims, op["weight"], op.args.get("bias"), eps, centred=centred)


def normalise_trailing(
    op: RuleContext,
    dims: range,
    gain: Value | None,
    shift: Value | None,
    eps: float,
    *,
    centred: bool,
) -> Value:
    x = op.input
    if centred:
        variance, mean = moments(op, x, dims)
    else:
        squares = partial(_share_of_squares, count=math.prod(x.shape[dim] for dim in dims))
        dtype = accumulation_dtype(x.type.dtype)
        variance, mean = reduce_over(op, x, dims, squares, aten.sum.dim_IntList, dtype), None
    weight, bias = (
        value and op.builder.fetch(Operand(value, broadcast(value, x.ndim)).under(x.layout))[0]
        for value in (gain, shift)
    )
    statistics = variance, mean, eps
    return op.compute(x.layout, _norm, op.fetch(x), *statistics, weight, bias, op.type.dtype)


def _share_of_squares(x: Any, dims: list[int], keepdim: bool, count: int) -> Any:
    """What a tile adds to the mean square of ``count`` elements."""
    return aten.div.Tensor(aten.sum.dim_IntList(aten.mul.Tensor(x, x), dims, keepdim), count)


def _norm(
    x: Any,
    variance: Any,
    mean: Any,
    eps: float,
    weight: Any,
    bias: Any,
    dtype: torch.dtype,
) -> Any:
    if mean is not None:
        x = aten.sub.Tensor(x, mean)
    x = aten.mul.Tensor(x, aten.rsqrt.default(aten.add.Tensor(variance, eps)))
    x = x if weight is None else aten.mul.Tensor(x, weight)
    return aten.to.dtype(x if bias is None else aten.add.Tensor(x, bias), dtype)
