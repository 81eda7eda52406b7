"""Implements ``fxvae.export``: traces each example, and writes the graphs of all ranks."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from fxvae.aot import folder, owners, packages
from fxvae.aot.arguments import Signature
from fxvae.aot.manifest import WEIGHTS, Manifest, spell_call
from fxvae.aot.store import GraphStore
from fxvae.aot.tracing import Example, TracedExample, trace
from fxvae.aot.weights import Weights
from fxvae.errors import InputError, OptionError
from fxvae.frontend.offline import as_parallelized, owner_of
from fxvae.options import Options
from fxvae.support._torch import explaining_missing_names
from fxvae.support.progress import announce

_LIBRARIES = ("fxvae", "torch", "diffusers", "safetensors", "torch-npu")


def export(
    fn: Callable[..., Any],
    examples: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    world_size: int,
    **options: Any,
) -> Path:
    """Shard ``fn`` for ``world_size`` ranks, and write it to a folder for :func:`fxvae.load`.

    It runs in one process, needs no process group, and runs no layer of the model.

    Args:
        fn: The function or module to export, such as ``vae.decode``. It must trace to one graph.
            A long clip is replayed from a short one, as under ``parallelize``.
        examples: The calls that the artifact will serve. Each is a tensor, a tuple of arguments, or
            a pair ``(args, kwargs)``. Of a tensor, only the shape, dtype and type of device count.
        path: The folder to write. It may replace an empty folder or an earlier artifact.
        world_size: The number of ranks that will load the artifact.
        **options: The backend's options, except ``group``. ``compiler="inductor"`` also compiles
            the graphs to AOTInductor packages.

    Returns:
        The path of the folder.

    Example:
        >>> fxvae.export(vae.decode, [torch.empty(1, 4, 64, 64)], "decoder", world_size=4)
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
    """Do the work of :func:`export`, with the options as ``given`` by the user.

    ``remark`` is a note on the weights, which the command line shows when it runs the artifact.
    """
    options = Options.for_ranks(given, world_size)
    stored = _stored_options(options)
    signature = Signature.of(fn)
    calls, modules = _distinct(examples, signature), owners.find_modules(fn)
    # Offloaded weights must stay in place until they are written.
    with as_parallelized(owner_of(fn)) as home, folder.staged(path) as root:
        if home is not None:
            calls = [Example.of(send_to_device((c.args, c.kwargs), home), signature) for c in calls]
        warned: set[str] = set()
        traces = [trace(fn, call, world_size, options, warned) for call in calls]
        device = _device_of(traces)
        tensors = [*(x for traced in traces for x in traced.weights), *_latent_statistics(fn)]
        weights, store = Weights(tensors, modules), GraphStore(root, options, device)
        programs = []
        for index, traced in enumerate(traces):
            written = []
            for rank in range(world_size):
                announce(f"writing program {index + 1} of {len(traces)} for rank {rank}")
                written.append(store.write(f"programs/{index}/rank{rank}", traced, rank))
            programs.append(traced.entry(weights.name, written))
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
            machine=packages.this_machine(device) if store.kind == "inductor" else None,
            model=model and {**model, "remark": remark},
            weights=weights.describe(),
            unused_weights=weights.unused,
            programs=programs,
            files=folder.checksums(root),
        ).write(root)
    return path


def _stored_options(options: Options) -> dict[str, Any]:
    """Return the options as JSON values, in a form that ``Options.parse`` accepts."""
    if options.group is not None:
        raise OptionError("An artifact is for any group of world_size ranks. Pass group to load.")
    values = options.plain() | options.plain("compiler", "compiler_options", "timeout")
    for name, value in values.items():
        try:
            values[name] = json.loads(json.dumps(value))
        except (TypeError, ValueError):
            raise OptionError(
                f"An artifact cannot hold {name}={value!r}, as JSON cannot. Pass it to load."
            ) from None
    return values


def _distinct(examples: Sequence[Any], signature: Signature) -> list[Example]:
    """Parse the examples, and keep one of those that are the same call."""
    if not isinstance(examples, list | tuple) or not examples:
        raise InputError(
            "examples must be a list with the arguments of at least one call, such as [(z,)] or "
            "[(small,), (large,)]."
        )
    calls = (Example.of(example, signature) for example in examples)
    return list({spell_call(call.arguments): call for call in calls}.values())


def _device_of(traces: Sequence[TracedExample]) -> torch.device:
    first, *others = (traced.plans[0].plan.program.device for traced in traces)
    if other := next((device for device in others if device != first), None):
        raise InputError(f"The examples run on {first} and on {other}. Put all on one device.")
    return first


def _latent_statistics(fn: Callable[..., Any]) -> list[Tensor]:
    """Return the top-level buffers of a diffusers autoencoder.

    ``decode`` does not read them, but pipelines scale latents by them, so the artifact keeps them.
    """
    model = owners.autoencoder_of(fn)
    state: Mapping[str, Tensor] = {} if model is None else model.state_dict(keep_vars=True)
    outermost = (x for name, x in state.items() if name.count(".") <= 1)
    return [x for x in outermost if not isinstance(x, torch.nn.Parameter)]


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions
