"""The arguments of a call on a clip, from which those for other lengths are made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.sharded import ShardedTensor
from fxvae.geometry.indices import along
from fxvae.ir.types import TensorType
from fxvae.support._torch.autograd import is_transformed
from fxvae.support._torch.dispatch import tree_flatten, tree_unflatten

_PLAIN = (type(None), bool, int, float, str, Enum, torch.dtype, torch.device)


def is_plain_argument(x: object) -> bool:
    """Whether a run without values can take an argument: a setting, or an ordinary tensor."""
    if isinstance(x, Tensor):
        return not (isinstance(x, ShardedTensor) or is_transformed(x))
    return isinstance(x, _PLAIN)


@dataclass(frozen=True)
class ClipCall:
    """The arguments of a call, the first tensor of which has frames along ``dim``."""

    leaves: list[Any]
    structure: Any
    dim: int

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any], *, dim: int = -3) -> ClipCall | None:
        leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
        first = next((x for x in leaves if isinstance(x, Tensor)), None)
        if first is None or first.ndim < 4 or not -first.ndim <= dim < first.ndim:
            return None
        return ClipCall(leaves, structure, dim % first.ndim)

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self.leaves if isinstance(x, Tensor)]

    @property
    def frames(self) -> int:
        return self.tensors[0].shape[self.dim]

    def with_frames(
        self, frames: int, make: Callable[[TensorType], Tensor] = TensorType.empty
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return arguments for another length. Their tensors are distinct, and uninitialised."""
        empty = iter([make(type_) for type_ in self.types(frames)])
        leaves = [next(empty) if isinstance(x, Tensor) else x for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return args, kwargs

    def types(self, frames: int) -> list[TensorType]:
        first, *others = map(TensorType.of, self.tensors)
        return [replace(first, shape=along(first.shape, self.dim, frames)), *others]

    @cached_property
    def kind(self) -> Hashable:
        """Equal for calls that differ only in their values and their length."""
        device = self.tensors[0].device.type
        casts = device != "meta" and torch.is_autocast_enabled(device)
        others = repr([x for x in self.leaves if not isinstance(x, Tensor)])
        autocast = casts and torch.get_autocast_dtype(device)
        return self.structure, self.dim, *self.types(0), others, autocast
