"""Turns a captured graph into an executable for this process's place in a group."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from fxvae.chunking.bands.script import Step
from fxvae.cost.memory import memory_over_time
from fxvae.driver.compile import compile_rank
from fxvae.driver.fit import fit_graph, may_need_script
from fxvae.driver.partitioned import CapturedGraph, PartitionedProgram
from fxvae.driver.plan import lower_rank, plan_graph, prepared_at_most
from fxvae.driver.scripts import plan_script, script_peak, unlike_ranks
from fxvae.ir.digest import digest, plan_digest, program_digest
from fxvae.ir.fingerprint import fingerprints
from fxvae.ir.metadata import type_of
from fxvae.ir.plan import Plan
from fxvae.ir.program import Program
from fxvae.ir.types import body_format
from fxvae.options import Options
from fxvae.report.summary import GraphFacts, warn_of_plan
from fxvae.runtime.autograd import Backward, trainable
from fxvae.runtime.executable import Executable
from fxvae.runtime.free_memory import has_room, require_room
from fxvae.runtime.graphs.device_graph import DeviceGraph
from fxvae.runtime.graphs.policy import impurity
from fxvae.runtime.graphs.pool import copies_of
from fxvae.runtime.rng import Generators
from fxvae.runtime.scripts import ScriptRunner, parts_of
from fxvae.runtime.sync.consistency import Facts
from fxvae.runtime.sync.groups import require_backend
from fxvae.runtime.sync.recovery import schedule_of
from fxvae.support.group_info import GroupInfo

E = TypeVar("E", bound=Executable)

#: Prepared weights are surely no larger than so many times the weights.
_MOST_PREPARED = 16

#: Each is called on a group's first rank with every plan that is about to be compiled.
plan_listeners: set[Callable[[PartitionedProgram], None]] = set()


@dataclass(frozen=True)
class Loaded(Executable):
    """An executable with the plan that it was made from."""

    planned: PartitionedProgram
    #: In a call that records gradients, where ``run`` also returns what this needs.
    backward: Backward | None = None

    @cached_property
    def summary(self) -> GraphFacts:
        return GraphFacts.of(self.planned)


class ControlledGroup(GroupInfo, ABC):
    """Ranks that make no calls of their own, and run what this process gives them.

    It has no process group to agree over, and this process gets the results of the first rank.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    @abstractmethod
    def load(self, graph: CapturedGraph, inputs: Sequence[Tensor]) -> Loaded:
        """Make a graph ready on all ranks. It is called from inside :meth:`call`."""

    @abstractmethod
    def call(
        self, find: Callable[[Sequence[Any]], E], inputs: Sequence[Any]
    ) -> tuple[E, Sequence[Tensor], int]:
        """Run ``find(inputs)``. Return it, its outputs, and a number that is this call's alone."""

    @abstractmethod
    def free_memory(self) -> float:
        """Return the least that any rank has free."""

    @abstractmethod
    def copy_state(self, state: Sequence[Tensor]) -> list[Tensor]:
        """Have all ranks copy their shards of some state. It is called from inside :meth:`call`."""

    def check_state(self) -> None:
        """Raise if the ranks no longer hold the shards that earlier calls have left there."""


def load(graph: CapturedGraph, group: GroupInfo, inputs: Sequence[Tensor]) -> Loaded:
    """Plan a graph, and compile it for a call like this one. Donated inputs may be left out."""
    is_controlled = isinstance(group, ControlledGroup)
    # The chunks of a clip have been fitted together.
    if graph.role in ("graph", "op") and may_need_script(graph.program, graph.options):
        if is_controlled:
            planned = plan_graph(
                replace(graph, options=for_group(graph.options, group)), group.size
            )
        else:
            planned = plan_aloud(graph, group)
        if (planned := fit_graph(planned)).script:
            return load_script([planned], group, inputs)
        if not is_controlled:
            return compile_part(planned, group, inputs)
        graph = replace(graph, options=planned.options)
    if isinstance(group, ControlledGroup):
        return group.load(graph, inputs)
    return compile_part(plan_aloud(graph, group), group, inputs)


def for_group(options: Options, group: GroupInfo) -> Options:
    """Return the options that a group's programs are planned under."""
    return replace(options, output="first") if isinstance(group, ControlledGroup) else options


def load_script(
    plans: Sequence[PartitionedProgram], group: GroupInfo, inputs: Sequence[Tensor]
) -> Loaded:
    """Compile each distinct step of the script that the first of some plans has."""
    first, parts = plans[0], dict[int, Loaded]()
    planned = first.script
    assert planned
    options, program = planned.plans[0].options, first.captured
    if isinstance(group, ControlledGroup):
        # It plans each step once more, as it alone knows which ops its workers can run.
        def plan(graph: CapturedGraph, step: Step) -> PartitionedProgram:
            part = group.load(graph, parts_of(inputs, step.given))
            parts[id(part.planned)] = part
            return part.planned

        planned = plan_script(planned.script, plans, options, plan, planned.prepared)
        ranks = unlike_ranks(planned.plans)
    else:
        ranks = [group.rank]
        if options.memory_limit == "auto" and not first.results.trains:
            _require_room(first, script_peak(planned, group.rank), group.size)
        for step, each in zip(planned.script.steps, planned.plans, strict=True):
            if id(each) not in parts:
                parts[id(each)] = compile_part(each, group, parts_of(inputs, step.given))
    steps, distinct = [parts[id(each)] for each in planned.plans], parts.values()
    return Loaded(
        run=ScriptRunner(planned, [step.run for step in steps], group.rank),
        device=program.device,
        facts={name: digest(step.facts[name] for step in steps) for name in steps[0].facts},
        schedule=[exchange for step in steps for exchange in step.schedule],
        generators=generators_of(program),
        nodes=sum(part.nodes for part in distinct),
        sharded=planned.sharded.keys(),
        is_pure=all(part.is_pure for part in distinct),
        peak=lambda: max(script_peak(planned, rank) for rank in ranks),
        planned=first.with_script(planned),
        backward=trainable(first, group)[1] if first.results.trains else None,
    )


def plan_aloud(graph: CapturedGraph, group: GroupInfo) -> PartitionedProgram:
    """Plan a graph, give the plan's warnings, and tell the listeners."""
    planned = plan_graph(graph, group.size)
    warn_of_plan(planned)
    if group.rank == 0:
        for listener in plan_listeners:
            listener(planned)
    return planned


def compile_part(planned: PartitionedProgram, group: GroupInfo, inputs: Sequence[Tensor]) -> Loaded:
    """Lower and compile this rank's part of a plan. Donated inputs may be left out."""
    plan, program = planned.plan, planned.plan.program
    if plan.collectives:
        require_backend(group, program.device)
    peak = peak_of(plan, [group.rank])
    if planned.options.memory_limit == "auto" and not planned.results.trains:
        _require_room(planned, peak(), group.size)
    if planned.results.trains:
        module, backward = trainable(planned, group)
    else:
        module, backward = lower_rank(planned, group.rank, group.name), None
    channels_last = planned.decisions.target.channels_last
    state = (plan.given[node].on(group.rank) for node in program.inputs[len(inputs) :])
    inputs = [*inputs, *(type_.empty(body_format(type_.ndim, channels_last)) for type_ in state)]
    graph = None if planned.results.trains else _device_graph(planned, module, group)
    # A device graph and a backward graph know only torch's collectives.
    may_be_local = planned.decisions.target.uses_mesh and not (graph or backward)
    return Loaded(
        run=compile_rank(planned, module, inputs, graph.around if graph else lambda run: run),
        device=program.device,
        facts=_facts(planned) if group.size > 1 else {},
        schedule=schedule_of(plan, group.rank, may_be_local),
        generators=generators_of(program),
        nodes=len(program.graph.nodes),
        sharded=plan.shard_specs.keys(),
        is_pure=not impurity(program.graph),
        peak=peak,
        device_graphs=[graph] if graph else [],
        planned=planned,
        backward=backward,
    )


def copy_state(group: GroupInfo, state: Sequence[Tensor]) -> list[Tensor]:
    """Return copies of what chunks have returned, which serve wherever the originals do."""
    return (
        group.copy_state(state) if isinstance(group, ControlledGroup) else copies_of(state, group)
    )


def generators_of(program: Program) -> Generators | None:
    held = [c for c in program.constants.values() if isinstance(c, torch.Generator)]
    return Generators(program.device, held) if program.is_random else None


def peak_of(plan: Plan, ranks: Sequence[int]) -> Callable[[], int]:
    """Return a function that works out ``Executable.peak`` once, if it is ever asked."""
    return cache(lambda: max(max(memory_over_time(plan, rank), default=0) for rank in ranks))


def _require_room(planned: PartitionedProgram, activations: int, ranks: int) -> None:
    """Raise before compiling, as that already makes the prepared weights."""
    program = planned.plan.program
    weights = sum(type_of(x).nbytes for x in map(program.inputs.__getitem__, program.weights))
    if not has_room(activations + _MOST_PREPARED * weights, program.device, ranks):
        prepared = sum(prepared_at_most(program, planned.decisions).values())
        require_room(activations + prepared, program.device, ranks)


def _device_graph(
    planned: PartitionedProgram, module: fx.GraphModule, group: GroupInfo
) -> DeviceGraph | None:
    program = planned.plan.program
    return DeviceGraph.of(
        module.graph,
        planned.options,
        group,
        program.device,
        program.weights,
        len(program.outputs),
        planned.decisions.target,
    )


def _facts(planned: PartitionedProgram) -> Facts:
    program = planned.captured
    constants = fingerprints([c for c in program.constants.values() if isinstance(c, Tensor)])
    return {
        "the traced ops and their arguments": digest([program_digest(program), constants]),
        "the plan": plan_digest(planned.plan),
    }
