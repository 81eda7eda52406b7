"""Rules for ops that are pointwise, or pointwise except along one or two dims."""

from __future__ import annotations

import torch

from fxvae.ir.ops import aten, is_random
from fxvae.partition.context import RuleContext, Unsplittable
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import keep_shards_except
from fxvae.partition.value import RuleResult


@rule(
    torch.Tag.pointwise,
    # Pointwise, but not tagged so in every release.
    aten._to_copy,
    aten._prelu_kernel,
    aten.complex,
    aten.copy,
    aten.detach,
    aten.fill.Tensor,
    aten.floor_divide,
    aten.gelu,
    aten.hardswish,
    aten.leaky_relu,
    aten.log_sigmoid,
    aten.masked_fill,
    aten.polar,
    aten.rsub,
)
def pointwise(op: RuleContext) -> RuleResult:
    if is_random(op.node):
        raise Unsplittable("it draws random numbers in the order of the unsharded tensor")
    return keep_shards_except(op, ())


@rule(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp)
def scan(op: RuleContext) -> RuleResult:
    return keep_shards_except(op, [op["dim"]], "accumulates")


@rule(aten.sort.default, aten.sort.stable, aten.topk)
def sort(op: RuleContext) -> RuleResult:
    return keep_shards_except(op, [op["dim"]], "sorts")


@rule(aten._fft_r2c, aten._fft_c2r, aten._fft_c2c)
def fourier_transform(op: RuleContext) -> RuleResult:
    return keep_shards_except(op, op["dim"], "takes a Fourier transform")


@rule(aten.tril, aten.triu)
def triangle(op: RuleContext) -> RuleResult:
    return keep_shards_except(op, [-2, -1], "compares indices")
