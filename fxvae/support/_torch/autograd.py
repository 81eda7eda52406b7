"""Autograd: the transforms that wrap a tensor, and the calls that Dynamo leaves of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

#: The calls with which Dynamo's graph enters a differentiating transform.
_DIFFERENTIATING = frozenset(
    ("_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level")
)


def has_tangent(tensors: Iterable[Any]) -> bool:
    """Return whether forward-mode differentiation has attached a tangent to any of ``tensors``."""
    if forward_ad._current_level < 0:
        return False
    duals = (forward_ad.unpack_dual(x) for x in tensors if isinstance(x, Tensor))
    return any(dual.tangent is not None for dual in duals)


def is_transformed(x: Tensor) -> bool:
    """Return whether ``vmap`` or another transform has wrapped a tensor."""
    functorch = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(x) or functorch.is_functorch_wrapped_tensor(x))


def watching_functions() -> Any:
    """Return a context in which :func:`is_inside_function` works in inference mode too."""
    return forward_ad._set_fwd_grad_enabled(True)


def is_inside_function() -> bool:
    """Return whether the forward of an ``autograd.Function`` runs, which turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled()


def starts_differentiating(target: Any) -> bool:
    """Return whether a call in Dynamo's graph begins ``torch.func.grad``, ``jvp`` or their kin."""
    return getattr(target, "__name__", None) in _DIFFERENTIATING


def function_operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Return what the traced forward of an ``autograd.Function`` takes, and what gets gradients.

    ``args`` and ``kwargs`` are those of ``autograd_function_apply``, after its two subgraphs.
    """
    if (mask := kwargs.get("args_tensor_mask")) is None:
        return list(args), list(args)
    return [None, *args], list(args[: sum(mask)])  # Older releases pass an unused context.
