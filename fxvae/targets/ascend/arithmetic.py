"""Rewrites reductions, norms and pointwise ops into forms that GE converts.

Each op here has no converter, or one that fails or is wrong for some arguments.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fxvae.ir.ops import aten
from fxvae.support._torch.dispatch import OpOverload, decompositions
from fxvae.targets.ascend.legalize import Ints, Rewrites

REWRITES = Rewrites()

# Reductions.


@REWRITES.of(aten.var_mean.correction)
def _var_mean(
    x: Tensor, dim: Ints | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Use two passes, because a mean of squares loses precision when the mean is large."""
    dims, wide = _dims(x, dim), _widen(x)
    count = math.prod(x.size(d) for d in dims)
    mean = wide.mean(dims, keepdim=True)
    deviation = wide - mean
    var = (deviation * deviation).mean(dims, keepdim=keepdim)
    if correction != 0:
        freedom = count - (1 if correction is None else correction)
        var = var * (count / freedom if freedom > 0 else math.inf)
    return var.to(x.dtype), mean.reshape(var.shape).to(x.dtype)


@REWRITES.of(aten.var.correction)
def _var(*args: Any, **kwargs: Any) -> Any:
    return _var_mean(*args, **kwargs)[0]


@REWRITES.of(aten.amax.default)
def _amax(x: Tensor, dim: Ints = (), keepdim: bool = False) -> Tensor:
    for d in reversed(_dims(x, dim)):
        x = x.max(d, keepdim).values
    return x


@REWRITES.of(aten.amin.default, aten.min.default)
def _amin(x: Tensor, dim: Ints = (), keepdim: bool = False) -> Tensor:
    signed = x if x.dtype.is_signed else x.int()
    return (-(-signed).amax(list(dim), keepdim)).to(x.dtype)


@REWRITES.of(aten.min.dim)
def _min(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


@REWRITES.of(aten.linalg_vector_norm.default)
def _vector_norm(x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """Cast the input first, as torch does. The converter would cast the result."""
    return aten.linalg_vector_norm.default(x.to(dtype or x.dtype), *args)


# Layers.


@REWRITES.of(aten.linear.default)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(math.prod(x.shape[:-1]), x.size(-1))
    out = rows.mm(weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return out.reshape(*x.shape[:-1], weight.size(0))


@REWRITES.of(aten.group_norm.default)
def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """Reshape to four dims, because the converter declares any input to be NCHW."""
    batch, channels, area = x.size(0), x.size(1), math.prod(x.shape[2:])
    image = x.reshape(batch, channels, math.prod(x.shape[2:-1]), x.size(-1) if x.dim() > 2 else 1)
    out = torch.native_group_norm(image, weight, bias, batch, channels, area, groups, eps)[0]
    return out.reshape(x.shape)


@REWRITES.of(aten.instance_norm.default)
def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if use_input_stats:
        return torch.group_norm(x, x.size(1), weight, bias, eps)
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, var, momentum, eps)[0]


@REWRITES.of(aten.rms_norm.default)
def _rms_norm(
    x: Tensor, shape: Ints, weight: Tensor | None = None, eps: float | None = None
) -> Any:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    if x.device.type == "npu" and weight is not None and weight.dtype == x.dtype and x.dim() > 1:
        return torch.ops.npu.npu_rms_norm(x, weight, eps)[0]
    wide = _widen(x)
    out = wide * ((wide * wide).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (out if weight is None else out * weight).to(x.dtype)


# The converter ignores `approximate`, so one of the two forms of GELU would be the other.
REWRITES.update(decompositions(aten.gelu.default))


# The converters of these ops do not promote types, so the casts are made explicit.


def _compare(op: Any, x: Tensor, other: Tensor | float) -> Any:
    dtype = torch.result_type(x, other)
    if isinstance(other, Tensor):
        return op.Tensor(x.to(dtype), other.to(dtype))
    return op.Scalar(x.to(dtype), other)


def _on_floats(op: OpOverload, x: Tensor) -> Any:
    return op(x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype()))


for _op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge):
    REWRITES.of(_op.Tensor, _op.Scalar)(functools.partial(_compare, _op))
for _op in (aten.cos, aten.exp, aten.log, aten.reciprocal, aten.rsqrt, aten.sin, aten.sqrt):
    REWRITES[_op.default] = functools.partial(_on_floats, _op.default)


@REWRITES.of(aten.sub.Tensor, aten.sub.Scalar)
def _subtract(x: Tensor, other: Tensor | float, alpha: float = 1) -> Any:
    return aten.sub.Tensor(x, other) if alpha == 1 else aten.add.Tensor(x, other, alpha=-alpha)


@REWRITES.of(aten.bitwise_xor.Tensor)
def _xor(x: Tensor, other: Tensor) -> Tensor:
    return (x | other) & ~(x & other)


# Torch's decompositions end in prims, which GE cannot convert. These equal the ATen op so named.
for _name in "abs add cos eq exp floor ge gt le log lt mul ne neg sin sqrt sub tanh where".split():  # noqa: SIM905
    REWRITES[getattr(torch.ops.prims, _name).default] = getattr(torch, _name)


def _dims(x: Tensor, dim: Ints | None) -> list[int]:
    return sorted(d % x.dim() for d in dim) if dim else list(range(x.dim()))


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
