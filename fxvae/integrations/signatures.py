"""The arguments that a VAE's method takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any


def signature_of(method: Callable[..., Any]) -> inspect.Signature:
    """``inspect.signature``, through the decorator with which diffusers 0.37 hides ``decode``."""
    bound = inspect.unwrap(method, stop=inspect.ismethod)
    is_hidden = getattr(bound, "__qualname__", "") == "apply_forward_hook.<locals>.wrapper"
    if is_hidden and inspect.ismethod(bound):
        method = MethodType(inspect.getclosurevars(bound).nonlocals["method"], bound.__self__)
    return inspect.signature(method)
