"""Implements ``fxvae.load``: reads an artifact, and compiles or loads this rank's graphs."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx

from fxvae.aot import packages, results
from fxvae.aot.arguments import dtype_of, types_in
from fxvae.aot.artifact import Artifact, LoadedProgram
from fxvae.aot.folder import read_checked
from fxvae.aot.manifest import WEIGHTS, Files, Manifest, ProgramEntry, spell_call
from fxvae.aot.reader import Portable
from fxvae.aot.weights import OtherWeights, read_weights
from fxvae.errors import ArtifactError, OptionError
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.options.parsers import without_freezing
from fxvae.runtime.graphs.device_graph import DeviceGraph
from fxvae.runtime.graphs.policy import impurity, leave_out
from fxvae.runtime.refusals import falls_back
from fxvae.runtime.rng import Generators
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.consistency import sync_call
from fxvae.runtime.sync.devices import connect
from fxvae.runtime.sync.groups import find_group, require_backend
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.group_info import GroupInfo
from fxvae.support.progress import announce
from fxvae.targets import choose_target, require_device
from fxvae.targets.target import RefusalError, Runner, Target
from fxvae.targets.whole_graph.bodies import calls_of, example_inputs, with_runners

#: The options that may change at load. All others shaped the graphs, so the export fixed them.
_OPEN_OPTIONS = frozenset(("compiler", "compiler_options", "device_graphs", "inputs", "timeout"))
#: The stored options that a call reads. No other is parsed, so its values are free to change.
_USED_OPTIONS = _OPEN_OPTIONS | {"output", "weight_cache"}


@explaining_missing_names()
def load(
    path: str | os.PathLike[str],
    group: dist.ProcessGroup | dist.DeviceMesh | None = None,
    *,
    weights: OtherWeights | None = None,
    device: torch.device | str | None = None,
    warm_up: bool = True,
    **options: Any,
) -> Artifact:
    """Load the function that :func:`fxvae.export` wrote. All ranks of the group must call this.

    Args:
        path: The artifact's folder.
        group: A process group or device mesh of the exported size. By default, the default group.
        weights: Weights to use in place of the artifact's: a state dict, a module, or a file or
            folder that holds them.
        device: Where to run. By default, the current device of the type used for the export.
        warm_up: Whether to run each program once on zeros, so that the first call is not slower.
        **options: ``compiler``, ``compiler_options``, ``device_graphs``, ``inputs`` and
            ``timeout`` override those of the export. The other options cannot change.

    Returns:
        A callable that takes the arguments of any exported example. Call it on every rank.

    Example:
        >>> decode = fxvae.load("decoder")
        >>> image = decode(z).sample
    """
    given = Options.parse({**options, "group": group})
    folder = Path(path).expanduser()
    try:
        artifact = _load(folder, given, options, weights, device, warm_up)
    except RefusalError as error:
        if not falls_back(error, _merge(Manifest.read(folder), given, options)):
            raise
        names = {*options, "compiler", "compiler_options"}
        artifact = _load(folder, given.op_by_op(), names, weights, device, warm_up)
    if warm_up:
        announce("warming up")
        artifact.warm_up()
    return artifact


def _load(
    folder: Path,
    given: Options,
    names: Collection[str],
    weights: OtherWeights | None,
    device: Any,
    warm_up: bool,
) -> Artifact:
    """Read and compile an artifact on all ranks. Of the ``given`` options, ``names`` were set."""
    ranks = find_group(given.group)
    with sync_call(ranks, given.timeout) as sync, torch.inference_mode(False), torch.no_grad():
        manifest = Manifest.read(folder)
        if manifest.world_size != ranks.size:
            has_group = ranks.process_group is not None
            found = f"the group has {ranks.size}" if has_group else "there is no process group"
            raise ArtifactError(
                f"{folder} needs {manifest.world_size} ranks, but {found}. Load it on a group of "
                f"that size, or export it with world_size={ranks.size}. {manifest.contents}"
            )
        merged = _merge(manifest, given, names)
        facts = {"the artifact's checksum": manifest.checksum[:16], "warm_up": str(warm_up)}
        sync.agree(facts, "Every rank must load a copy of the same artifact, in the same way.")
        with heartbeat.compiling():
            chosen = _choose_device(device, manifest, merged)
            if ranks.size > 1:
                require_backend(ranks, chosen)
            connect(sync, ranks, chosen)
            return _Loader(folder, manifest, ranks, merged, chosen).load(weights)


def _merge(manifest: Manifest, given: Options, names: Collection[str]) -> Options:
    """Return the options of the export, overridden by those in ``names`` that load may change."""
    used = {name: x for name, x in manifest.options.items() if name in _USED_OPTIONS}
    stored = Options.parse(without_freezing(used))  # Some stored artifacts have those settings.
    for name in sorted(set(names) - _OPEN_OPTIONS):
        exported = manifest.options.get(name, Options().plain(name)[name])
        if json.dumps(given.plain(name)[name]) != json.dumps(exported):
            raise OptionError(
                f"The artifact was exported with {name}={exported!r}, which shaped its graphs. "
                f"Export it again to have {name}={given.plain(name)[name]!r}."
            )
    changes = {name: getattr(given, name) for name in names}
    if given.compiler == "auto":
        changes.pop("compiler", None)
    # Inductor's options were applied at export. They can name a program to run, so they are never
    # taken from a file. Nor do one compiler's options carry over to another.
    if stored.compiler == "inductor" or changes.get("compiler", stored.compiler) != stored.compiler:
        changes.setdefault("compiler_options", {})
    return replace(stored, **changes)


def _choose_device(given: Any, manifest: Manifest, options: Options) -> torch.device:
    if given is None:
        given = "npu" if str(options.compiler).startswith("ascend_") else manifest.device
    require_device(str(given).partition(":")[0])
    try:
        return torch.empty(0, device=given).device  # With the index of the current device.
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise OptionError(
            f"Cannot load the artifact on the device {given!r}: {str(error).splitlines()[0]} "
            "Pass another as device=."
        ) from error


@dataclass(frozen=True)
class _Loader:
    """Turns an artifact's files into programs that run on this rank, its group and its device."""

    folder: Path
    manifest: Manifest
    group: GroupInfo
    options: Options
    device: torch.device
    #: By the path of the portable file.
    _runners: dict[str, Runner] = field(default_factory=dict)

    @property
    def _uses_packages(self) -> bool:
        return self.options.compiler == "inductor" and self.manifest.machine is not None

    def load(self, others: OtherWeights | None) -> Artifact:
        if self._uses_packages:
            packages.check_machine(self.folder, self.manifest, self.device)
            if self.options.compiler_options:
                raise OptionError("The artifact is compiled. Pass compiler_options to export.")
        announce("loading the artifact")
        weights = read_weights(self._read(WEIGHTS), self.manifest, others, self._place)
        programs = {spell_call(p.arguments): self._load(p, weights) for p in self.manifest.programs}
        return Artifact(self.folder, self.manifest, self.group, self.options, weights, programs)

    def _place(self, stored: str) -> torch.device:
        return self.device if stored == self.manifest.device else torch.device(stored)

    def _read(self, name: str) -> bytes:
        return read_checked(self.folder, self.manifest, name)

    def _load(self, entry: ProgramEntry, weights: Mapping[str, Tensor]) -> LoadedProgram:
        portable = Portable(self._read(entry.ranks[self.group.rank]["portable"]))
        stored = zip(types_in({"dict": entry.arguments}), entry.devices, strict=True)
        types = [TensorType(tuple(t["shape"]), dtype_of(t), self._place(d)) for t, d in stored]

        # A call passes all weights, then its tensors. The graph takes some, in its own order.
        places = {name: place for place, name in enumerate(weights)}
        order = [
            places[input_["weight"]] if "weight" in input_ else len(weights) + input_["argument"]
            for input_ in entry.inputs
        ]
        given = [*weights.values(), *(type_.empty().zero_() for type_ in types)]
        inputs = [given[i] for i in order]
        module = portable.module(self.group.name, self._place)
        if bodies := entry.bodies[self.group.rank] if entry.bodies else ():
            runners = {
                name: self._runner(files, example_inputs(calls[0], inputs, channels_last=False))
                for (name, calls), files in zip(calls_of(module).items(), bodies, strict=True)
            }
            run, is_pure, graph = with_runners(module, runners), False, None
            leave_out(self.options, "the artifact runs as several bodies")
        else:
            is_pure, graph = not impurity(module.graph), self._device_graph(entry, module)
            run = self._runner(entry.ranks[self.group.rank], inputs)
        run = graph.around(run) if graph else run
        return LoadedProgram(
            run=lambda *inputs: run(*map(inputs.__getitem__, order)),
            device=self.device,
            facts={"the call": spell_call(entry.arguments)},
            schedule=portable.schedule(),
            generators=Generators(self.device, []) if entry.random else None,
            is_pure=is_pure,
            device_graphs=[graph] if graph else [],
            entry=entry,
            types=types,
            build=results.builder(entry.result),
        )

    def _device_graph(self, entry: ProgramEntry, module: fx.GraphModule) -> DeviceGraph | None:
        if self._uses_packages:
            leave_out(self.options, "AOTInductor's packages cannot be recorded")
            return None
        weights = [place for place, input_ in enumerate(entry.inputs) if "weight" in input_]
        outputs = len(entry.mutated) + len(entry.outputs)
        return DeviceGraph.of(
            module.graph, self.options, self.group, self.device, weights, outputs, self._target()
        )

    def _runner(self, files: Files, inputs: Sequence[Tensor]) -> Runner:
        """Load or compile a graph once: programs for clips of different lengths share bodies."""
        if (path := files["portable"]) not in self._runners:
            data = {kind: self._read(name) for kind, name in files.items()}
            if self._uses_packages:
                run = packages.load_package(data["inductor"], self.group.name, self.device)
            else:
                module = Portable(data["portable"]).module(self.group.name, self._place)
                with without_autocast():
                    run = self._target().compile_body(module, inputs)
            self._runners[path] = run
        return self._runners[path]

    def _target(self) -> Target:
        """Resolve ``compiler="auto"``, to eager on all devices but an NPU.

        Inductor runs at load only on request, because it needs a toolchain and takes minutes.
        """
        is_eager = self.options.compiler == "auto" and self.device.type != "npu"
        options = replace(self.options, compiler="eager") if is_eager else self.options
        return choose_target(options, self.device)
