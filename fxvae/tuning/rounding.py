"""The check of rounding: whether a candidate gives the untuned result, but for its last digits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxvae.debug.measure import differences, peak, rounding
from fxvae.support.trees import map_tensors, tensors_in

TOO_FAR = "its result differs by more than rounding."
#: A candidate may differ by so many times what the last digit of the input changes.
_SLACK = 2
#: But by at most so many times the rounding of one op, as a quantiser may change by any amount.
_MOST = 8


@dataclass(frozen=True)
class Reference:
    """The tensors of a result in host memory, and the largest error that each may have."""

    tensors: Sequence[Tensor]
    limits: Sequence[float]

    @staticmethod
    def of(result: Any) -> Reference:
        """Allow the rounding of one op."""
        found = tensors_in(result)
        return Reference(
            [x.to("cpu", copy=True) for x in found], [rounding(x) * peak(x) for x in found]
        )

    def widened(self, nudged_result: Any) -> Reference:
        """Allow what a whole model adds up to, as its result for a :func:`nudged` input shows."""
        pairs = zip(self.limits, self._errors(nudged_result), strict=True)
        limits = [min(max(limit, _SLACK * error), _MOST * limit) for limit, error in pairs]
        return Reference(self.tensors, limits)

    def allows(self, result: Any) -> bool:
        pairs = zip(self._errors(result), self.limits, strict=True)
        return all(error <= limit for error, limit in pairs)

    def _errors(self, result: Any) -> list[float]:
        found = tensors_in(result)
        if [x.shape for x in found] != [x.shape for x in self.tensors]:
            return [torch.inf] * len(self.tensors)
        pairs = zip(found, self.tensors, strict=True)
        return [float(differences(x.cpu(), y).max()) if x.numel() else 0.0 for x, y in pairs]


def nudged(example: Any) -> Any:
    """Return an input with other last digits."""

    def nudge(x: Tensor) -> Tensor:
        return x * (1 + torch.finfo(x.dtype).eps) if x.is_floating_point() else x.clone()

    return map_tensors(nudge, example)
