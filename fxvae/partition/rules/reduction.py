"""Rules for sums, extrema, moments, vector norms and softmax."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fxvae.ir.instructions import Buffer
from fxvae.ir.ops import aten
from fxvae.partition.context import RuleContext, Unsplittable, sharded_dim_error
from fxvae.partition.registry import rule
from fxvae.partition.rules.shape import shard_shapes
from fxvae.partition.strategies.aligned import Dims, keep_shards, keep_shards_except
from fxvae.partition.strategies.formulas import accumulation_dtype
from fxvae.partition.strategies.partial_reduce import (
    Reduce,
    exponential_sum,
    moments,
    reduce_over,
    shared_extremum,
)
from fxvae.partition.value import RuleResult, Value
from fxvae.support._torch.dispatch import OpOverloadPacket


def _reduced_dims(op: RuleContext) -> list[int]:
    dims, ndim = op.args.get("dim"), op.input.ndim
    if op.target in (aten.any.dims, aten.all.dims) and dims is not None:
        return sorted(dim % ndim for dim in dims)  # For these two, [] does not mean all dims.
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    return sorted(dim % ndim for dim in listed)


def _surviving(op: RuleContext) -> Dims:
    """Return the dim of the result that each dim of the input becomes."""
    dims, keep = _reduced_dims(op), op.args.get("keepdim", False)
    rest = [dim for dim in range(op.input.ndim) if keep or dim not in dims]
    return [None if dim in dims else rest.index(dim) for dim in range(op.input.ndim)]


def _is_local(op: RuleContext) -> bool:
    """Whether no reduced dim is sharded, so that no exchange is needed."""
    return not op.input.layout.shards_any(_reduced_dims(op))


def _require_real(op: RuleContext) -> None:
    if op.input.type.dtype.is_complex:
        raise Unsplittable("it reduces complex numbers over a sharded dim")


def _finish(op: RuleContext, merged: Buffer, divisor: float = 1, root: bool = False) -> Value:
    """Turn merged partial results, which have kept the reduced dims, into a result of the op."""
    dims = {own: dim for own, dim in enumerate(_surviving(op)) if dim is not None}
    layout = op.input.layout.carried(op.shape, dims)
    return op.compute(layout, _result, merged, divisor, root, shard_shapes(layout), op.type.dtype)


def _result(x: Tensor, divisor: float, root: bool, shape: list[int], dtype: torch.dtype) -> Tensor:
    if divisor != 1:
        x = aten.div.Tensor(x, divisor)
    if root:  # As in torch's std, the gradient at 0 is 0.
        is_zero = aten.eq.Scalar(x, 0)
        x = aten.sqrt.default(aten.masked_fill.Scalar(x, is_zero, 1))
        x = aten.masked_fill.Scalar(x, is_zero, 0)
    return aten.to.dtype(aten.reshape.default(x, shape), dtype)


def _count(op: RuleContext) -> int:
    return math.prod(op.input.shape[dim] for dim in _reduced_dims(op))


def _product(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    for dim in reversed(dims):
        x = aten.prod.dim_int(x, dim, keepdim)
    return x


def _norm(x: Tensor, dims: Sequence[int], keepdim: bool, order: float) -> Tensor:
    return aten.linalg_vector_norm.default(x, order, dims, keepdim)


#: Reductions that can be applied to each shard, and then again to the partial results.
_ASSOCIATIVE: dict[OpOverloadPacket, Reduce] = {
    aten.sum: aten.sum.dim_IntList,
    aten.mean: aten.sum.dim_IntList,
    aten.prod: _product,
    aten.amax: aten.amax.default,
    aten.amin: aten.amin.default,
    aten.max: aten.amax.default,
    aten.min: aten.amin.default,
    aten.any: aten.any.dims,
    aten.all: aten.all.dims,
}


#: By the op, or by the order of a norm.
_EXTREMA: dict[object, Reduce] = {
    **dict.fromkeys((aten.amax, aten.max, math.inf), aten.amax.default),
    **dict.fromkeys((aten.amin, aten.min, -math.inf), aten.amin.default),
}


@rule(aten.argmax, aten.argmin, aten.median.dim, aten.kthvalue, aten.mode)
def local_reduction(op: RuleContext) -> RuleResult:
    return keep_shards(op, lambda *_: _surviving(op), "searches")


@rule(*(packet for packet in _ASSOCIATIVE if packet not in (aten.max, aten.min)))
@rule(aten.max.default, aten.min.default, aten.max.dim, aten.min.dim, aten.linalg_vector_norm)
def associative(op: RuleContext) -> RuleResult:
    packet = op.target.overloadpacket
    has_indices = op.target in (aten.max.dim, aten.min.dim)
    if _is_local(op) or (has_indices and op.uses_result(1)):
        return local_reduction(op)
    _require_real(op)
    dims, order = _reduced_dims(op), op.args.get("ord")
    extremum = _EXTREMA.get(packet) or _EXTREMA.get(order)
    if extremum and op.is_differentiated:  # The gradient must not depend on where ties lie.
        if has_indices:
            return _first_extremum(op), None
        return _finish(op, shared_extremum(op, dims, extremum, of_magnitude=order is not None))
    # The norm of the shards' norms is the full norm, except at order 0, where the counts add up.
    local = _ASSOCIATIVE.get(packet) or partial(_norm, order=op["ord"])
    merge = aten.sum.dim_IntList if order == 0 else local
    merged = reduce_over(op, dims, local, merge, accumulation_dtype(op.type.dtype))
    result = _finish(op, merged, _count(op) if packet is aten.mean else 1)
    return (result, None) if has_indices else result


def _first_extremum(op: RuleContext) -> Value:
    """Plan ``max`` or ``min`` along a dim, whose gradient goes to the first of equal extremes."""
    dims = _reduced_dims(op)
    if not op.input.layout.is_plain(dims[0]):  # Otherwise the first shard with one need not win.
        raise sharded_dim_error(op.input, dims[0], "searches")

    def first(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        return op.target(x, dims[0], keepdim)[0]

    return _finish(op, reduce_over(op, dims, first, first, op.type.dtype))


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def spread(op: RuleContext) -> RuleResult:
    if _is_local(op):
        return local_reduction(op)
    _require_real(op)
    packet = op.target.overloadpacket
    # Torch's CPU kernel accumulates in float64, and so is right at a larger mean or spread.
    dtype = torch.float64 if op.type.device.type == "cpu" else accumulation_dtype(op.type.dtype)
    variance, mean = moments(op, _reduced_dims(op), dtype)
    freedom = max(_count(op) - (1 if op["correction"] is None else op["correction"]), 0)
    result = _finish(op, variance, freedom / _count(op), root=packet in (aten.std, aten.std_mean))
    return result if packet in (aten.var, aten.std) else (result, _finish(op, mean))


@rule(aten.logsumexp.default)
def logsumexp(op: RuleContext) -> RuleResult:
    if _is_local(op):
        return local_reduction(op)
    _require_real(op)
    peak, total = exponential_sum(op, _reduced_dims(op))
    return _finish(op, op.builder.call(_logarithm, peak, total, returns=replace(peak)))


def _logarithm(peak: Tensor, total: Tensor) -> Tensor:
    # At a peak of +inf the sum is NaN, as it has met inf - inf.
    total = aten.masked_fill.Scalar(total, aten.eq.Scalar(peak, math.inf), 1)
    return aten.add.Tensor(peak, aten.log.default(total))


@rule(aten._softmax, aten._log_softmax, aten._safe_softmax)
def softmax(op: RuleContext) -> RuleResult:
    x = op.input
    if _is_local(op):
        return keep_shards_except(op, [op["dim"]], "normalises")
    peak, total = exponential_sum(op, _reduced_dims(op))
    formula = _SOFTMAXES[op.target.overloadpacket]
    return op.compute(x.layout, formula, op.fetch(x), peak, total, op.type.dtype)


def _softmax(x: Tensor, peak: Tensor, total: Tensor, dtype: torch.dtype) -> Tensor:
    return aten.to.dtype(aten.div.Tensor(aten.exp.default(aten.sub.Tensor(x, peak)), total), dtype)


def _log_softmax(x: Tensor, peak: Tensor, total: Tensor, dtype: torch.dtype) -> Tensor:
    return aten.to.dtype(aten.sub.Tensor(aten.sub.Tensor(x, peak), aten.log.default(total)), dtype)


def _safe_softmax(x: Tensor, peak: Tensor, total: Tensor, dtype: torch.dtype) -> Tensor:
    """Like softmax, but give zeros in place of NaN where all entries are ``-inf``."""
    return _softmax(x, peak, aten.masked_fill.Scalar(total, aten.eq.Scalar(total, 0), 1), dtype)


_SOFTMAXES = {
    aten._softmax: _softmax,
    aten._log_softmax: _log_softmax,
    aten._safe_softmax: _safe_softmax,
}
