"""The type of a tensor: its shape, dtype and device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.indices import Shape


@dataclass(frozen=True)
class TensorType:
    """A tensor's shape, dtype and device, which is all that planning knows of it."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> TensorType:
        return TensorType(tuple(tensor.shape), tensor.dtype, tensor.device)

    def empty(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        where: Any = {"dtype": self.dtype, "device": self.device, "memory_format": memory_format}
        return torch.empty(self.shape, **where)

    def on(self, device: str) -> TensorType:
        return TensorType(self.shape, self.dtype, torch.device(device))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def body_format(ndim: int, channels_last: bool) -> torch.memory_format:
    """The memory format of a tensor that is passed from one outlined body to another."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    return formats.get(ndim, torch.contiguous_format)
