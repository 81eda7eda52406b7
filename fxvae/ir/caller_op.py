"""The op that stands for any other which only the controller's process can run."""

from __future__ import annotations

import json

import torch
from torch import Tensor

# The tag keeps it in order with the draws of random numbers, since it may be one.
torch.library.define(
    "fxvae::on_caller",
    "(str op, int number, Tensor beside, Tensor[] operands, str results) -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded,),
)

#: Has the controller run its op of this ``number``. ``results`` has the shape and dtype of each,
#: and whether it is on the CPU and not ``beside`` that tensor. Each has one more dim, in front.
on_caller = torch.ops.fxvae.on_caller.default


@torch.library.register_fake("fxvae::on_caller")  # type: ignore[untyped-decorator]
def empty_results(
    op: str, number: int, beside: Tensor, operands: list[Tensor], results: str
) -> list[Tensor]:
    def empty(shape: list[int], dtype: str, is_cpu: bool) -> Tensor:
        device = "cpu" if is_cpu and not beside.is_meta else beside.device
        return beside.new_empty(shape, dtype=getattr(torch, dtype), device=device)

    return [empty(*result) for result in json.loads(results)]
