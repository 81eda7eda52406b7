"""Writes the graphs of ranks into an artifact's folder, each distinct body once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fxvae.aot import packages
from fxvae.aot.manifest import GROUP_ALIAS, Files
from fxvae.aot.portable import write_portable
from fxvae.aot.reader import Portable
from fxvae.aot.tracing import Traced
from fxvae.ir.digest import graph_key
from fxvae.lower.outline import outline
from fxvae.pipeline import PartitionedProgram
from fxvae.runtime.sync.recovery import schedule_of
from fxvae.targets.bodies import bodies_of


class Store:
    """``kinds`` are the forms that graphs are compiled to, besides the portable one."""

    def __init__(self, root: Path, kinds: set[str]) -> None:
        self._root = root
        self._kinds = kinds
        self._bodies: dict[Hashable, Files] = {}

    def write(self, stem: str, traced: Traced, rank: int) -> tuple[Files, list[Files]]:
        """The files of a rank's program, and those of each body that it calls."""
        planned, bodies = traced.planned, []
        module = outline(planned.lower(rank, GROUP_ALIAS), channels_last=False)
        for _, body, inputs in bodies_of(module, traced.inputs, channels_last=False):
            if (key := (rank, graph_key(body, inputs))) not in self._bodies:
                name = f"bodies/{len(self._bodies)}"
                write_portable(self._path(f"{name}.pt2"), body, ())
                self._bodies[key] = self._compile(name, planned, inputs, rank)
            bodies.append(self._bodies[key])
        write_portable(self._path(f"{stem}.pt2"), module, schedule_of(planned.plan, rank))
        if bodies:
            return {"portable": f"{stem}.pt2"}, bodies
        return self._compile(stem, planned, traced.inputs, rank), bodies

    def _path(self, name: str) -> Path:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return self._root / name

    def _compile(
        self, stem: str, planned: PartitionedProgram, inputs: Sequence[Tensor], rank: int
    ) -> Files:
        """Going on from the portable file also proves that it can be read."""
        size, device = planned.plan.grid.size, planned.plan.program.device
        files = {"portable": f"{stem}.pt2"}
        portable = Portable(self._path(files["portable"]).read_bytes())
        module = portable.module(
            GROUP_ALIAS, lambda t: device if t == device.type else torch.device(t)
        )
        if "inductor" in self._kinds:
            files["inductor"] = f"{stem}.aoti.pt2"
            settings = planned.options.compiler_options
            packages.write_package(
                self._path(files["inductor"]), module, inputs, settings, rank, size
            )
        if "air" in self._kinds:
            from fxvae.aot.air import write_air

            files["air"] = f"{stem}.air"
            write_air(self._path(files["air"]), portable, inputs, device.type, rank, size)
        return files
