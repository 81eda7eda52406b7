"""Writes the ranks' graphs into an artifact's folder. Equal bodies of a rank are stored once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fxvae.aot.manifest import GROUP_ALIAS, Files
from fxvae.aot.packages import write_package
from fxvae.aot.portable import write_portable
from fxvae.aot.reader import Portable
from fxvae.aot.tracing import TracedExample
from fxvae.ir.digest import graph_key
from fxvae.options import Options
from fxvae.support.group_info import GroupInfo
from fxvae.targets import choose_target
from fxvae.targets.whole_graph.bodies import bodies_of


class GraphStore:
    """Saves each graph in portable form, and also compiled if the options ask for that."""

    def __init__(self, root: Path, options: Options, device: torch.device) -> None:
        self._root, self._options, self._device = root, options, device
        self._bodies: dict[Hashable, Files] = {}
        #: The compiled form: "inductor", "air", or None.
        self.kind = _compiled_kind(options, device)

    def write(self, stem: str, traced: TracedExample, rank: int) -> tuple[Files, list[Files]]:
        """Save one rank's graph. Return its files, and those of each body that it calls."""
        group, bodies = GroupInfo(rank=rank, size=traced.plans[0].plan.grid.size), []
        module, schedule = traced.graph(rank)
        for _, body, inputs in bodies_of(module, traced.inputs, channels_last=False):
            if (key := (rank, graph_key(body, inputs))) not in self._bodies:
                name = f"bodies/{len(self._bodies)}"
                write_portable(self._root / f"{name}.pt2", body, ())
                self._bodies[key] = self._compile(name, inputs, group)
            bodies.append(self._bodies[key])
        write_portable(self._root / f"{stem}.pt2", module, schedule)
        if bodies:  # An entry graph runs op by op.
            return {"portable": f"{stem}.pt2"}, bodies
        return self._compile(stem, traced.inputs, group), bodies

    def _compile(self, stem: str, inputs: Sequence[Tensor], group: GroupInfo) -> Files:
        """Compile a graph from its saved portable file, which also proves that file readable."""
        files, device = {"portable": f"{stem}.pt2"}, self._device
        portable = Portable((self._root / files["portable"]).read_bytes())
        module = portable.module(
            GROUP_ALIAS, lambda t: device if t == device.type else torch.device(t)
        )
        if self.kind == "inductor":
            settings = choose_target(self._options, device).settings
            files["inductor"] = f"{stem}.aoti.pt2"
            write_package(self._root / files["inductor"], module, inputs, settings, group)
        elif self.kind == "air":
            from fxvae.aot.air import write_air

            files["air"] = f"{stem}.air"
            write_air(self._root / files["air"], portable, inputs, device.type, group)
        return files


def _compiled_kind(options: Options, device: torch.device) -> str | None:
    if options.compiler == "inductor":
        return "inductor"
    may_be_ascend = options.compiler != "auto" or device.type == "npu"
    if may_be_ascend and choose_target(options, device).name == "ascend_ge":
        from fxvae.aot.air import can_write_air

        return "air" if can_write_air() else None
    return None
