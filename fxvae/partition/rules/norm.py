"""Rules for group, layer and RMS norm. Instance and batch norm arrive already decomposed."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fxvae.ir.instructions import PerRank
from fxvae.ir.ops import aten, elementwise
from fxvae.partition.context import RuleContext, require_unsharded
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Operand, broadcast, keep_shards, keep_shards_except
from fxvae.partition.strategies.formulas import accumulation_dtype
from fxvae.partition.strategies.partial_reduce import moments, reduce_over
from fxvae.partition.value import RuleResult, Value

#: A variance and a mean, or a weight and a bias.
Pair = Sequence[Tensor | None]


@rule(aten.group_norm.default)
def group_norm(op: RuleContext) -> RuleResult:
    x = op.input
    if x.layout.sharded_dims == (0,):
        rest = [None] * (x.ndim - 1)
        return keep_shards(op, lambda name, _: [0, *rest] if name == "input" else [None])
    return normalise_groups(op, op["num_groups"])


def normalise_groups(op: RuleContext, groups: int) -> Value:
    """Plan a group norm. Moments are per channel, so no shard is reshaped in any memory format."""
    x = op.input
    require_unsharded(x, [1], "groups")
    variance, mean = moments(op, range(2, x.ndim), accumulation_dtype(x.type.dtype))
    grouped = PerRank([shape[0], groups, x.shape[1] // groups] for shape in mean.shapes)
    affine = [op.fetch(p, p.layout.replicated()) if p else None for p in (op["weight"], op["bias"])]
    args = (variance, mean), affine, op["eps"], grouped, PerRank(map(list, mean.shapes))
    scale, shift = op.builder.call(scale_and_shift, *args, returns=(replace(mean), replace(mean)))
    return op.compute(x.layout, _affine, op.fetch(x), scale, shift, op.type.dtype)


def scale_and_shift(
    per_channel: Sequence[Tensor], affine: Pair, eps: float, grouped: list[int], shape: list[int]
) -> tuple[Tensor, Tensor]:
    """Merge the moments of each group's channels, and fold the norm into ``x * scale + shift``."""
    weight, bias = affine
    variance, mean = (aten.reshape.default(each, grouped) for each in per_channel)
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
def _affine(x: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    return aten.to.dtype(aten.addcmul.default(shift, x, scale), dtype)


@rule(aten.layer_norm.default, aten.rms_norm.default)
def trailing_norm(op: RuleContext) -> RuleResult:
    x = op.input
    dims = range(x.ndim - len(op["normalized_shape"]), x.ndim)
    if not x.layout.shards_any(dims):
        return keep_shards_except(op, dims)
    eps = torch.finfo(accumulation_dtype(x.type.dtype)).eps if op["eps"] is None else op["eps"]
    centred = op.target is aten.layer_norm.default
    return normalise_trailing(op, dims, (op["weight"], op.args.get("bias")), eps, centred=centred)


def normalise_trailing(
    op: RuleContext, dims: range, affine: Sequence[Value | None], eps: float, *, centred: bool
) -> Value:
    """Plan a layer norm if ``centred``, or else an RMS norm. ``affine`` is its weight and bias."""
    x, dtype = op.input, accumulation_dtype(op.input.type.dtype)
    if centred:
        variance, mean = moments(op, dims, dtype)
    else:
        squares = partial(_share_of_squares, count=math.prod(x.shape[dim] for dim in dims))
        variance, mean = reduce_over(op, dims, squares, aten.sum.dim_IntList, dtype), None
    requests = (Operand(p, broadcast(p, x.ndim)).under(x.layout) if p else None for p in affine)
    shards = [op.builder.fetch(request)[0] if request else None for request in requests]
    return op.compute(
        x.layout, normalised, op.fetch(x), (variance, mean), eps, shards, op.type.dtype
    )


def _share_of_squares(x: Tensor, dims: list[int], keepdim: bool, count: int) -> Tensor:
    """Return what a shard adds to the mean square of ``count`` elements."""
    return aten.div.Tensor(aten.sum.dim_IntList(aten.mul.Tensor(x, x), dims, keepdim), count)


def normalised(x: Tensor, statistics: Pair, eps: float, affine: Pair, dtype: torch.dtype) -> Tensor:
    (variance, mean), (weight, bias) = statistics, affine
    if mean is not None:
        x = aten.sub.Tensor(x, mean)
    x = aten.mul.Tensor(x, aten.rsqrt.default(aten.add.Tensor(variance, eps)))
    x = x if weight is None else aten.mul.Tensor(x, weight)
    return aten.to.dtype(x if bias is None else aten.add.Tensor(x, bias), dtype)
