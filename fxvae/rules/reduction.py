"""Sums, extrema, moments, vector norms and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxvae.geometry.layout import Layout
from fxvae.plan.steps import Buffer
from fxvae.rules.alignment import Dims, keep_tiles, keep_tiles_except
from fxvae.rules.formulas import accumulation_dtype
from fxvae.rules.op import Op, Unsplittable
from fxvae.rules.registry import rule
from fxvae.rules.shape import tile_shapes
from fxvae.rules.statistics import moments, reduce_over
from fxvae.rules.value import Value

aten = torch.ops.aten


def _reduced_dims(op: Op) -> list[int]:
    dims, ndim = op.args.get("dim"), op.input.ndim
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    return sorted(dim % ndim for dim in listed)


def _surviving(op: Op) -> Dims:
    """The dim of the result that each dim of the input becomes."""
    dims, keep = _reduced_dims(op), op.args.get("keepdim", False)
    rest = [dim for dim in range(op.input.ndim) if keep or dim not in dims]
    return [None if dim in dims else rest.index(dim) for dim in range(op.input.ndim)]


def _is_local(op: Op) -> bool:
    return not set(_reduced_dims(op)) & set(op.input.layout.cut_dims)


def _require_real(op: Op) -> None:
    if op.input.type.dtype.is_complex:
        raise Unsplittable("it reduces complex numbers over a cut dim")


def _finish(op: Op, merged: Buffer, scale: float = 1, root: bool = False) -> Value:
    """Turn merged summaries, which have kept their dims, into a result of the op."""
    dims = {own: dim for own, dim in enumerate(_surviving(op)) if dim is not None}
    layout: Layout = op.input.layout.carried(op.shape, dims)
    return op.compute(layout, _result, merged, scale, root, tile_shapes(layout), op.type.dtype)


def _result(x: Any, scale: float, root: bool, shape: list[int], dtype: torch.dtype) -> Any:
    x = x if scale == 1 else aten.mul.Tensor(x, scale)
    x = aten.sqrt.default(x) if root else x
    return aten.to.dtype(aten.reshape.default(x, shape), dtype)


def _count(op: Op) -> int:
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
    aten.logsumexp: aten.logsumexp.default,
}


@rule(aten.argmax, aten.argmin, aten.median.dim, aten.kthvalue, aten.mode)
def local_reduction(op: Op) -> Any:
    return keep_tiles(op, lambda *_: _surviving(op), "searches")


@rule(*(packet for packet in _ASSOCIATIVE if packet not in (aten.max, aten.min)))
@rule(aten.max.default, aten.min.default, aten.max.dim, aten.min.dim, aten.linalg_vector_norm)
def associative(op: Op) -> Any:
    packet = op.target.overloadpacket
    has_indices = op.target in (aten.max.dim, aten.min.dim)
    if _is_local(op) or (has_indices and op.uses_result(1)):
        return local_reduction(op)
    _require_real(op)
    summarise = _ASSOCIATIVE.get(packet) or _Norm(op["ord"])
    merge = aten.sum.dim_IntList if summarise == _Norm(0) else summarise
    dtype = accumulation_dtype(op.type.dtype)
    merged = reduce_over(op, op.input, _reduced_dims(op), summarise, merge, dtype)
    result = _finish(op, merged, 1 / _count(op) if packet is aten.mean else 1)
    return (result, None) if has_indices else result


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def spread(op: Op) -> Any:
    if _is_local(op):
        return local_reduction(op)
    _require_real(op)
    packet = op.target.overloadpacket
    variance, mean = moments(op, op.input, _reduced_dims(op))
    freedom = _count(op) - (1 if op["correction"] is None else op["correction"])
    scale = _count(op) / freedom if freedom > 0 else math.inf
    result = _finish(op, variance, scale, root=packet in (aten.std, aten.std_mean))
    return result if packet in (aten.var, aten.std) else (result, _finish(op, mean))


@rule(aten._softmax, aten._log_softmax, aten._safe_softmax)
def softmax(op: Op) -> Any:
    x, target = op.input, op.target
    if _is_local(op) or target is aten._safe_softmax.default:
        return keep_tiles_except(op, [op["dim"]], "normalises")
    dtype, total = accumulation_dtype(x.type.dtype), aten.logsumexp.default
    merged = reduce_over(op, x, _reduced_dims(op), total, total, dtype)
    is_log = target is aten._log_softmax.default
    return op.compute(x.layout, _normalise, op.fetch(x), merged, is_log, op.type.dtype)


def _normalise(x: Any, log_total: Any, is_log: bool, dtype: torch.dtype) -> Any:
    x = aten.sub.Tensor(x, log_total)
    return aten.to.dtype(x if is_log else aten.exp.default(x), dtype)
