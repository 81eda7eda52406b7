"""Reports what a rank's compiler is given, and which pieces of that share their code."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx

from fxvae.driver.compile import PartitionedProgram
from fxvae.ir.digest import digest
from fxvae.ir.metadata import annotate, info_of, type_of
from fxvae.ir.types import TensorType
from fxvae.lower.outline import outline
from fxvae.support.trees import map_leaves


@dataclass(frozen=True)
class Handover:
    """One rank's graph, in bands and Winograd forms, and with prepared weights as inputs."""

    graph: fx.Graph
    prepared: Sequence[fx.Node]
    #: The name of the code that runs each node, unless that is a library's.
    kernels: Mapping[fx.Node, str]
    #: How often a call runs each.
    launches: Counter[str]

    @staticmethod
    def of(planned: PartitionedProgram, rank: int) -> Handover:
        """Lower a rank's graph as a real call would, and compile nothing."""
        module, recipes = planned.for_compiler(rank)
        inputs = module.graph.find_nodes(op="placeholder")
        kernels: dict[fx.Node, str] = {}
        launches: list[str] = []
        if planned.is_generic:
            _move(module.graph, planned.device)
            kernels, launches = _fusions(module)
        elif planned.compiler != "eager":
            kernels, launches = _bodies(module, planned.compiler == "inductor")
        return Handover(
            module.graph, inputs[len(inputs) - len(recipes) :], kernels, Counter(launches)
        )

    def kernels_of(self, name: str) -> list[str]:
        """The kernels that help to compute the program's node of this name."""
        return list(dict.fromkeys(filter(None, map(self.kernels.get, self._parts.get(name, ())))))

    def prepared_for(self, name: str) -> int:
        """The bytes of the prepared weights that it reads."""
        read = {x for node in self._parts.get(name, ()) for x in node.all_input_nodes}
        return sum(type_of(x).nbytes for x in read.intersection(self.prepared))

    @cached_property
    def _parts(self) -> dict[str, list[fx.Node]]:
        parts = defaultdict(list)
        for node in self.graph.nodes:
            parts[info_of(node).origin].append(node)
        return parts


def _move(graph: fx.Graph, device: torch.device) -> None:
    """A report on meta tensors may be for a CPU, whose kernels are not an accelerator's."""

    def moved(x: Any) -> Any:
        if isinstance(x, torch.device) and x.type == "meta":
            return device
        return x.on(device.type) if isinstance(x, TensorType) and x.device.type == "meta" else x

    for node in graph.nodes:
        node.kwargs = map_leaves(moved, dict(node.kwargs))
        annotate(node, type=map_leaves(moved, info_of(node).type))


def _fusions(module: fx.GraphModule) -> tuple[dict[fx.Node, str], list[str]]:
    """A kernel is named after its contents, so it has one name on all ranks and at all sizes."""
    from fxvae.targets.schedule import predicted_schedule

    schedule = predicted_schedule(module)
    names = {id(kernel): f"kernel {digest([repr(kernel)])[:6]}" for kernel, _ in schedule.launches}
    fused = (node for node in module.graph.nodes if node.name in schedule.kernels)
    kernels = {node: names[id(schedule.kernels[node.name])] for node in fused}
    return kernels, [names[id(kernel)] for kernel, _ in schedule.launches]


def _bodies(module: fx.GraphModule, channels_last: bool) -> tuple[dict[fx.Node, str], list[str]]:
    """At fixed sizes, frames and bands that are equal share a body."""
    calls = [
        node for node in outline(module, channels_last).graph.nodes if node.op == "call_module"
    ]
    numbers = {name: n for n, name in enumerate(dict.fromkeys(call.target for call in calls))}
    names = {info_of(call).body: f"body {numbers[call.target]}" for call in calls}
    kernels = {x: names[body] for x in module.graph.nodes if (body := info_of(x).body) in names}
    return kernels, [f"body {numbers[call.target]}" for call in calls]
