"""Records many equivalent ATen ops as one canonical op, so that the rules need to know few."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fxvae.ir.ops import aten

#: A call to record: its op, its positional arguments and its keywords.
CanonicalCall = tuple[Any, tuple[Any, ...], dict[str, Any]]


def _reshape(out: Tensor, x: Tensor, *_: Any) -> CanonicalCall:
    # A shard need not have the strides that made a view of the whole tensor legal.
    return aten.reshape.default, (x, list(out.shape)), {}


def _permute(out: Tensor, x: Tensor, dims: Sequence[int]) -> CanonicalCall:
    return aten.permute.default, (x, [dim % x.ndim for dim in dims]), {}


def _transpose(out: Tensor, x: Tensor, a: int = 0, b: int = -1) -> CanonicalCall:
    dims = list(range(x.ndim))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return _permute(out, x, dims)


def _slice(
    out: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> CanonicalCall:
    kept = range(x.shape[dim])[start:end:step]
    stop = kept[-1] + 1 if kept else kept.start
    return aten.slice.Tensor, (x, dim % x.ndim, kept.start, stop, step), {}


def _select(out: Tensor, x: Tensor, dim: int, index: int) -> CanonicalCall:
    return aten.select.int, (x, dim % x.ndim, index % x.shape[dim]), {}


def _expand(out: Tensor, x: Tensor, *_: Any, **__: Any) -> CanonicalCall:
    if out.numel() == x.numel():
        return _reshape(out, x)
    return aten.expand.default, (x, list(out.shape)), {}


def _cat(out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> CanonicalCall:
    kept = [x for x in tensors if x.numel()] or list(tensors)
    return aten.cat.default, (kept, dim % out.ndim), {}


def _full(value: Any, out: Tensor, *_: Any, **__: Any) -> CanonicalCall:
    return aten.full.default, (list(out.shape), value), {"dtype": out.dtype, "device": out.device}


def _fill(out: Tensor, *args: Any, **_: Any) -> CanonicalCall:
    return _full(args[-1], out)


def _conjugate(out: Tensor, x: Tensor | complex) -> CanonicalCall:
    # The derivative of a product with a complex number takes a view of that number.
    return (aten._conj.default, (x,), {}) if isinstance(x, Tensor) else _full(x.conjugate(), out)


def _pad(mode: str, out: Tensor, x: Tensor, pad: Sequence[int], value: Any = None) -> CanonicalCall:
    return aten.pad.default, (x, list(pad), mode, value), {}


def _each(names: str, how: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return {getattr(aten, name): how for name in names.split()}


_CANONICAL: dict[Any, Callable[..., CanonicalCall]] = {
    aten.view.default: _reshape,
    aten.permute: _permute,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.expand.default: _expand,
    aten.cat.default: _cat,
    aten.constant_pad_nd: partial(_pad, "constant"),
    aten.fill.Scalar: _fill,
    aten._conj.default: _conjugate,
    **_each("_unsafe_view _reshape_alias squeeze unsqueeze alias detach", _reshape),
    **_each("transpose t", _transpose),
    **_each("zeros zeros_like new_zeros zero empty empty_like new_empty", partial(_full, 0)),
    **_each("ones ones_like new_ones", partial(_full, 1)),
    **_each("full full_like new_full", _fill),
    **_each("reflection_pad1d reflection_pad2d reflection_pad3d", partial(_pad, "reflect")),
    **_each("replication_pad1d replication_pad2d replication_pad3d", partial(_pad, "replicate")),
}


def canonicalize(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> CanonicalCall:
    """The call to record in place of a functional call that returned ``out``."""
    how = _CANONICAL.get(op) or _CANONICAL.get(getattr(op, "overloadpacket", None))
    return how(out, *args, **kwargs) if how else (op, args, kwargs)
