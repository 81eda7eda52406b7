"""Sums up a plan in the few facts from which a call's warnings follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxvae.cost.work import traffic, unsplit_work
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import op_name
from fxvae.ir.plan import Plan, Rewrite
from fxvae.partition.input_layouts import input_shardings
from fxvae.support.once import WARNED, warn_once


@dataclass(frozen=True)
class GraphFacts:
    """What an audit needs to know of a graph. It is computed once for each plan."""

    #: Why it is only part of the compiled function, if it is.
    graph_break: str | None
    #: Whether the options ask several ranks to share it, and whether they do.
    should_split: bool
    is_split: bool
    #: Whether ``split_dims`` names a dim that one of its inputs has.
    has_cut_input: bool
    work: int
    #: What each rank receives of its results, in bytes.
    gathered: tuple[int, ...]
    largest_input: str

    @staticmethod
    def of(planned: PartitionedProgram) -> GraphFacts:
        plan, options = planned.plan, planned.options
        inputs = zip(plan.program.inputs, plan.program.activations, strict=True)
        types = [type_of(node) for node, is_data in inputs if is_data]
        cuts, *_ = input_shardings(plan.program, plan.grid.size, options)
        return GraphFacts(
            planned.graph_break,
            options.working_ranks(plan.grid.size) > 1 and options.max_ranks != "auto",
            is_split(plan),
            any(not cuts.layout(type_of(x)).is_replicated for x in cuts.activations),
            unsplit_work(plan.program),
            # What is kept moves only to be cut again, and what is returned is due anyway.
            output_traffic(plan) if options.state == "whole" or _writes_whole(plan) else (),
            str(max(types, key=lambda type_: type_.numel, default="none")),
        )


def _writes_whole(plan: Plan) -> bool:
    """Whether a graph writes to an input that every rank holds all of."""
    return not plan.program.sharded_inputs.keys() >= set(plan.program.mutated)


def warn_of_plan(planned: PartitionedProgram, warned: set[str] = WARNED) -> None:
    """Warn once of each op that makes all ranks repeat work."""
    for subject, message in plan_warnings([planned.plan]).items():
        warn_once(subject, message, warned)


def plan_warnings(plans: Sequence[Plan]) -> dict[str, str]:
    """Return a warning for each op that falls back to a gather, by the op's name."""
    steps = [step for plan in plans for step in plan.steps]
    found: dict[str, str] = {}
    for step in steps:
        if step.rewrite is Rewrite.FALLBACK:
            found.setdefault(op_name(step.node), step.reason)
    return found


def output_traffic(plan: Plan) -> tuple[int, ...]:
    """Return the bytes that each rank receives when the plan's results are gathered."""
    return tuple(traffic(plan.steps[-1], rank) for rank in range(plan.grid.size))


def is_split(plan: Plan) -> bool:
    """Return whether several ranks share the work on some tensor."""
    # Ranks share a reduction or a tile even though each ends up with all of the result.
    return any(
        step.rewrite in (Rewrite.STATISTICS, Rewrite.TILE_PARALLEL)
        or not all(layout.is_replicated for layout in step.layouts)
        for step in plan.steps
    )


def is_mostly_split(graphs: Sequence[tuple[bool, int]]) -> bool:
    """Return whether split graphs do at least half of the work. Each is (is split, work)."""
    shared = [work for is_shared, work in graphs if is_shared]
    return bool(shared) and 2 * sum(shared) >= sum(work for _, work in graphs)
