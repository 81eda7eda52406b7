"""Plans and simulated runs for any number of ranks, from one process with no process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.api.offline import skip, visit_graphs
from fxvae.capture.trace import DynamoGraph
from fxvae.explanation import Explanation
from fxvae.options import Options
from fxvae.pipeline import PartitionedProgram, partition
from fxvae.runtime.audit import warn_of_gathers
from fxvae.runtime.autograd import attach, training_graphs
from fxvae.runtime.rng import Generators
from fxvae.runtime.simulator import run_in_lockstep, with_simulated_collectives
from fxvae.support.group_info import GroupInfo


def explain(fn: Callable[..., Any], *args: Any, world_size: int, **options: Any) -> Explanation:
    """Plan ``fn(*args)`` for ``world_size`` ranks, and say what each would do.

    The tensors may be on the meta device. Nothing is computed, except that on real tensors the part
    of ``fn`` before a graph break runs, as what follows may depend on its values.
    """
    parsed = Options.for_ranks(options, world_size)
    partitions = []

    def visit(dynamo_graph: DynamoGraph, values: Sequence[Any]) -> list[Any]:
        partitions.append(planned := partition(dynamo_graph, values, world_size, parsed))
        if parsed.memory_limit:  # Any rank may refuse it.
            for rank in range(world_size):
                planned.peak_memory(rank)
        return skip(planned, dynamo_graph, values)

    visit_graphs(fn, args, visit, options=parsed)
    return Explanation(tuple(partitions))


def simulate(fn: Callable[..., Any], *args: Any, world_size: int, **options: Any) -> Any:
    """Run ``fn(*args)`` on ``world_size`` simulated ranks, and return what the first one gets.

    Here ``compiler="auto"`` means eager, since every rank's graph would be compiled in turn.
    Outside ``no_grad`` the result has a history, whose backward runs on those ranks too.
    """
    parsed = Options.for_ranks(options, world_size)
    if parsed.compiler == "auto":
        parsed = replace(parsed, compiler="eager")
    warned: set[str] = set()

    def visit(dynamo_graph: DynamoGraph, values: Sequence[Any]) -> list[Any]:
        planned, inputs = (
            partition(dynamo_graph, values, world_size, parsed),
            dynamo_graph.tensors(values),
        )
        warn_of_gathers(planned, dynamo_graph, warned)
        if not dynamo_graph.trains:
            return planned.finish(inputs, run_simulated(planned, inputs)[0])
        backward = partial(
            _simulate_backward,
            dynamo_graph,
            planned,
            Generators(planned.plan.program.device).state(),
        )
        results = run_simulated(planned, inputs)[0][: len(planned.plan.outputs)]
        return attach(dynamo_graph, planned, inputs, results, inputs, backward)

    trains = torch.is_grad_enabled() and not parsed.memory_limit and parsed.output == "all"
    return visit_graphs(fn, args, visit, options=parsed, grad=trains)


def run_simulated(planned: PartitionedProgram, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """What the graph of each rank returns."""
    ranks = range(planned.plan.grid.size)
    return _run(planned, [planned.lower(rank, "") for rank in ranks], [inputs] * len(ranks))


def _run(
    planned: PartitionedProgram,
    modules: Sequence[fx.GraphModule],
    inputs: Sequence[Sequence[Tensor]],
) -> list[Sequence[Tensor]]:
    ranks = [
        partial(planned.compile(with_simulated_collectives(module), own), *own)
        for module, own in zip(modules, inputs, strict=True)
    ]
    return run_in_lockstep(ranks, planned.plan.program.device, planned.options.timeout)


def _simulate_backward(
    dynamo_graph: DynamoGraph,
    planned: PartitionedProgram,
    random_state: list[str],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Forward runs again here, so that a caller who only forgot ``no_grad`` pays nothing."""
    plan, size = planned.plan, planned.plan.grid.size
    adjoints = [
        training_graphs(dynamo_graph, planned, GroupInfo(None, rank, size)) for rank in range(size)
    ]
    with Generators(plan.program.device).replaying(random_state):
        returned = _run(planned, [each.forward for each in adjoints], [inputs] * size)
    first_saved = len(plan.outputs) + bool(plan.collectives)
    given = [[*own[first_saved:], *(seed.contiguous() for seed in seeds)] for own in returned]
    return _run(planned, [each.backward for each in adjoints], given)[0]
