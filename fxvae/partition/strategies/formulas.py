"""Pieces of the functions that rules hand to each rank.

Such a function sees its tile as an FX proxy, so it calls ATen ops and cannot ask for shapes. A
real tensor that it passes to an op becomes a constant of the rank's graph.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that torch's own kernels compute in: half precision widens to float32."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def along_dim(values: Sequence[float], dim: int, ndim: int, dtype: torch.dtype) -> Tensor:
    """A constant that varies along ``dim`` and broadcasts along all others."""
    shape = [len(values) if own == dim else 1 for own in range(ndim)]
    return torch.tensor(values, dtype=dtype, device="cpu").view(shape)
