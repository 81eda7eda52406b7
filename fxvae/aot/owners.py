"""Finds the modules that a function uses.

An export needs them to name the weights, and to keep a trace from writing to them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from fxvae.aot.arguments import Scalar
from fxvae.frontend.signatures import without_forward_hook
from fxvae.support._torch.dynamo import uncompiled

#: How many references to follow: enough for a closure over an object that holds a pipeline that
#: holds a model.
_DEPTH = 4
#: A larger container is taken for data or a library's registry, and is not searched in full.
_MOST_ITEMS = 256


def find_modules(fn: Callable[..., Any]) -> dict[str, nn.Module]:
    """Return the modules that ``fn`` is, is bound to or refers to, by their variables' names."""
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()
    level: list[tuple[str, Any]] = [("self", fn)]
    for _ in range(_DEPTH + 1):
        values, level = level, []
        for name, value in values:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, nn.Module):
                found[f"{name}_{len(found)}" if name in found else name] = uncompiled(value)
            else:
                level += _references(name, value)
    return found


def _references(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    """Return the objects that ``value`` refers to directly, each with a name."""
    if inspect.ismethod(value):
        return [(name, value.__self__)]
    if inspect.isfunction(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        scope = {key: value.__globals__.get(key) for key in value.__code__.co_names}
        for key, cell in cells:
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                scope[key] = cell.cell_contents
        return [*scope.items(), *((name, default) for default in value.__defaults__ or ())]
    if isinstance(value, functools.partial):
        return [(name, item) for item in (value.func, *value.args, *value.keywords.values())]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    if isinstance(value, list | tuple):
        return [(f"{name}.{i}", item) for i, item in enumerate(value[:_MOST_ITEMS])]
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [(str(key), item) for key, item in items.items()] if len(items) <= _MOST_ITEMS else []


def _method_behind(fn: Callable[..., Any]) -> Any:
    """See through decorators, but stop at a bound method, which knows its module."""
    return inspect.unwrap(without_forward_hook(fn), stop=inspect.ismethod)


def function_name(fn: Callable[..., Any]) -> str:
    """Return a name for messages, such as ``AutoencoderKL.decode``."""
    fn = _method_behind(fn)
    if inspect.ismethod(fn):
        return f"{type(fn.__self__).__name__}.{fn.__name__}"
    return str(getattr(fn, "__name__", type(fn).__name__))


def autoencoder_of(fn: Callable[..., Any]) -> Any:
    """Return the diffusers model whose ``decode`` or ``encode`` method ``fn`` is, or None."""
    fn = _method_behind(fn)
    model = getattr(fn, "__self__", None)
    is_diffusers = getattr(sys.modules.get("diffusers"), type(model).__name__, None) is type(model)
    return model if is_diffusers and fn.__name__ in ("decode", "encode") else None


def describe_autoencoder(fn: Callable[..., Any]) -> dict[str, Any] | None:
    """Return what the command line needs to scale latents for ``fn`` and run it on one device."""
    if (model := autoencoder_of(fn)) is None:
        return None
    config: Mapping[str, Any] = json.loads(model.to_json_string())
    public = {key: value for key, value in vars(model).items() if not key.startswith("_")}
    return {
        "class": type(model).__name__,
        "method": _method_behind(fn).__name__,
        "config": {key: value for key, value in config.items() if not key.startswith("_")},
        "attributes": {key: value for key, value in public.items() if isinstance(value, Scalar)},
    }
