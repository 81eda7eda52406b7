"""Finds out how an op of the user's is implemented."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS


def python_kernels(op: Any, device_type: str) -> list[Callable[..., Any]]:
    """Return the kernel and the fake kernel of a ``custom_op``, and nothing for any other op."""
    if (definition := OPDEFS.get(op.name())) is None:
        return []
    kind = device_type if device_type in definition._backend_fns else None
    kernel = definition._init_fn
    if kind in definition._backend_fns and kind not in definition._disabled_kernel:
        wrapper = inspect.unwrap(definition._backend_fns[kind])
        kernel = inspect.getclosurevars(wrapper).nonlocals["fn"]
    return list(filter(None, (kernel, definition._abstract_fn)))


def has_compiled_kernel(op: Any, device_type: str) -> bool:
    """Whether C++ has registered the kernel that runs an op on a type of device."""
    key = torch._C._dispatch_key_for_device(device_type)
    table = torch._C._dispatch_dump_table(op.name())
    return bool(re.search(rf"^{key}: registered at \S+\.(cpp|cc|cu|h|hpp):", table, re.MULTILINE))
