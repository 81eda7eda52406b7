"""Gives the workers an op of the user's that is declared local, so that it can run on shards.

A Python kernel may read any setting. So it is pickled by value, with all that it names in its own
package and in the user's other files, before every call. A worker that this process has started
loads each new pickle. A rank of a job takes none, and only checks that its own op pickles alike.
"""

from __future__ import annotations

import importlib
import io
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
    pickled = _by_value(kernels)
    modules = {op.namespace, *(getattr(kernel, "__module__", "") for kernel in kernels)}
    return {
        "name": op.name(),
        "schema": "(" + str(schema_of(op)).partition("(")[2],
        "modules": sorted(modules & sys.modules.keys() - {"__main__"}),
        "libraries": sorted(torch.ops.loaded_libraries),
        "digest": xxhash.xxh3_64_hexdigest(pickled),
    }, pickled


def define(description: Mapping[str, Any], pickled: bytes) -> None:
    """Define an op as the controller has it, or replace its kernels."""
    for library in description["libraries"]:
        torch.ops.load_library(library)
    for module in description["modules"]:  # They may bring C++ ops that the kernel calls.
        with suppress(ImportError):
            importlib.import_module(module)
    name, kernels = description["name"], cloudpickle.loads(pickled)
    if kernels and name not in _kernels:

        def kernel(place: int) -> Callable[..., Any]:
            return lambda *args, **kwargs: _kernels[name][place](*args, **kwargs)

        # Loaded programs refer to the op, so it is defined once, with kernels that can be replaced.
        defined = torch.library.custom_op(
            name, kernel(0), mutates_args=(), schema=description["schema"]
        )
        defined.register_fake(kernel(1))
    _kernels[name] = kernels


def _by_value(kernels: list[Callable[..., Any]]) -> bytes:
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
            elif home and home.__name__ != "__main__":
                # Such as a Triton kernel, which cannot be pickled but can be imported.
                name = str(getattr(value, "__name__", ""))
                if vars(home).get(name) is value:
                    return pkgutil.resolve_name, (f"{home.__name__}:{name}",)
            return super().reducer_override(value)

    with ExitStack() as undo:
        try:
            Pickler(buffer := io.BytesIO()).dump(kernels)
        except Exception as error:
            raise InputError(f"its kernel reads what cannot be pickled: {error}") from error
    return buffer.getvalue()
