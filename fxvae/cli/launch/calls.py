"""A model's decode or encode as a function of one tensor: plain, split and timed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.api.handle import Handle
from fxvae.api.parallelize import parallelize
from fxvae.cli.models import conventions
from fxvae.errors import MissingRankError
from fxvae.workers.processes import AGAIN

T = TypeVar("T")
Direction = Literal["decode", "encode"]
Function = Callable[[Tensor], Tensor]


def function_of(vae: Any, direction: Direction) -> Function:
    return conventions.encoder(vae) if direction == "encode" else conventions.decoder(vae)


def argument_for(vae: Any, direction: Direction, given: Tensor, is_scaled: bool = True) -> Tensor:
    """Take a picture in [0, 1], or latents that a pipeline may have scaled, to a model's range."""
    if direction == "encode":
        return conventions.to_pixels(vae, given)
    return conventions.unscale_latents(vae, given) if is_scaled else given


def options_on(devices: Sequence[torch.device], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of ``parallelize`` for a process that has these devices to itself."""
    if len(devices) == 1:
        return dict(options)
    # One process has the input, so no two can differ.
    shared = {name: value for name, value in options.items() if name != "inputs"}
    return {"devices": [str(device) for device in devices], **shared}


@contextmanager
def parallelized(
    vae: Any, direction: Direction, function: Function, keywords: Mapping[str, Any]
) -> Iterator[tuple[Handle, Function]]:
    """Split a function that calls ``vae``, and leave the model itself as it is."""
    # Messages name the function after the class of what holds it.
    holder = type(type(vae).__name__, (SimpleNamespace,), {})(model=vae)
    setattr(holder, direction, function)
    try:
        with parallelize(holder, **keywords) as handle:
            yield handle, getattr(holder, direction)
    except MissingRankError as error:  # A command makes no next call.
        raise MissingRankError(str(error).replace(AGAIN, "")) from error


def timed(
    work: Callable[[], T], device: torch.device, seed: int = 0, *, together: bool = False
) -> tuple[T, float]:
    """Return the result of some work, and the seconds from an idle device to an idle device.

    With ``together``, all ranks of the process group begin at once, if there is one.
    """
    synchronize = torch.get_device_module(device).synchronize
    torch.manual_seed(seed)
    if together and dist.is_initialized():
        dist.all_reduce(torch.zeros(1, device=device))  # A barrier, on this device.
    synchronize()
    start = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - start
