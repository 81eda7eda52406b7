"""Plans and simulated runs for any number of ranks, from one process with no process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.sharded import ShardedTensor, plain_tensor
from fxvae.capture.trace import DynamoGraph
from fxvae.driver.compile import compile_as_it_is, compile_rank, may_have_bands
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.driver.plan import lower_rank, partition
from fxvae.frontend.audit import warn_of_gathers
from fxvae.frontend.clips import Clips
from fxvae.frontend.methods import MethodWrapper
from fxvae.frontend.offline import skip_with_state, visit_graphs, with_state
from fxvae.frontend.replay import Traced, find_replay
from fxvae.options import Options
from fxvae.report.explanation import Explanation
from fxvae.runtime.autograd import attach, output_mask, training_graphs
from fxvae.runtime.chunked import plan_chunks
from fxvae.runtime.dispatch import refuse_tangents
from fxvae.runtime.rng import keeping_random_state, random_state, set_random_state
from fxvae.runtime.simulator import run_in_lockstep, with_simulated_collectives
from fxvae.runtime.state import State
from fxvae.support.group_info import GroupInfo
from fxvae.support.trees import map_tensors


def explain(fn: Callable[..., Any], *args: Any, world_size: int, **options: Any) -> Explanation:
    """Plan ``fn(*args)`` for ``world_size`` ranks, and report what each rank would do.

    Nothing is computed, with one exception: on real tensors, the part of ``fn`` before a graph
    break runs, because what follows may depend on its values.

    Args:
        fn: The function to plan, such as ``vae.decode``.
        args: Its arguments. They, and the weights, may be on the meta device.
        world_size: The number of ranks. No process group is needed.
        options: Those of the backend. docs/usage.md lists them.

    Example:
        >>> plan = fxvae.explain(vae.decode, torch.empty(1, 4, 128, 128), world_size=8)
        >>> print(plan)
        >>> max(plan.peak_memory)
    """
    parsed = Options.for_ranks(options, world_size)
    if isinstance(fn, MethodWrapper):
        return explain_method(fn.unsplit, fn.owner, args, world_size, parsed)
    return _explain(fn, args, world_size, parsed)


def explain_method(
    fn: Callable[..., Any], owner: Any, args: Sequence[Any], world_size: int, options: Options
) -> Explanation:
    """Plan a call of ``owner``'s method as ``parallelize`` would make it."""
    with torch.no_grad():
        way = find_replay(Clips(fn, owner, options), args, {}, is_report=True)
    if isinstance(way, Traced):
        return _explain(fn, args, world_size, options, way.remarks)
    return Explanation(plan_chunks(way.plan.chunks, world_size, options))


def _explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    world_size: int,
    parsed: Options,
    remarks: Sequence[str] = (),
) -> Explanation:
    partitions = []

    def step(graph: DynamoGraph, values: Sequence[Any], own: Options, state: State) -> list[Any]:
        planned = partition(graph, values, world_size, own, is_report=True)
        partitions.append(planned)
        return skip_with_state(planned, graph, values, state)

    visit = with_state(("planned", world_size), parsed, step)
    map_tensors(plain_tensor, visit_graphs(fn, args, visit, options=parsed))
    explanation = Explanation(tuple(partitions), remarks)
    if any(map(may_have_bands, partitions)):
        _ = explanation.peak_memory  # It lowers each rank, and any may find no bands that fit.
    return explanation


def simulate(fn: Callable[..., Any], *args: Any, world_size: int, **options: Any) -> Any:
    """Run ``fn(*args)`` on ranks that are simulated in this process.

    Args:
        fn: The function to run, such as ``vae.decode``.
        args: Its arguments.
        world_size: The number of ranks. No process group is needed.
        options: Those of the backend. ``compiler="auto"`` means eager here, because the graphs of
            all ranks would otherwise be compiled one after another.

    Returns:
        What the first rank would get. Outside ``no_grad`` it is differentiable, and its backward
        runs on simulated ranks too.

    Example:
        >>> split = fxvae.simulate(vae.decode, z, world_size=4).sample
        >>> torch.testing.assert_close(split, vae.decode(z).sample, atol=1e-4, rtol=0)
    """
    parsed = Options.for_ranks(options, world_size)
    if parsed.compiler == "auto":
        parsed = replace(parsed, compiler="eager")
    warned: set[str] = set()

    def step(graph: DynamoGraph, values: Sequence[Any], own: Options, state: State) -> list[Any]:
        planned = partition(graph, values, world_size, own)
        inputs = graph.tensors(values)
        refuse_tangents(inputs)
        warn_of_gathers(planned, warned)
        if not graph.trains:
            return finish_simulated(planned, inputs, run_simulated(planned, inputs), state)
        drawn = random_state(planned.plan.program.device)
        backward = partial(_simulate_backward, planned, drawn)
        results = run_simulated(planned, inputs)[0][: len(planned.plan.outputs)]
        # Later code may write to an argument of which autograd would have saved nothing.
        pairs = zip(inputs, planned.captured.activations, strict=True)
        saved = [x.detach().clone() if is_data else x for x, is_data in pairs]
        return attach(planned, inputs, results, saved, backward)

    trains = torch.is_grad_enabled() and not parsed.memory_limit and parsed.output == "all"
    visit = with_state(("simulated", world_size), parsed, step)
    return map_tensors(plain_tensor, visit_graphs(fn, args, visit, options=parsed, grad=trains))


def run_simulated(planned: PartitionedProgram, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """Run the graphs of all ranks in this process, and return each rank's outputs."""
    ranks = range(planned.plan.grid.size)
    given = [
        [x.shards.local[rank] if isinstance(x, ShardedTensor) else x for x in inputs]
        for rank in ranks
    ]
    return _run(planned, [lower_rank(planned, rank) for rank in ranks], given)


def finish_simulated(
    planned: PartitionedProgram,
    inputs: Sequence[Tensor],
    returned: Sequence[Sequence[Tensor]],
    state: State,
) -> list[Any]:
    """Return the first rank's results. One that stays sharded holds the shards of all ranks."""
    by_output = enumerate(zip(*returned, strict=True))
    outputs = [each if i in planned.plan.shard_specs else each[0] for i, each in by_output]
    return state.finish(planned, inputs, outputs, "")


def _run(
    planned: PartitionedProgram,
    modules: Sequence[fx.GraphModule],
    inputs: Sequence[Sequence[Tensor]],
    is_backward: bool = False,
) -> list[Sequence[Tensor]]:
    compile_ = partial(compile_as_it_is if is_backward else compile_rank, planned)
    ranks = [
        partial(compile_(with_simulated_collectives(module), own), *own)
        for module, own in zip(modules, inputs, strict=True)
    ]
    return run_in_lockstep(ranks, planned.plan.program.device, planned.options.timeout)


def _simulate_backward(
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
        returned = _run(planned, [each.forward for each in adjoints], [inputs] * size)
    first_saved = len(plan.outputs) + bool(plan.collectives)
    given = [[*own[first_saved:], *seeds, output_mask(planned, seeded)] for own in returned]
    return _run(planned, [each.backward for each in adjoints], given, is_backward=True)[0], seeded
