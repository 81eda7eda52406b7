"""The settings of a process by which torch chooses kernels and their precision."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

#: Under ``torch.backends``.
_ATTRIBUTES = (
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.enabled",
    "mkldnn.enabled",
)


def switches() -> dict[str, Any]:
    found = {name: operator.attrgetter(name)(torch.backends) for name in _ATTRIBUTES}
    return found | {"default_dtype": str(torch.get_default_dtype()).removeprefix("torch.")}


@contextmanager
def switched(wanted: Mapping[str, Any]) -> Iterator[None]:
    """Give this process the switches of another, for the length of the block."""
    with ExitStack() as undo:
        for name, own in switches().items():
            if wanted.get(name, own) != own:
                undo.callback(_set, name, own)
                _set(name, wanted[name])
        yield


def _set(name: str, value: Any) -> None:
    owner, _, switch = name.rpartition(".")
    if owner:
        setattr(operator.attrgetter(owner)(torch.backends), switch, value)
    else:
        torch.set_default_dtype(getattr(torch, value))
