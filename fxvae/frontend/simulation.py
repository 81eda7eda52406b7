"""Runs a call on ranks that are simulated in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from fxvae.capture.trace import DynamoGraph
from fxvae.driver.compile import compile_as_it_is, compile_rank
from fxvae.driver.fit import fit_graph
from fxvae.driver.partitioned import PartitionedProgram, PlannedScript
from fxvae.driver.plan import lower_rank
from fxvae.frontend.audit import note_graph
from fxvae.frontend.offline import OfflineRanks
from fxvae.frontend.replay import Replay
from fxvae.options import Options
from fxvae.report.summary import GraphFacts, warn_of_plan
from fxvae.runtime.autograd import attach, output_mask, training_graphs
from fxvae.runtime.choosing import partition_with_choices
from fxvae.runtime.dispatch import refuse_tangents
from fxvae.runtime.rng import keeping_random_state, random_state, set_random_state
from fxvae.runtime.scripts import Assembly, parts_of
from fxvae.runtime.simulator import run_in_lockstep, with_simulated_collectives
from fxvae.runtime.state import shards_of
from fxvae.support.group_info import GroupInfo
from fxvae.targets.target import Runner


class SimulatedRanks(OfflineRanks):
    """Ranks whose graphs run in lockstep. A call returns what the first of them gets."""

    def __init__(self, size: int, options: Options) -> None:
        super().__init__(size, options)
        self.warned = set()
        #: Each rank's graph of a chunk or a band that may run again, by the id of its plan.
        self._chunks: dict[int, list[Runner]] = {}

    def run(self, graph: DynamoGraph, values: Sequence[Any], options: Options) -> list[Any]:
        planned = fit_graph(partition_with_choices(graph, values, self.size, options))
        self.plans.append(planned)
        inputs = graph.tensors(values)
        refuse_tangents(inputs)
        if planned.graph_break and planned.role == "graph":
            note_graph(GraphFacts.of(planned))
        if not graph.trains:
            return self.finish(planned, inputs, self._outputs(planned, shards_of(inputs)))
        backward = partial(_backward, planned, random_state(planned.plan.program.device))
        results = self._outputs(planned, inputs)[: len(planned.plan.outputs)]
        # Later code may write to an argument of which autograd would have saved nothing.
        pairs = zip(inputs, planned.captured.activations, strict=True)
        saved = [x.detach().clone() if is_data else x for x, is_data in pairs]
        return attach(planned, inputs, results, saved, backward)

    def replay(self, replay: Replay, options: Options) -> Any:
        self.plans += (plans := replay.plan_for(self.size, options))
        refuse_tangents(replay.inputs)
        if script := plans[0].script:
            return replay.returning(self._play(script, replay.inputs)[0])
        outputs = replay.step_through(
            lambda n, given: self._outputs(plans[n], given), replay.inputs
        )
        return replay.returning(outputs)

    def run_all(self, planned: PartitionedProgram, inputs: Sequence[Any]) -> list[Sequence[Tensor]]:
        """Return each rank's outputs. A sharded input is a tuple of the shards of all ranks."""
        if planned.script:
            return self._play(planned.script, inputs)
        return self._run_plan(planned, inputs)

    def _play(self, planned: PlannedScript, inputs: Sequence[Any]) -> list[Sequence[Tensor]]:
        def run(number: int, read: list[Any]) -> list[Any]:
            given = parts_of(inputs, planned.script.steps[number].given)
            return list(zip(*self._run_plan(planned.plans[number], [*given, *read]), strict=True))

        results = [Assembly(planned.results, rank) for rank in range(self.size)]
        for part, pieces in planned.script.play({}, run):
            for own, piece in zip(results, pieces, strict=True):
                own.put(part, piece)
        return [own.tensors for own in results]

    def _run_plan(
        self, planned: PartitionedProgram, inputs: Sequence[Any]
    ) -> list[Sequence[Tensor]]:
        ranks = range(self.size)
        given = [[x[rank] if isinstance(x, tuple) else x for x in inputs] for rank in ranks]
        if (runners := self._chunks.get(id(planned))) is None:
            runners = _compiled(planned, (lower_rank(planned, rank) for rank in ranks), given)
            if planned.role in ("chunk", "delivery", "band"):
                self._chunks[id(planned)] = runners
        return _run(planned, runners, given)

    def _outputs(self, planned: PartitionedProgram, inputs: Sequence[Any]) -> list[Any]:
        """Return the first rank's outputs. One that stays sharded has the shards of all ranks."""
        if self.warned is not None:
            warn_of_plan(planned, self.warned)
        by_output = enumerate(zip(*self.run_all(planned, inputs), strict=True))
        # A rank may overwrite a chunk's state, and so needs its own even if that is replicated.
        plan = planned.plan
        apart = plan.program.sharded_outputs if planned.role == "chunk" else plan.shard_specs
        return [each if i in apart else each[0] for i, each in by_output]


def _compiled(
    planned: PartitionedProgram,
    modules: Iterable[fx.GraphModule],
    inputs: Sequence[Sequence[Tensor]],
    compile_: Callable[..., Runner] = compile_rank,
) -> list[Runner]:
    pairs = zip(map(with_simulated_collectives, modules), inputs, strict=True)
    return [compile_(planned, module, own) for module, own in pairs]


def _run(
    planned: PartitionedProgram, runners: Sequence[Runner], inputs: Sequence[Sequence[Tensor]]
) -> list[Sequence[Tensor]]:
    ranks = [partial(run, *own) for run, own in zip(runners, inputs, strict=True)]
    return run_in_lockstep(ranks, planned.plan.program.device, planned.options.timeout)


def _backward(
    planned: PartitionedProgram,
    state: tuple[Tensor, ...],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    seeded: list[int],
) -> tuple[Sequence[Tensor], list[int]]:
    """Run forward again and then backward. Saving nothing costs less if backward never comes."""
    plan, size = planned.plan, planned.plan.grid.size
    adjoints = [training_graphs(planned, GroupInfo(None, rank, size)) for rank in range(size)]
    with keeping_random_state(plan.program.device):
        set_random_state(plan.program.device, state)
        forwards = _compiled(planned, [each.forward for each in adjoints], [inputs] * size)
        returned = _run(planned, forwards, [inputs] * size)
    first_saved = len(plan.outputs) + bool(plan.collectives)
    given = [[*own[first_saved:], *seeds, output_mask(planned, seeded)] for own in returned]
    backwards = _compiled(planned, [each.backward for each in adjoints], given, compile_as_it_is)
    return _run(planned, backwards, given)[0], seeded
