"""The function that Dynamo calls in place of its graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.trace import DynamoGraph
from fxvae.ir.digest import digest, plan_digest, program_digest
from fxvae.ir.fingerprint import fingerprints
from fxvae.ir.program import Program
from fxvae.options import Options
from fxvae.partition.registry import has_rule
from fxvae.pipeline import PartitionedProgram, partition, possible_sharing
from fxvae.runtime.audit import GraphFacts, note_graph, warn_of_plan
from fxvae.runtime.autograd import Backward, attach, trainable
from fxvae.runtime.dispatch import Dispatcher
from fxvae.runtime.executable import Executable
from fxvae.runtime.observation import record
from fxvae.runtime.rng import Generators
from fxvae.runtime.sync.consistency import Facts
from fxvae.runtime.sync.groups import find_group, require_backend
from fxvae.runtime.sync.recovery import schedule_of
from fxvae.support import progress
from fxvae.support._torch.dynamo import spare_a_recompile
from fxvae.support.group_info import GroupInfo
from fxvae.support.once import warn_once


@dataclass(frozen=True)
class _Planned(Executable):
    partition: PartitionedProgram
    audited: GraphFacts
    #: In a call that records gradients, where ``run`` also returns what this needs.
    backward: Backward | None


class CompiledFunction:
    """Plans and compiles one of Dynamo's graphs for each set of input shapes, and runs it.

    A plan needs fixed sizes. They are fixed here and not by Dynamo's guards, so a graph that Dynamo
    has made symbolic needs no new Dynamo trace for a new size. It is still captured and planned
    again. ``hints`` are warnings by subject, to give if several ranks run the graph.
    """

    def __init__(
        self, dynamo_graph: DynamoGraph, options: Options, hints: Mapping[str, str]
    ) -> None:
        self._hints = hints
        self._dynamo_graph = dynamo_graph
        self._options = options
        self._dispatcher = Dispatcher[_Planned](
            options, dynamo_graph.weights, has_graph_break=bool(dynamo_graph.graph_break)
        )

    def __call__(self, *args: Any) -> list[Any]:
        group = find_group(self._options.group)
        key, inputs = self._dynamo_graph.signature(args), self._dynamo_graph.tensors(args)
        build, trace = partial(self._build, args, group), partial(self._trace, args, group)
        built, returned = self._dispatcher(group, key, inputs, build, trace)
        planned = built.partition
        record(planned)
        note_graph(built.audited)
        if built.backward is None:
            return planned.finish(inputs, returned)
        count = len(planned.plan.outputs)
        results, saved = returned[:count], returned[count + bool(built.schedule) :]
        return attach(self._dynamo_graph, planned, inputs, results, saved, built.backward)

    def _trace(self, args: Sequence[Any], group: GroupInfo) -> Program:
        sharing = possible_sharing(self._dynamo_graph, group.size, self._options)
        return self._dynamo_graph.capture(args, has_rule, sharing)[0]

    def _build(self, args: Sequence[Any], group: GroupInfo, inputs: Sequence[Tensor]) -> _Planned:
        spare_a_recompile()
        with progress.logged() if group.rank == 0 else nullcontext():
            planned = partition(self._dynamo_graph, args, group.size, self._options)
            if planned.plan.collectives:
                require_backend(group, planned.plan.program.device)
            self._report(planned, group)
            if self._dynamo_graph.trains:
                module, backward = trainable(self._dynamo_graph, planned, group)
            else:
                module, backward = planned.lower(group.rank, group.name), None
            run = planned.compile(module, inputs)
        program = planned.plan.program
        held = [c for c in program.constants.values() if isinstance(c, torch.Generator)]
        return _Planned(
            run=run,
            device=program.device,
            facts=_facts(planned) if group.size > 1 else {},
            schedule=schedule_of(planned.plan, group.rank),
            generators=Generators(program.device, held) if program.is_random else None,
            nodes=len(program.graph.nodes),
            partition=planned,
            audited=GraphFacts.of(planned, self._dynamo_graph.graph_break),
            backward=backward,
        )

    def _report(self, planned: PartitionedProgram, group: GroupInfo) -> None:
        warn_of_plan(planned)
        if group.size > 1:
            for subject, hint in self._hints.items():
                warn_once(subject, hint)
        if group.rank == 0 and (folder := os.environ.get("FXVAE_DEBUG_DIR")):
            from fxvae.debug.live import write_report

            write_report(folder, planned)


def _facts(planned: PartitionedProgram) -> Facts:
    program = planned.captured
    constants = fingerprints([c for c in program.constants.values() if isinstance(c, Tensor)])
    return {
        "the traced ops and their arguments": digest([program_digest(program), constants]),
        "the plan": plan_digest(planned.plan),
    }
