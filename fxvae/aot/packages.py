"""Writes and loads AOTInductor packages: a rank's graph as machine code that needs no compiler."""

from __future__ import annotations

import io
import json
import platform
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.aot.manifest import GROUP_ALIAS, Manifest
from fxvae.errors import ArtifactError, CompilerError
from fxvae.support._torch.dispatch import below_autograd, without_autocast
from fxvae.support._torch.distributed import stand_in_group
from fxvae.support._torch.export import cpu_features
from fxvae.support._torch.inductor import aoti_compile, aoti_loader
from fxvae.support.group_info import GroupInfo
from fxvae.targets.cache_folder import cache_folders, compiling_in
from fxvae.targets.target import Runner
from fxvae.targets.whole_graph.inductor import are_on_cpu, inductor_settings
from fxvae.targets.whole_graph.inductor.workarounds import apply_workarounds

_SETTINGS: Mapping[str, Any] = {
    # Otherwise the kernels would use as many threads as the exporting process had.
    "cpp.dynamic_threads": True,
    # The wrapper only calls kernels, yet optimising it is slow, as it is one huge function.
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


def write_package(
    path: Path,
    module: fx.GraphModule,
    inputs: Sequence[Tensor],
    settings: Mapping[str, Any],
    group: GroupInfo,
) -> None:
    """Compile one rank's graph to a package whose collectives can be bound to any group."""
    config = inductor_settings({**_SETTINGS, **settings}, are_on_cpu(inputs))
    apply_workarounds(module)
    rank, size = group.rank, group.size
    examples = tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in inputs)
    try:
        with (
            compiling_in(cache_folders()[-1]),
            stand_in_group(GROUP_ALIAS, rank, size),
            torch.no_grad(),
            without_autocast(),
        ):
            aoti_compile(module, examples, config, str(path))
    except Exception as error:
        raise CompilerError(
            f"AOTInductor failed on the graph of rank {rank}: {type(error).__name__}: {error}\n"
            'Without compiler="inductor", the artifact is portable and needs no compiler.'
        ) from error
    with zipfile.ZipFile(path) as package:
        sources = (name for name in package.namelist() if name.endswith(".cpp"))
        if any(GROUP_ALIAS.encode() in package.read(name) for name in sources):
            raise CompilerError(
                "AOTInductor compiled the name of the process group into the package, so it could "
                'not be bound to another. Export without compiler="inductor".'
            )


def load_package(data: bytes, group_name: str, device: torch.device) -> Runner:
    """Load a package, with its collectives bound to the group ``group_name``.

    A package stores its calls to collectives as JSON, so a temporary copy can name the real group.
    Registering the alias with torch instead would bind all packages in this process to one group.
    """
    alias, name = json.dumps(GROUP_ALIAS).encode(), json.dumps(group_name).encode()
    with tempfile.TemporaryDirectory(prefix="fxvae-") as scratch:
        path = Path(scratch, "bound.pt2")
        with zipfile.ZipFile(io.BytesIO(data)) as stored, zipfile.ZipFile(path, "w") as bound:
            for member in stored.namelist():
                if member.endswith(".json"):
                    bound.writestr(member, stored.read(member).replace(alias, name))
                else:
                    with bound.open(member, "w", force_zip64=True) as copy:
                        shutil.copyfileobj(stored.open(member), copy)
        try:
            loader = aoti_loader(str(path), device)
        except RuntimeError as error:
            raise ArtifactError(
                f"Cannot load the artifact's AOTInductor package: {error}\n"
                'With compiler="eager" its portable programs run instead.'
            ) from error

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        # The package holds the GIL while it waits for a collective. Autograd's kernels for those
        # are Python, and would give the buffers Python objects, which gloo's threads need the GIL
        # to release: now and then, a deadlock that no timeout ends.
        with below_autograd():
            outputs: Sequence[Tensor] = loader.boxed_run(list(inputs))
        return outputs

    return run


def this_machine(device: torch.device) -> dict[str, Any]:
    """Describe the parts of this machine that compiled code depends on."""
    kind = device.type
    if kind == "cuda":
        kind = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    return {
        "torch": str(torch.__version__),
        "platform": f"{sys.platform} {platform.machine()}",
        "device": kind,
        "cpu_features": cpu_features(),
    }


def check_machine(folder: Path, manifest: Manifest, device: torch.device) -> None:
    """Refuse packages built for another processor or torch, which would crash the process."""
    built, here = manifest.machine or {}, this_machine(device)
    differences = [
        f"{key} {built[key]} (here: {here[key]})"
        for key in ("torch", "platform", "device")
        if built[key] != here[key]
    ]
    if lacking := set(built["cpu_features"]) - set(here["cpu_features"]):
        differences.append(f"a CPU with {', '.join(sorted(lacking))}")
    if differences:
        raise ArtifactError(
            f"{folder} was compiled for {' and '.join(differences)}. Export it again on a machine "
            f'like this one, or pass compiler="eager" to run its portable programs. '
            f"{manifest.contents}"
        )
