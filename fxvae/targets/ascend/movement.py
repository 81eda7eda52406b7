"""Rewrites the ops that only move, copy or create data into forms that GE converts.

A GE tensor has no strides, so a view becomes a reshape, and a copy is dropped.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxvae.ir.ops import aten
from fxvae.targets.ascend.legalize import Ints, Rewrites

prims = torch.ops.prims

REWRITES = Rewrites()

#: The longest frame that ``unfold`` makes of slices.
_MOST_SLICES = 32


@REWRITES.of(aten.reshape.default, aten.view.default, aten._unsafe_view.default)
def _reshape(x: Tensor, shape: Ints) -> Any:
    return x if x.shape == tuple(shape) else aten.reshape.default(x, shape)


@REWRITES.of(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.lift_fresh_copy)
def _identity(x: Tensor, **_: Any) -> Tensor:
    return x


@REWRITES.of(aten._to_copy.default, prims.convert_element_type.default)
def _cast(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return x if dtype in (None, x.dtype) else aten._to_copy.default(x, dtype=dtype)


@REWRITES.of(aten.expand.default)
def _expand(x: Tensor, shape: Ints, *, implicit: bool = False) -> Tensor:
    shape = [x.size(dim) if n == -1 else n for dim, n in enumerate(shape, -len(shape))]
    return x if x.shape == tuple(shape) else x.expand(shape)


@REWRITES.of(aten.slice.Tensor)
def _slice(
    x: Tensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Any:
    start, stop, _ = slice(start, stop).indices(x.size(dim))
    if (start, stop, step) == (0, x.size(dim), 1):
        return x
    return aten.slice.Tensor(x, dim % x.dim(), start, stop, step)


@REWRITES.of(aten.slice_scatter.default)
def _slice_scatter(
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> Tensor:
    start, stop, _ = slice(start, stop).indices(x.size(dim))
    if step != 1:
        return torch.slice_scatter(x, part, dim % x.dim(), start, stop, step)
    head, _, tail = x.tensor_split([start, max(start, stop)], dim)
    return torch.cat([head, part.to(x.dtype), tail], dim)


@REWRITES.of(aten.put.default)
def _put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    scatter = torch.scatter_add if accumulate else torch.scatter
    return scatter(x.flatten(), 0, index.flatten() % x.numel(), values.flatten()).reshape(x.shape)


@REWRITES.of(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    parts = [_cast(x, dtype) for x in [x for x in tensors if x.numel()] or tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


@REWRITES.of(aten.unfold.default)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """Stack a slice for each place in a frame. Long frames, as in ``stft``, are gathered."""
    dim, span = dim % x.dim(), (x.size(dim) - size) // step * step + 1
    if size <= _MOST_SLICES:
        return torch.stack([aten.slice.Tensor(x, dim, i, i + span, step) for i in range(size)], -1)
    starts = torch.arange(0, span, step, device=x.device)
    places = starts[:, None] + torch.arange(size, device=x.device)
    return torch.unflatten(x.index_select(dim, places.flatten()), dim, (-1, size)).movedim(
        dim + 1, -1
    )


@REWRITES.of(aten.unfold_backward.default)
def _overlap_add(frames: Tensor, shape: Ints, dim: int, size: int, step: int) -> Tensor:
    """Cut each frame into parts of one step. The n-th parts of all frames lie side by side."""
    dim %= len(shape)
    parts = F.pad(frames.movedim(dim, -2), [0, -size % step]).split(step, -1)
    lines = (
        F.pad(part.flatten(-2), [n * step, shape[dim] - (n + frames.size(dim)) * step])
        for n, part in enumerate(parts)
    )
    return functools.reduce(torch.add, lines).movedim(-1, dim).expand(shape)


@REWRITES.of(aten.roll.default)
def _roll(x: Tensor, shifts: Ints, dims: Ints = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)  # type: ignore[no-any-return]
    for shift, dim in zip(shifts, dims, strict=True):
        head, tail = x.tensor_split([-shift % max(x.size(dim), 1)], dim)
        x = torch.cat([tail, head], dim)
    return x


@REWRITES.of(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(*bounds: float, dtype: torch.dtype | None = None, **where: Any) -> Any:
    """Count in integers and scale afterwards: the converters mix types, or use half precision."""
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = max(math.ceil((stop - start) / step), 0)
    steps = aten.arange.start_step(0, count, 1, dtype=torch.int64, device=where.get("device"))
    if any(isinstance(bound, float) for bound in bounds):
        steps = steps.to(torch.promote_types(dtype or torch.float32, torch.float32))
    values = steps if (start, step) == (0, 1) else steps * step + start
    return _cast(values, dtype)


@REWRITES.of(aten.empty_strided.default)
def _empty_strided(shape: Ints, strides: Ints, **kwargs: Any) -> Tensor:
    return torch.empty(shape, **kwargs)


def _like(make: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Replace ``zeros_like`` and its kin by the factory ``make``, such as ``torch.zeros``."""
    dtype, device = kwargs.get("dtype") or x.dtype, kwargs.get("device") or x.device
    return make(x.shape, *args, dtype=dtype, device=device)


for _name in ("empty", "full", "ones", "rand", "randn", "zeros"):
    REWRITES.of(getattr(aten, f"{_name}_like"))(functools.partial(_like, getattr(torch, _name)))
