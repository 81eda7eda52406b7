"""Finds the name and the arguments of a VAE's method."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any


def without_forward_hook(method: Callable[..., Any]) -> Callable[..., Any]:
    """Undo ``apply_forward_hook``, which in diffusers 0.37 hides a method's name and signature."""
    bound = inspect.unwrap(method, stop=inspect.ismethod)
    is_hidden = getattr(bound, "__qualname__", "") == "apply_forward_hook.<locals>.wrapper"
    if is_hidden and inspect.ismethod(bound):
        return MethodType(inspect.getclosurevars(bound).nonlocals["method"], bound.__self__)
    return method


def signature_of(method: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(without_forward_hook(method))
