"""States the mask of ``flex_attention`` as a dense one, so that it is read like any other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxvae.errors import CaptureError
from fxvae.ir.ops import aten


def dense_mask(
    mask_mod: Callable[..., Tensor], sizes: Sequence[int], device: torch.device, *captured: Any
) -> Tensor:
    """Call a mask function on all samples, heads, queries and keys at once.

    It is written for single positions, so it means the same on indices that broadcast.
    """
    indices = (
        torch.arange(size, device=device).view(-1, *[1] * (3 - dim))
        for dim, size in enumerate(sizes)
    )
    return mask_mod(*indices, *captured)


def is_flex_attention(op: Any) -> bool:
    return op is torch.ops.higher_order.flex_attention


def as_plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    *_: Any,
) -> tuple[Tensor, None, None]:
    """Stand in for the op where Dynamo has not made graphs of its two functions."""
    score, position = query.new_zeros(()), query.new_zeros((), dtype=torch.int64)
    wants_statistics = any(map(kernel_options.get, ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX")))
    if wants_statistics or score_mod(score, *[position] * 4) is not score:
        raise CaptureError("its flex_attention modifies the scores, or returns their statistics")
    mask = dense_mask(block_mask[-1], (*query.shape[:3], key.shape[2]), query.device)
    rest = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    return aten.scaled_dot_product_attention.default(query, key, value, mask, **rest), None, None
