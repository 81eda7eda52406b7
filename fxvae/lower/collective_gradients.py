"""The collectives of a backward graph: the reverse of each forward one, and the final sum."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fxvae.support._torch.distributed import functional_collectives

c10d = functional_collectives

#: Summing across ranks copies what it sums, so gradients go about this much at a time.
_BUCKET_BYTES = 2**24


def sum_across_ranks(gradients: list[Tensor], tokens: int, group_name: str) -> list[Tensor]:
    """All-reduce the gradients in buckets. The last ``tokens`` of them are the token's.

    Each bucket carries the token's gradient, so that no compiler can reorder the buckets.
    """
    own, token = gradients[: len(gradients) - tokens], gradients[len(gradients) - tokens :]
    for places in _buckets(own):
        dtype = own[places[0]].dtype
        flat = torch.cat([*(own[i].reshape(-1) for i in places), *(t.to(dtype) for t in token)])
        total = c10d.wait_tensor(c10d.all_reduce(flat, "sum", group_name))
        for i, stop in zip(places, accumulate(own[i].numel() for i in places), strict=True):
            own[i] = total[stop - own[i].numel() : stop].view(own[i].shape)
        token = [total[-1:].real]
    return own


def _buckets(gradients: Sequence[Tensor]) -> list[list[int]]:
    buckets: dict[tuple[torch.dtype, int], list[int]] = {}
    ends = accumulate(x.numel() * x.element_size() for x in gradients)
    for place, (x, end) in enumerate(zip(gradients, ends, strict=True)):
        buckets.setdefault((x.dtype, end // _BUCKET_BYTES), []).append(place)
    return list(buckets.values())


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, receives: Any, sends: Any, group_name: str) -> Any:
        ctx.back = sends, receives, group_name
        return c10d.wait_tensor(c10d.all_to_all_single(buffer, receives, sends, group_name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        returned = c10d.wait_tensor(c10d.all_to_all_single(dense(gradient), *ctx.back))
        return returned, None, None, None


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, size: int, group_name: str, rank: int) -> Any:
        ctx.own, ctx.group_name = slice(rank * len(buffer), (rank + 1) * len(buffer)), group_name
        return c10d.wait_tensor(c10d.all_gather_into_tensor(buffer, size, group_name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        total = c10d.wait_tensor(c10d.all_reduce(dense(gradient), "sum", ctx.group_name))
        return total[ctx.own], None, None, None


def dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
