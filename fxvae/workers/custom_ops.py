"""Gives the workers an op of the user's that is declared local, so that it can run on shards.

A Python kernel may read any setting. So before every call it is pickled by value, with all that it
names in its own package and in the user's other files. With that go the environment variables that
it names, and the plain globals of the installed modules that it uses.

A worker that this process has started takes over each change. A rank of a job takes no pickle, and
only checks that its own op has the same digest.
"""

from __future__ import annotations

import importlib
import io
import json
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
import xxhash

from fxvae.errors import InputError
from fxvae.support._torch.dispatch import OpOverload, schema_of
from fxvae.support._torch.library import has_compiled_kernel, python_kernels

_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
#: On a worker: the present kernel and fake kernel of each op that it has defined.
_kernels: dict[str, list[Callable[..., Any]]] = {}


def describe(op: OpOverload, device_type: str) -> tuple[dict[str, Any], bytes]:
    """Return what a worker needs to define an op, and the pickle of its kernels, or raise."""
    kernels = python_kernels(op, device_type)
    if not kernels and not has_compiled_kernel(op, device_type):
        raise InputError("its kernel is neither C++ nor a torch.library.custom_op")
    pickled, imported = _by_value(kernels)
    settings = {
        "environment": _variables_named_in(pickled),
        "globals": {module.__name__: _plain_globals(module) for module in imported},
    }
    modules = {op.namespace, *(getattr(kernel, "__module__", "") for kernel in kernels)}
    return {
        "name": op.name(),
        "schema": "(" + str(schema_of(op)).partition("(")[2],
        "modules": sorted(modules & sys.modules.keys() - {"__main__"}),
        "libraries": sorted(torch.ops.loaded_libraries),
        **settings,
        "digest": xxhash.xxh3_64_hexdigest(pickled + json.dumps(settings, sort_keys=True).encode()),
    }, pickled


def define(description: Mapping[str, Any], pickled: bytes) -> None:
    """Define an op as the controller has it, or replace its kernels."""
    for library in description["libraries"]:
        torch.ops.load_library(library)
    for module in description["modules"]:  # They may bring C++ ops that the kernel calls.
        with suppress(ImportError):
            importlib.import_module(module)
    name, kernels = description["name"], cloudpickle.loads(pickled)
    for variable in _variables_named_in(pickled):
        del os.environ[variable]
    os.environ.update(description["environment"])
    for module, values in description["globals"].items():
        vars(importlib.import_module(module)).update(values)
    if kernels and name not in _kernels:

        def kernel(place: int) -> Callable[..., Any]:
            return lambda *args, **kwargs: _kernels[name][place](*args, **kwargs)

        # Loaded programs refer to the op, so it is defined once, with kernels that can be replaced.
        defined = torch.library.custom_op(
            name, kernel(0), mutates_args=(), schema=description["schema"]
        )
        defined.register_fake(kernel(1))
    _kernels[name] = kernels


def _variables_named_in(pickled: bytes) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if os.fsencode(name) in pickled}


def _plain_globals(module: ModuleType) -> dict[str, Any]:
    plain = (bool, int, float, str, type(None))
    return {name: x for name, x in vars(module).items() if type(x) in plain and name[:2] != "__"}


def _by_value(kernels: list[Callable[..., Any]]) -> tuple[bytes, set[ModuleType]]:
    """Pickle some kernels. Also return the installed modules that the pickle only refers to."""
    imported: set[ModuleType] = set()
    packages = {str(getattr(kernel, "__module__", "")).partition(".")[0] for kernel in kernels}
    by_value = cloudpickle.list_registry_pickle_by_value

    def is_users(module: ModuleType) -> bool:
        file, package = str(vars(module).get("__file__")), module.__name__.partition(".")[0]
        is_own = package in packages or not (file.startswith(_INSTALLED) or "-packages" in file)
        return file.endswith(".py") and is_own and package not in ("torch", "fxvae")

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            home = sys.modules.get(str(getattr(value, "__module__", "")))
            if isinstance(value, FunctionType | type | ModuleType):
                module = value if isinstance(value, ModuleType) else home
                if module and module.__name__ not in by_value() and is_users(module):
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
                elif module and module.__name__ not in by_value():
                    imported.add(module)
            elif home and home.__name__ != "__main__":
                # Such as a Triton kernel, which cannot be pickled but can be imported.
                name = str(getattr(value, "__name__", ""))
                if vars(home).get(name) is value:
                    imported.add(home)
                    return pkgutil.resolve_name, (f"{home.__name__}:{name}",)
            return super().reducer_override(value)

    with ExitStack() as undo:
        try:
            Pickler(buffer := io.BytesIO()).dump(kernels)
        except Exception as error:
            raise InputError(f"its kernel reads what cannot be pickled: {error}") from error
    shared = {*sys.stdlib_module_names, "__main__", "torch", "fxvae", "cloudpickle"}
    return buffer.getvalue(), {m for m in imported if m.__name__.partition(".")[0] not in shared}
