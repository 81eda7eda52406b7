"""``fxvae.load``: from a folder to this rank's executables."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.aot import packages, results
from fxvae.aot.arguments import dtype_of, types_in
from fxvae.aot.artifact import Artifact, Loaded
from fxvae.aot.folder import read_checked
from fxvae.aot.manifest import WEIGHTS, Files, Manifest, ProgramEntry, spell_call
from fxvae.aot.reader import Portable
from fxvae.aot.weights import OtherWeights, read_weights
from fxvae.errors import ArtifactError, OptionError
from fxvae.options import Options
from fxvae.runtime.rng import Generators
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.consistency import sync_call
from fxvae.runtime.sync.devices import connect
from fxvae.runtime.sync.groups import find_group, require_backend
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.group_info import GroupInfo
from fxvae.support.progress import announce
from fxvae.targets import Runner, choose_compiler, compile_graph, require_device
from fxvae.targets.bodies import calls_of, example_inputs, with_runners

#: All other options shaped the graphs, so export has fixed them.
_OPEN_OPTIONS = frozenset(("compiler", "compiler_options", "inputs", "timeout"))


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
    """Return the function that ``export`` wrote to ``path``. All ranks of ``group`` must call this.

    ``weights`` replaces the artifact's: a state dict, a module, or a file or folder that holds
    them. ``device`` is by default the current one of the type that the function was exported on.
    ``warm_up`` runs each program once on zeros, so that the first call is as fast as the others.
    """
    given = Options.parse({**options, "group": group})
    folder, team = Path(path).expanduser(), find_group(given.group)
    with sync_call(team, given.timeout) as meeting, torch.inference_mode(False), torch.no_grad():
        manifest = Manifest.read(folder)
        if manifest.world_size != team.size:
            found = f"the group has {team.size}" if team.group else "there is no process group"
            raise ArtifactError(
                f"{folder} needs {manifest.world_size} ranks, but {found}. Load it on a group of "
                f"that size, or export it with world_size={team.size}. {manifest.holdings}"
            )
        merged = _merge(manifest, given, options)
        facts = {"the artifact's checksum": manifest.checksum[:16], "warm_up": str(warm_up)}
        meeting.agree(facts, "Every rank must load a copy of the same artifact, in the same way.")
        with heartbeat.compiling():
            chosen = _choose_device(device, manifest, merged)
            if team.size > 1:
                require_backend(team, chosen)
            connect(meeting, team, chosen)
            artifact = _Binder(folder, manifest, team, merged, chosen).bind(weights)
    if warm_up:
        announce("warming up")
        artifact.warm_up()
    return artifact


def _merge(manifest: Manifest, given: Options, names: Mapping[str, Any]) -> Options:
    """The options of the export, under those that were given now."""
    known = Options.__dataclass_fields__
    stored = Options.parse({name: x for name, x in manifest.options.items() if name in known})
    for name in sorted(names.keys() - _OPEN_OPTIONS):
        if getattr(given, name) != getattr(stored, name):
            raise OptionError(
                f"The artifact was exported with {name}={manifest.options.get(name)!r}, which "
                f"shaped its graphs. Export it again to have {name}={names[name]!r}."
            )
    changes = {name: getattr(given, name) for name in names}
    if given.compiler == "auto":
        changes.pop("compiler", None)
    # Inductor's were spent at export. They can name a program to run, so no file may set them.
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
class _Binder:
    """Binds an artifact to this rank, its group and its device."""

    folder: Path
    manifest: Manifest
    team: GroupInfo
    options: Options
    device: torch.device
    _runners: dict[str, Runner] = field(default_factory=dict)

    @property
    def _uses_packages(self) -> bool:
        return self.options.compiler == "inductor" and self.manifest.machine is not None

    def bind(self, others: OtherWeights | None) -> Artifact:
        if self._uses_packages:
            packages.check_machine(self.folder, self.manifest, self.device)
            if self.options.compiler_options:
                raise OptionError("The artifact is compiled. Pass compiler_options to export.")
        announce("loading the artifact")
        weights = read_weights(self._read(WEIGHTS), self.manifest, others, self._place)
        programs = [self._load(entry, weights) for entry in self.manifest.programs]
        return Artifact(self.folder, self.manifest, self.team, self.options, weights, programs)

    def _place(self, stored: str) -> torch.device:
        return self.device if stored == self.manifest.device else torch.device(stored)

    def _read(self, name: str) -> bytes:
        return read_checked(self.folder, self.manifest, name)

    def _load(self, entry: ProgramEntry, weights: Mapping[str, Tensor]) -> Loaded:
        portable = Portable(self._read(entry.ranks[self.team.rank]["portable"]))
        devices = list(map(self._place, entry.devices))
        types = list(zip(types_in({"dict": entry.arguments}), devices, strict=True))

        def blanks() -> list[Tensor]:
            return [torch.zeros(t["shape"], dtype=dtype_of(t), device=d) for t, d in types]

        # A call brings all weights, then its tensors. The graph takes some, in its own order.
        places = {name: place for place, name in enumerate(weights)}
        order = [
            places[input_["weight"]] if "weight" in input_ else len(weights) + input_["argument"]
            for input_ in entry.inputs
        ]
        given = [*weights.values(), *blanks()]
        inputs = [given[i] for i in order]
        if bodies := entry.bodies[self.team.rank] if entry.bodies else ():
            entry_graph = portable.module(self.team.name, self._place)
            runners = {
                name: self._runner(files, example_inputs(calls[0], inputs, channels_last=False))
                for (name, calls), files in zip(calls_of(entry_graph).items(), bodies, strict=True)
            }
            run = with_runners(entry_graph, runners)
        else:
            run = self._runner(entry.ranks[self.team.rank], inputs)
        return Loaded(
            run=lambda *inputs: run(*(inputs[i] for i in order)),
            device=self.device,
            facts={"the call": spell_call(entry.arguments)},
            schedule=portable.schedule(),
            generators=Generators(self.device, []) if entry.random else None,
            entry=entry,
            devices=devices,
            blanks=blanks,
            build=results.builder(entry.result),
        )

    def _runner(self, files: Files, inputs: Sequence[Tensor]) -> Runner:
        """Programs for clips of different lengths share their bodies."""
        if (path := files["portable"]) not in self._runners:
            data = {kind: self._read(name) for kind, name in files.items()}
            if self._uses_packages:
                run = packages.load_package(data["inductor"], self.team.name, self.device)
            else:
                module = Portable(data["portable"]).module(self.team.name, self._place)
                with without_autocast():
                    run = compile_graph(module, inputs, self._compiler(), self.device)
            self._runners[path] = run
        return self._runners[path]

    def _compiler(self) -> Options:
        """Loading starts Inductor only when asked to, as that needs a toolchain and minutes."""
        if self.options.compiler != "auto":
            return self.options
        is_npu = self.device.type == "npu"
        compiler = choose_compiler(self.options, self.device) if is_npu else "eager"
        return replace(self.options, compiler=compiler)
