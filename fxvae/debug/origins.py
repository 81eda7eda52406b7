"""Traces the nodes and steps of every stage back to the captured nodes that they stand for."""

from __future__ import annotations

from torch import fx

from fxvae.driver.partitioned import PartitionedProgram
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Step
from fxvae.report.handover import Handover


class Origins:
    """For each captured node of one graph, by name: its simplified nodes and its plan's steps."""

    def __init__(self, planned: PartitionedProgram) -> None:
        self.planned = planned
        #: What the model computes, in order, ending with the output. Inputs are left out.
        self.captured = [node for node in planned.captured.graph.nodes if is_computed(node)]
        self.simplified: dict[str, list[fx.Node]] = {node.name: [] for node in self.captured}
        self.steps: dict[str, list[Step]] = {node.name: [] for node in self.captured}
        #: For each node of the simplified program, by name, the name of its origin.
        self.origin: dict[str, str] = {}
        for node in filter(is_computed, planned.plan.program.graph.nodes):
            self.origin[node.name] = info_of(node).captured or node.name
            self.simplified[self.origin[node.name]].append(node)
        for step in planned.plan.steps:
            self.steps[self.origin[step.node.name]].append(step)
        self._handovers: dict[int, Handover] = {}

    def handover(self, rank: int) -> Handover:
        if rank not in self._handovers:
            self._handovers[rank] = Handover.of(self.planned, rank)
        return self._handovers[rank]

    def result(self, captured: fx.Node) -> fx.Node | None:
        """Return the simplified node that has the value of ``captured``, if any does."""
        nodes = self.simplified[captured.name]
        is_same = nodes and info_of(nodes[-1]).type == info_of(captured).type
        return nodes[-1] if is_same else None

    def result_step(self, captured: fx.Node) -> Step | None:
        steps = self.steps[captured.name]
        return steps[-1] if steps and steps[-1].node is self.result(captured) else None

    def shard_names(self) -> dict[Buffer, str]:
        """Name each buffer that holds shards of a captured value after the first such value."""
        names: dict[Buffer, str] = {}
        for node in self.captured[:-1]:
            shards = step.shards if (step := self.result_step(node)) else ()
            for i, buffer in enumerate(shards):
                if buffer:
                    names.setdefault(buffer, f"{node.name}[{i}]" if len(shards) > 1 else node.name)
        return names


def is_computed(node: fx.Node) -> bool:
    return node.op in ("call_function", "output")
