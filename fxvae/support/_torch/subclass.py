"""Tensor subclasses that have no memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

#: As a subclass's ``__torch_function__``, this sends all calls straight to the dispatcher.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
#: Makes a tensor of a subclass that handles all ops itself, and so needs no memory. It takes the
#: class, the shape, the strides and the offset.
without_storage = Tensor._make_wrapper_subclass


def restride_in_place(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> None:
    """Change what such a tensor reports, without asking its subclass."""
    with torch._C._DisableTorchDispatch():
        x.as_strided_(shape, strides, offset)


class Hollow(Tensor):
    """Reports the shape and strides of a meta tensor, and leaves all ops to its subclass.

    Dynamo refuses a subclass unless it can take it apart, and rebuild it of fake tensors. This one
    gives up an empty tensor, and comes back as a plain one. So the model's code is traced as usual,
    and only the backend sees the real object.
    """

    __torch_function__ = NO_TORCH_FUNCTION
    nothing: Tensor

    @classmethod
    def like(cls, meta: Tensor, device: torch.device) -> Self:
        made = without_storage(
            cls,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=device,
            storage_size=meta.untyped_storage().nbytes(),
        )
        made.nothing = torch.empty(0, dtype=meta.dtype, device=device)
        return made

    def reshape_in_place(self, meta: Tensor) -> None:
        restride_in_place(self, meta.shape, meta.stride(), int(meta.storage_offset()))

    def _is_view(self) -> bool:
        """Dynamo would take a view again of its base, and expect the subclass to come of that."""
        return False

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["nothing"], None

    @staticmethod
    def __tensor_unflatten__(
        inner: Mapping[str, Tensor], _: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        return inner["nothing"].new_empty_strided(shape, strides)
