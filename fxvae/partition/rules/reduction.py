"""Sums, extrema, moments, vector norms and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer
from fxvae.partition.context import RuleContext, Unsplittable
from fxvae.partition.registry import rule
from fxvae.partition.rules.shape import shard_shapes
from fxvae.partition.strategies.aligned import Dims, keep_shards, keep_shards_except
from fxvae.partition.strategies.formulas import accumulation_dtype
from fxvae.partition.strategies.partial_reduce import exponential_sum, moments, reduce_over
from fxvae.partition.value import Value

aten = torch.ops.aten


def _reduced_dims(op: RuleContext) -> list[int]:
    dims, ndim = op.args.get("dim"), op.input.ndim
    if op.target in (aten.any.dims, aten.all.dims) and dims is not None:
        return sorted(dim % ndim for dim in dims)  # To these two, no dims does not mean all.
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    return sorted(dim % ndim for dim in listed)


def _surviving(op: RuleContext) -> Dims:
    """The dim of the result that each dim of the input becomes."""
    dims, keep = _reduced_dims(op), op.args.get("keepdim", False)
    rest = [dim for dim in range(op.input.ndim) if keep or dim not in dims]
    return [None if dim in dims else rest.index(dim) for dim in range(op.input.ndim)]


def _is_local(op: RuleContext) -> bool:
    return not set(_reduced_dims(op)) & set(op.input.layout.sharded_dims)


def _require_real(op: RuleContext) -> None:
    if op.input.type.dtype.is_complex:
        raise Unsplittable("it reduces complex numbers over a cut dim")


def _finish(op: RuleContext, merged: Buffer, divisor: float = 1, root: bool = False) -> Value:
    """Turn merged summaries, which have kept their dims, into a result of the op."""
    dims = {own: dim for own, dim in enumerate(_surviving(op)) if dim is not None}
    layout: Layout = op.input.layout.carried(op.shape, dims)
    return op.compute(layout, _result, merged, divisor, root, shard_shapes(layout), op.type.dtype)


def _result(x: Any, divisor: float, root: bool, shape: list[int], dtype: torch.dtype) -> Any:
    if divisor != 1:
        x = aten.div.Tensor(x, divisor)
    if root:  # As in torch's std, the gradient at 0 is 0.
        is_zero = aten.eq.Scalar(x, 0)
        x = aten.sqrt.default(aten.masked_fill.Scalar(x, is_zero, 1))
        x = aten.masked_fill.Scalar(x, is_zero, 0)
    return aten.to.dtype(aten.reshape.default(x, shape), dtype)


def _count(op: RuleContext) -> int:
    return math.prod(op.input.shape[dim] for dim in _reduced_dims(op))


def _product(x: Any, dims: Sequence[int], keepdim: bool = False) -> Any:
    for dim in reversed(dims):
        x = aten.prod.dim_int(x, dim, keepdim)
    return x


@dataclass(frozen=True)
class _Norm:
    """A vector norm. The norm of the parts' norms is the norm of the whole."""

    order: float

    def __call__(self, x: Any, dims: Sequence[int], keepdim: bool = False) -> Any:
        return aten.linalg_vector_norm.default(x, self.order, dims, keepdim)


#: Ops that can be applied to parts, and then to their results.
_ASSOCIATIVE: dict[Any, Callable[..., Any]] = {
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


@rule(aten.argmax, aten.argmin, aten.median.dim, aten.kthvalue, aten.mode)
def local_reduction(op: RuleContext) -> Any:
    return keep_shards(op, lambda *_: _surviving(op), "searches")


@rule(*(packet for packet in _ASSOCIATIVE if packet not in (aten.max, aten.min)))
@rule(aten.max.default, aten.min.default, aten.max.dim, aten.min.dim, aten.linalg_vector_norm)
def associative(op: RuleContext) -> Any:
    packet = op.target.overloadpacket
    has_indices = op.target in (aten.max.dim, aten.min.dim)
    if _is_local(op) or (has_indices and op.uses_result(1)):
        return local_reduction(op)
    _require_real(op)
    summarise = _ASSOCIATIVE.get(packet) or _Norm(op["ord"])
    merge = aten.sum.dim_IntList if summarise == _Norm(0) else summarise
    dtype = accumulation_dtype(op.type.dtype)
    merged = reduce_over(op, op.input, _reduced_dims(op), summarise, merge, dtype)
    result = _finish(op, merged, _count(op) if packet is aten.mean else 1)
    return (result, None) if has_indices else result


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def spread(op: RuleContext) -> Any:
    if _is_local(op):
        return local_reduction(op)
    _require_real(op)
    packet = op.target.overloadpacket
    # Torch's CPU kernel accumulates in float64, and so is right at a larger mean or spread.
    dtype = torch.float64 if op.type.device.type == "cpu" else None
    variance, mean = moments(op, op.input, _reduced_dims(op), dtype)
    freedom = max(_count(op) - (1 if op["correction"] is None else op["correction"]), 0)
    result = _finish(op, variance, freedom / _count(op), root=packet in (aten.std, aten.std_mean))
    return result if packet in (aten.var, aten.std) else (result, _finish(op, mean))


@rule(aten.logsumexp.default)
def logsumexp(op: RuleContext) -> Any:
    if _is_local(op):
        return local_reduction(op)
    _require_real(op)
    peak, total = exponential_sum(op, op.input, _reduced_dims(op))
    return _finish(op, op.builder.call(_logarithm, peak, total, returns=replace(peak)))


def _logarithm(peak: Any, total: Any) -> Any:
    # At a peak of +inf the sum is NaN, as it has met inf - inf.
    total = aten.masked_fill.Scalar(total, aten.eq.Scalar(peak, math.inf), 1)
    return aten.add.Tensor(peak, aten.log.default(total))


@rule(aten._softmax, aten._log_softmax, aten._safe_softmax)
def softmax(op: RuleContext) -> Any:
    x = op.input
    if _is_local(op):
        return keep_shards_except(op, [op["dim"]], "normalises")
    peak, total = exponential_sum(op, x, _reduced_dims(op))
    formula = _SOFTMAXES[op.target.overloadpacket]
    return op.compute(x.layout, formula, op.fetch(x), peak, total, op.type.dtype)


def _softmax(x: Any, peak: Any, total: Any, dtype: torch.dtype) -> Any:
    return aten.to.dtype(aten.div.Tensor(aten.exp.default(aten.sub.Tensor(x, peak)), total), dtype)


def _log_softmax(x: Any, peak: Any, total: Any, dtype: torch.dtype) -> Any:
    return aten.to.dtype(aten.sub.Tensor(aten.sub.Tensor(x, peak), aten.log.default(total)), dtype)


def _safe_softmax(x: Any, peak: Any, total: Any, dtype: torch.dtype) -> Any:
    """Zeros, and not NaN, where all entries are ``-inf``."""
    return _softmax(x, peak, aten.masked_fill.Scalar(total, aten.eq.Scalar(total, 0), 1), dtype)


_SOFTMAXES = {
    aten._softmax: _softmax,
    aten._log_softmax: _log_softmax,
    aten._safe_softmax: _safe_softmax,
}
