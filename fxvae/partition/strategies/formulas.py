"""Helpers for formulas, the Python functions that a rule has each rank call.

A formula is run on fake tensors to verify the plan, and on FX proxies to write a rank's graph. So
it may only call ATen ops, and cannot ask a tensor for its shape. A real tensor that it passes to an
op becomes a constant of the graph. ATen ops have no annotations, so files with formulas switch off
mypy's ``no-any-return``.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that torch's own kernels compute in: half precision widens to float32."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def along_dim(values: Sequence[float], dim: int, ndim: int, dtype: torch.dtype) -> Tensor:
    """Make a constant that varies along ``dim`` and broadcasts along all other dims."""
    shape = [len(values) if own == dim else 1 for own in range(ndim)]
    return torch.tensor(values, dtype=dtype, device="cpu").view(shape)
