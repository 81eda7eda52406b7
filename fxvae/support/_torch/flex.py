"""Lets ``flex_attention`` be called on tensors that have no values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor
from torch.nn.attention import flex_attention

from fxvae.support._torch.dynamo import InThisContext

_validate_device = flex_attention._validate_device


def uncompiled_flex_attention() -> AbstractContextManager[None]:
    """Inside ``as_if_compiling``, have it call its op as it is, and not through Dynamo."""
    return _replacing("_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", False, InThisContext())


def flex_attention_on_meta() -> AbstractContextManager[None]:
    """Have it take meta tensors, for which it has no kernel, so that a model can be planned."""
    return _replacing("_validate_device", _validate_device, _validate_unless_meta)


def _validate_unless_meta(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.is_meta:
        _validate_device(query, key, value)


@contextmanager
def _replacing(name: str, usual: Any, other: Any) -> Iterator[None]:
    """Replace a global of the module, unless the user or an outer call has done so."""
    if getattr(flex_attention, name) is not usual:
        yield
        return
    setattr(flex_attention, name, other)
    try:
        yield
    finally:
        setattr(flex_attention, name, usual)
