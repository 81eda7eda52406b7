"""``fxvae.export``."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxvae.aot import folder, owners, packages
from fxvae.aot.arguments import Signature
from fxvae.aot.manifest import WEIGHTS, Manifest, spell_call
from fxvae.aot.store import Store
from fxvae.aot.tracing import Example, Traced, trace
from fxvae.aot.weights import Weights
from fxvae.errors import InputError, OptionError
from fxvae.options import Options
from fxvae.support._torch import explaining_missing_names
from fxvae.support.progress import announce
from fxvae.targets import choose_compiler

_LIBRARIES = ("fxvae", "torch", "diffusers", "safetensors", "torch-npu")


def export(
    fn: Callable[..., Any],
    examples: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    world_size: int,
    **options: Any,
) -> Path:
    """Write ``fn``, split for ``world_size`` ranks, to the folder ``path``, and return that.

    Each example is a tuple of arguments, a single tensor, or a pair ``(args, kwargs)``. Its shapes,
    dtypes and other values become one call that the artifact can serve. No layer is run, and no
    process group is needed. ``compiler="inductor"`` adds AOTInductor packages.
    """
    return write_artifact(fn, examples, Path(path).expanduser(), world_size, options)


@explaining_missing_names()
def write_artifact(
    fn: Callable[..., Any],
    examples: Sequence[Any],
    path: Path,
    world_size: int,
    given: dict[str, Any],
    remark: str = "",
) -> Path:
    """``remark`` is what the command line will tell those who run the artifact of its weights."""
    options = Options.for_ranks(given, world_size)
    stored = stored_options(options)
    signature = Signature.of(fn)
    calls, modules = _distinct(examples, signature), owners.find_modules(fn)
    with folder.staged(path) as root:
        warned: set[str] = set()
        traces = [trace(fn, call, modules, world_size, options, warned) for call in calls]
        device = _device_of(traces)
        weights = Weights([*(x for t in traces for x in t.weights), *_statistics(fn)], modules)
        kinds = _compiled_kinds(options, device)
        store, programs = Store(root, kinds), []
        for index, traced in enumerate(traces):
            written = []
            for rank in range(world_size):
                announce(f"writing program {index + 1} of {len(traces)} for rank {rank}")
                written.append(store.write(f"programs/{index}/rank{rank}", traced, rank))
            programs.append(traced.entry(weights.name, *map(list, zip(*written, strict=True))))
        weights.write(root / WEIGHTS)
        model = owners.describe_autoencoder(fn)
        Manifest(
            function=owners.function_name(fn),
            parameters=signature.parameters,
            defaults=signature.defaults,
            world_size=world_size,
            device=device.type,
            options=stored,
            versions=_versions(),
            machine=packages.this_machine(device) if "inductor" in kinds else None,
            model=model and {**model, "remark": remark},
            weights=weights.describe(),
            programs=programs,
            files=folder.checksums(root),
        ).write(root)
    return path


def stored_options(options: Options) -> dict[str, Any]:
    """The options as JSON holds them, and as ``Options.parse`` takes them."""
    if options.group is not None:
        raise OptionError("An artifact is for any group of world_size ranks. Pass group to load.")
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    values["grid"] = options.grid or "auto"
    del values["group"]
    for name, value in values.items():
        try:
            values[name] = json.loads(json.dumps(value))
        except (TypeError, ValueError):
            raise OptionError(
                f"An artifact cannot hold {name}={value!r}, as JSON cannot. Pass it to load."
            ) from None
    return values


def _distinct(examples: Sequence[Any], signature: Signature) -> list[Example]:
    if not isinstance(examples, list | tuple) or not examples:
        raise InputError(
            "examples must be a list with the arguments of at least one call, such as [(z,)] or "
            "[(small,), (large,)]."
        )
    calls = (Example.of(example, signature) for example in examples)
    return list({spell_call(call.arguments): call for call in calls}.values())


def _device_of(traces: Sequence[Traced]) -> torch.device:
    first, *others = (traced.planned.plan.program.device for traced in traces)
    if other := next((device for device in others if device != first), None):
        raise InputError(f"The examples run on {first} and on {other}. Put all on one device.")
    return first


def _statistics(fn: Callable[..., Any]) -> list[Tensor]:
    """Pipelines scale latents by buffers that ``decode`` does not read, so keep the buffers."""
    model = owners.autoencoder_of(fn)
    state: Mapping[str, Tensor] = {} if model is None else model.state_dict(keep_vars=True)
    return [
        x
        for name, x in state.items()
        if name.count(".") <= 1 and not isinstance(x, torch.nn.Parameter)
    ]


def _compiled_kinds(options: Options, device: torch.device) -> set[str]:
    if options.compiler == "inductor":
        return {"inductor"}
    is_for_ascend = options.compiler != "auto" or device.type == "npu"
    if is_for_ascend and choose_compiler(options, device) == "ascend_ge":
        from fxvae.aot.air import can_write_air

        return {"air"} if can_write_air() else set()
    return set()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions
