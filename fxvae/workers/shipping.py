"""Copies a model into a worker that this process has started.

This is the one pickle that fxvae sends, as a class from a script or a notebook can travel in no
other way. It goes only from a parent to its child, over a connection that no one else can reach.
"""

from __future__ import annotations

import copyreg
import io
from collections.abc import Mapping
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from fxvae.capture.sharded import ShardedTensor
from fxvae.errors import InputError
from fxvae.frontend.offloading import hook_attributes
from fxvae.partition.register_rule import USER_RULES, register_rule


def packaged(vae: Any, options: Mapping[str, Any], home: torch.device) -> Tensor:
    """Return the bytes of a model whose weights are on ``home``, with the options and rules."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, torch.device) and value.type == home.type != "cpu":
                return _current_device, ()
            if isinstance(value, ShardedTensor):
                raise ValueError("it holds state that is sharded over the earlier workers")
            if isinstance(value, nn.Module) and hook_attributes(value):
                return _without_hooks(value)
            reduced = super().reducer_override(value)
            if isinstance(value, FunctionType) and reduced is not NotImplemented:
                # It travels with its globals, which Dynamo would seek in the module of this name.
                _, (_, its_globals, *_), *_ = reduced
                its_globals.pop("__name__", None)
            return reduced

    pickling: Any = SimpleNamespace(Pickler=Pickler, __name__=cloudpickle.__name__)
    try:
        torch.save((vae, dict(options), USER_RULES), buffer := io.BytesIO(), pickling, 5)
    except Exception as error:
        raise InputError(
            f"{type(vae).__name__} cannot be copied to the workers: {error}. Take that out of the "
            'model, or let each rank load its own: torchrun, with inputs="leader".'
        ) from error
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def unpackaged(package: Tensor, home: str, device: torch.device) -> tuple[Any, dict[str, Any]]:
    """Return the model and the options, and register the rules. ``home`` is a type of device."""
    place = partial(_placed, home, device)
    vae, options, rules = torch.load(io.BytesIO(package.numpy().data), place, weights_only=False)
    for op, function in rules.items():
        register_rule(op.replace(".", "::", 1))(function)
    return vae, options


def _placed(home: str, device: torch.device, storage: Any, location: str) -> Any:
    return storage.to(device=device) if location.startswith(home) else storage


def _current_device() -> torch.device:
    return torch.device(torch.accelerator.current_device_index())


def _without_hooks(module: nn.Module) -> tuple[Any, ...]:
    """A worker keeps its weights on its device, so it gets no hooks that move or cast them."""
    hooked = hook_attributes(module)
    state = {name: value for name, value in module.__getstate__().items() if name not in hooked}
    return copyreg.__newobj__, (type(module),), state  # type: ignore[attr-defined]
