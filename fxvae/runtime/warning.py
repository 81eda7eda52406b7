"""The warnings about one graph's plan. Those about a whole call are in ``audit``."""

from __future__ import annotations

from fxvae.capture.trace import DynamoGraph
from fxvae.explanation import plan_warnings
from fxvae.pipeline import PartitionedProgram
from fxvae.runtime.audit import GraphFacts, note_graph
from fxvae.runtime.once import WARNED, warn_once


def warn_of_plan(planned: PartitionedProgram, warned: set[str] = WARNED) -> None:
    """Warn once of each op that makes all ranks repeat work, and of too large a tensor."""
    for subject, message in plan_warnings([planned.plan]).items():
        warn_once(subject, message, warned)


def warn_of_gathers(
    planned: PartitionedProgram, dynamo_graph: DynamoGraph, warned: set[str] = WARNED
) -> None:
    """For a graph that is planned each time it runs: warn of its plan, and of graph breaks."""
    warn_of_plan(planned, warned)
    if dynamo_graph.graph_break:
        note_graph(GraphFacts.of(planned, dynamo_graph.graph_break), warned)
