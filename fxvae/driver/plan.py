"""Takes one of Dynamo's graphs through all stages of the compiler. Every entry point uses this.

capture → simplify → partition → optimize → verify → emit one rank → fit in memory → Winograd →
outline → compile

``fxvae.driver.passes`` lists the passes within those stages.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxvae.capture.results import Results, Sharing
from fxvae.capture.trace import DynamoGraph
from fxvae.driver.compile import PartitionedProgram, Role, fullest_rank, plan_for_device
from fxvae.errors import OptionError
from fxvae.ir.program import Program
from fxvae.options import Options
from fxvae.partition.input_layouts import input_shardings
from fxvae.partition.registry import has_rule
from fxvae.partition.split_dims import with_dims_for
from fxvae.partition.tiling.overlapped_tiles import with_overlapped_tiles
from fxvae.support.progress import announce


def partition(
    dynamo_graph: DynamoGraph,
    args: Sequence[Any],
    world_size: int,
    options: Options,
    sharing: Sharing | None = None,
    *,
    is_report: bool = False,
) -> PartitionedProgram:
    """Plan a call of ``dynamo_graph`` with ``args``. It needs no process group, and reads no data.

    By default the results share as much memory as the options allow. A report on meta tensors is
    for a CPU if the option ``hardware`` says so.
    """
    options.check_grid(world_size)
    _check_options_suit(dynamo_graph, options)
    announce("tracing")
    sharing = sharing or possible_sharing(dynamo_graph, world_size, options)
    keeps_state = options.state == "sharded" and options.strategy == "exact"
    keeps_state &= not dynamo_graph.trains
    captured, results = dynamo_graph.capture(args, has_rule, sharing, keeps_state)
    options = with_dims_for(captured, options)
    if options.strategy == "overlap" and options.working_ranks(world_size) > 1:
        input_sharding, *_ = input_shardings(captured, world_size, options)
        captured = with_overlapped_tiles(
            captured,
            input_sharding,
            options.margin,
            lambda shapes: dynamo_graph.capture(dynamo_graph.resized(args, shapes), has_rule)[0],
        )
    planned = plan_program(captured, results, world_size, options, is_report=is_report)
    role: Role = "op" if dynamo_graph.is_eager else "graph"
    return replace(planned, role=role, graph_break=dynamo_graph.graph_break)


def plan_program(
    captured: Program,
    results: Results,
    world_size: int,
    options: Options,
    *,
    is_report: bool = False,
) -> PartitionedProgram:
    """Like :func:`partition`, for a program that is already captured."""
    announce("planning")
    is_for_cpu = is_report and captured.device.type == "meta" and options.hardware == "cpu"
    device = torch.device("cpu") if is_for_cpu else captured.device
    planned = plan_for_device(captured, results, world_size, options, device)
    if options.memory_limit:  # Every rank tries the fullest one, so that most refusals come early.
        planned.peak_memory(fullest_rank(planned.plan)[0])
    return planned


def possible_sharing(dynamo_graph: DynamoGraph, world_size: int, options: Options) -> Sharing:
    """Return how much memory the results of a call can share under these options."""
    if options.output != "all" or options.strategy == "overlap":
        return Sharing.NONE  # Each result is sharded or cropped by its own shape.
    if options.inputs == "broadcast" and world_size > 1 and not dynamo_graph.graph_break:
        return Sharing.AMONG_RESULTS
    return Sharing.ALL


def _check_options_suit(dynamo_graph: DynamoGraph, options: Options) -> None:
    is_overlap = options.strategy == "overlap"
    # The code between two graphs expects exact, replicated tensors.
    if dynamo_graph.graph_break and (is_overlap or options.output != "all"):
        option = 'strategy="overlap"' if is_overlap else f'output="{options.output}"'
        other_way = "" if is_overlap else ' fxvae.parallelize(..., state="sharded") allows breaks.'
        raise OptionError(
            f"{option} needs an unbroken graph, but torch.compile broke it: "
            f"{dynamo_graph.graph_break}. Remove the break, or leave that option out.{other_way}"
        )
    if dynamo_graph.trains and options.memory_limit:
        raise OptionError(
            "memory_limit is for inference, and this call records gradients. Make it under "
            "torch.no_grad(). To train in less memory, use gradient checkpointing."
        )
