"""What a call depends on besides its arguments and the model: autocast, and torch's switches."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypedDict

import torch

#: Under ``torch.backends``. They hold for a whole process, and choose kernels or their precision.
_SWITCHES = (
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.enabled",
    "mkldnn.enabled",
)


class Modes(TypedDict):
    is_inference: bool
    #: The dtype of autocast, for each type of device on which it is on.
    autocast: dict[str, str]
    default_dtype: str
    switches: dict[str, Any]


def modes_of_thread() -> Modes:
    kinds = {"cpu", (torch.accelerator.current_accelerator() or torch.device("cpu")).type}
    casting = filter(torch.is_autocast_enabled, kinds)
    return Modes(
        is_inference=torch.is_inference_mode_enabled(),
        autocast={kind: _name(torch.get_autocast_dtype(kind)) for kind in casting},
        default_dtype=_name(torch.get_default_dtype()),
        switches={name: operator.attrgetter(name)(torch.backends) for name in _SWITCHES},
    )


@contextmanager
def in_thread_modes(modes: Modes) -> Iterator[None]:
    """Give this thread the modes of the one that made a call. No call records gradients."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(modes["is_inference"]))
        stack.enter_context(torch.no_grad())
        for kind, dtype in modes["autocast"].items():
            stack.enter_context(torch.autocast(kind, getattr(torch, dtype)))
        yield


@contextmanager
def in_process_modes(modes: Modes) -> Iterator[None]:
    """Give this process the switches of the leader's."""
    own = modes_of_thread()
    with ExitStack() as undo:
        for name, value in modes["switches"].items():
            if value != own["switches"][name]:
                owner, _, switch = name.rpartition(".")
                backend = operator.attrgetter(owner)(torch.backends)
                undo.callback(setattr, backend, switch, own["switches"][name])
                setattr(backend, switch, value)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(getattr(torch, modes["default_dtype"]))
        yield


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
