"""Measures the difference between two tensors, and how much of one rounding can explain."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fxvae.debug.plane import Plane
from fxvae.geometry.indices import Region


def rounding(like: Tensor) -> float:
    """Return the relative error that rounding can leave in one op with a result like this."""
    if not (like.is_floating_point() or like.is_complex()):
        return 0.0
    epsilon = torch.finfo(like.dtype).eps
    if epsilon < torch.finfo(torch.float32).eps:
        return 1e-9
    # Accelerators may multiply float32 with the ten fraction bits of float16.
    return max(2 * epsilon, 1e-4 if like.device.type == "cpu" else 2 * 2.0**-10)


def _wide(x: Tensor) -> Tensor:
    is_exact = not (x.is_floating_point() or x.is_complex())
    return x.long() if is_exact else x.to(torch.promote_types(x.dtype, torch.float32))


def peak(x: Tensor) -> float:
    """Return the largest finite magnitude."""
    return float(_wide(x).abs().nan_to_num(0, 0).max()) if x.numel() else 0.0


def differences(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the absolute errors. Where only one side is NaN or infinite, the error is infinite."""
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = (_wide(actual) - _wide(expected)).abs()
    return errors.nan_to_num(math.inf, math.inf).masked_fill(agree, 0)


def over_plane(errors: Tensor, region: Region, plane: Plane) -> Tensor:
    """Project the errors of one region onto the plane, keeping the largest at each position."""
    others = [dim for dim in range(errors.ndim) if dim not in (plane.rows.dim, plane.columns.dim)]
    errors = (errors.amax(others, keepdim=True) if others else errors).cpu().double()
    cells = torch.zeros_like(errors, dtype=torch.long)
    for axis, stride in zip(plane, (plane.columns.size, 1), strict=True):
        if axis.dim is not None:
            places = axis.place(torch.tensor(list(region[axis.dim]), device="cpu"))
            cells += stride * places.view([-1] + [1] * (errors.ndim - 1 - axis.dim))
    flat = errors.new_zeros(plane.rows.size * plane.columns.size)
    flat.scatter_reduce_(0, cells.flatten(), errors.flatten(), "amax")
    return flat.view(plane.rows.size, plane.columns.size)
