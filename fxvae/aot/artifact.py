"""A loaded artifact: finds the program for a call, runs it, and shapes its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxvae.aot import results
from fxvae.aot.arguments import Signature, flatten
from fxvae.aot.manifest import Manifest, ProgramEntry, Tree, spell_call
from fxvae.capture.inputs import overlapping
from fxvae.errors import ArtifactError, InputError
from fxvae.options import Options
from fxvae.runtime.dispatch import Dispatcher, Executable
from fxvae.runtime.rng import keeping_random_state
from fxvae.runtime.sync.consistency import sync_call
from fxvae.support.group_info import GroupInfo


@dataclass(frozen=True)
class Loaded(Executable):
    """One program on this rank. It runs on all of the weights, then the call's tensors."""

    entry: ProgramEntry
    #: The device of each of the call's tensors, and a way to make such tensors.
    devices: Sequence[torch.device]
    blanks: Callable[[], list[Tensor]]
    build: results.Builder


class Artifact:
    """What ``fxvae.load`` returns. Call it on every rank, as the function that was exported."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        team: GroupInfo,
        options: Options,
        weights: Mapping[str, Tensor],
        programs: Sequence[Loaded],
    ) -> None:
        self._folder = folder
        self._manifest = manifest
        self._team = team
        self._timeout = options.timeout
        self._weights = weights
        self._signature = Signature(manifest.parameters, manifest.defaults)
        self._programs = {spell_call(program.entry.arguments): program for program in programs}
        self._dispatcher = Dispatcher[Loaded](options, dict(enumerate(weights)))

    def __repr__(self) -> str:
        return f"<fxvae artifact {self._folder}. {self._manifest.holdings}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            program, tensors, as_tuple = self._find(self._signature.bind(args, kwargs))
        except InputError:
            with sync_call(self._team, self._timeout):  # The other ranks' calls may have been fine.
                raise
        returned = self._run(program, tensors)
        entry = program.entry

        def lookup(reference: Tree) -> Tensor:
            if "output" in reference:
                return returned[len(entry.mutated) + int(reference["output"])]
            if "weight" in reference:
                return self._weights[reference["weight"]]
            return tensors[int(reference["argument"])]

        with torch.no_grad():
            for index, value in zip(entry.mutated, returned, strict=False):
                lookup(entry.inputs[index]).copy_(value)
        result = program.build(lookup)
        return result.to_tuple() if as_tuple else result

    def warm_up(self) -> None:
        """Run each program once, on all ranks. It changes no weight and no generator."""
        for program in self._programs.values():
            with keeping_random_state(program.device):
                self._run(program, program.blanks())

    def _run(self, program: Loaded, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = [*self._weights.values(), *(x.contiguous() for x in tensors)]
        _, returned = self._dispatcher(self._team, id(program), inputs, lambda _: program)
        return returned

    def _find(self, bound: dict[str, Any]) -> tuple[Loaded, list[Tensor], bool]:
        """Pipelines pass two more arguments to ``decode``, and neither needs its own program."""
        if isinstance(bound.get("generator"), torch.Generator):
            if any(program.entry.random for program in self._programs.values()):
                raise InputError(
                    "This function draws random numbers, and an artifact draws them from the "
                    "global generator. Call torch.manual_seed, and pass no generator."
                )
            del bound["generator"]
        arguments, tensors = flatten(bound)
        call, as_tuple = spell_call(arguments), False
        program = self._programs.get(call)
        if program is None and arguments.pop("return_dict", None) is False:
            other = self._programs.get(spell_call(arguments))
            if other and results.is_diffusers_output(other.entry.result):
                program, as_tuple = other, True
        if program is None:
            raise ArtifactError(
                f"{self._folder} has no program for {call or 'a call with no arguments'}. Export "
                f"it again with such an example. {self._manifest.holdings}"
            )
        for x, device in zip(tensors, program.devices, strict=True):
            if x.device != device:
                raise InputError(
                    f"An argument is on {x.device}, and the artifact takes it on {device}. Move "
                    "it, or pass device= to fxvae.load."
                )
        inputs = (program.entry.inputs[index] for index in program.entry.mutated)
        written = {each["argument"] for each in inputs if "argument" in each}
        if written and any(group.keys() & written for group in overlapping(tensors)):
            raise InputError(
                "This function writes to an argument that shares memory with another, or with "
                "itself, and an artifact takes each argument apart. Pass a .clone() of it."
            )
        return program, tensors, as_tuple
