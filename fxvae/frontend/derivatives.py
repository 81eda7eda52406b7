"""For calls that compute no derivatives: tells when one is wanted, and makes that an error."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxvae.errors import FxvaeError
from fxvae.support.trees import map_tensors

CONTROLLER_HAS_NO_BACKWARD = (
    "A leader's calls record no gradients. To train, let every rank call: torchrun, without "
    'inputs="leader" and devices.'
)


def records_gradients(inputs: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in inputs)


def refusing_backward(result: Any, inputs: Sequence[Tensor], message: str) -> Any:
    """Return ``result`` with a backward that raises, if one device would record gradients.

    It depends on all ``inputs``, so that no gradient of theirs can come out as zero or in part.
    """
    if not records_gradients(inputs):
        return result
    sources = [x for x in inputs if x.requires_grad]
    return map_tensors(lambda x: _NoBackward.apply([x], message, *sources), result)  # type: ignore[no-untyped-call]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, boxed: list[Tensor], message: str, *_: Tensor) -> Tensor:
        context.message = message
        return boxed[0].detach()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        raise FxvaeError(context.message)
