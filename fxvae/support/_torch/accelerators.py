"""The caching allocators and the settings of CUDA and of torch_npu."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import torch


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """Do what the end of a capture does to the allocator, unless that has been done."""
    native = sys.modules["torch_npu"]._C if device.type == "npu" else torch._C
    with suppress(RuntimeError):
        getattr(native, f"_{device.type}_endAllocateToPool")(device.index, pool)


def npu_uses_private_formats() -> bool:
    """Read ``torch.npu.config.allow_internal_format``, which can only be set."""
    return bool(sys.modules["torch_npu"]._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable")
