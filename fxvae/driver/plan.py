"""Captures a call, plans it for all ranks, and lowers the part of one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxvae.capture.results import Sharing
from fxvae.capture.trace import DynamoGraph
from fxvae.cost.memory import memory_over_time
from fxvae.cost.winograd import Forms
from fxvae.cost.work import is_heavy
from fxvae.driver.partitioned import CapturedGraph, Decisions, PartitionedProgram, Role
from fxvae.driver.passes import build_passes
from fxvae.errors import OptionError
from fxvae.ir.program import Program
from fxvae.lower.emit import emit
from fxvae.lower.prologue import Prologue, recipe_sizes
from fxvae.lower.wide_attention import WideAttention, widening_dtypes
from fxvae.lower.winograd import Winograd
from fxvae.optimize.halo_format import HaloFormat
from fxvae.options import Options
from fxvae.partition.input_layouts import input_shardings
from fxvae.partition.registry import has_rule
from fxvae.partition.search import choose_plan
from fxvae.partition.split_dims import with_dims_for
from fxvae.partition.tiling.overlapped_tiles import with_overlapped_tiles
from fxvae.simplify.local_attention import find_local_attention
from fxvae.simplify.rewriter import copy_program
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.progress import announce
from fxvae.targets import choose_target

#: How much of a memory limit auto may give to prepared weights, even if that calls for more bands.
WEIGHTS_SHARE = 1 / 4
#: A part of a call with fewer layers is not worth a slow compiler.
_FEWEST_LAYERS = 8


def partition(
    dynamo_graph: DynamoGraph,
    args: Sequence[Any],
    world_size: int,
    options: Options,
    sharing: Sharing | None = None,
    *,
    is_report: bool = False,
) -> PartitionedProgram:
    """Capture and plan a call of ``dynamo_graph``. It needs no process group, and reads no data."""
    captured = capture_graph(dynamo_graph, args, world_size, options, sharing)
    return plan_graph(captured, world_size, is_report=is_report)


def capture_graph(
    dynamo_graph: DynamoGraph,
    args: Sequence[Any],
    world_size: int,
    options: Options,
    sharing: Sharing | None = None,
) -> CapturedGraph:
    """Record the program of a call. By default its results share all the memory that they can."""
    options.check_grid(world_size)
    _check_options_suit(dynamo_graph, options)
    announce("tracing")
    sharing = sharing or possible_sharing(dynamo_graph, world_size, options)
    keeps_state = options.state == "sharded" and options.strategy == "exact"
    keeps_state &= not dynamo_graph.records_gradients
    program, results = dynamo_graph.capture(args, has_rule, sharing, keeps_state)
    program = find_local_attention(program)
    options = with_dims_for(program, options)
    if options.strategy == "overlap" and options.working_ranks(world_size) > 1:
        input_sharding, *_ = input_shardings(program, world_size, options)
        program = with_overlapped_tiles(
            program,
            input_sharding,
            options.margin,
            lambda shapes: dynamo_graph.capture(dynamo_graph.resized(args, shapes), has_rule)[0],
        )
    role: Role = "op" if dynamo_graph.is_eager else "graph"
    return CapturedGraph(program, options, results, role, dynamo_graph.graph_break)


def plan_graph(
    graph: CapturedGraph, world_size: int, *, is_report: bool = False
) -> PartitionedProgram:
    """Plan a program for all ranks. A report on meta tensors is for the option ``hardware``."""
    announce("planning")
    device = graph.program.device
    if is_report and device.type == "meta" and graph.options.hardware == "cpu":
        device = torch.device("cpu")
    return plan_for_device(graph, world_size, device)


def lower_rank(
    planned: PartitionedProgram, rank: int, group_name: str = "", device: torch.device | None = None
) -> fx.GraphModule:
    """Return the graph that a rank runs, with its bodies marked."""
    decisions = planned.decisions
    passes = build_passes(
        planned.options,
        planned.results.trains,
        winograd=decisions.winograd,
        wide_attention=decisions.wide_attention,
    )
    return passes.lower(emit(planned.plan, rank, group_name, device))


def possible_sharing(dynamo_graph: DynamoGraph, world_size: int, options: Options) -> Sharing:
    """Return how much memory the results of a call can share under these options."""
    if options.output != "all" or options.strategy == "overlap":
        return Sharing.NONE  # Each result is sharded or cropped by its own shape.
    if options.inputs == "broadcast" and world_size > 1 and not dynamo_graph.graph_break:
        return Sharing.AMONG_RESULTS
    return Sharing.ALL


def prepared_at_most(program: Program, decisions: Decisions) -> dict[Hashable, int]:
    """Return the bytes of each weight that a rank may prepare, without lowering any rank."""
    if not decisions.prepares_weights:
        return {}
    if decisions.winograd:
        decisions.winograd.rewrite((program := copy_program(program)).graph)
    channels_last = decisions.target.channels_last
    return recipe_sizes(
        Prologue(program.graph, program.constants, program.weights, channels_last).recipes
    )


def plan_for_device(
    graph: CapturedGraph, world_size: int, device: torch.device
) -> PartitionedProgram:
    """Plan a program for all ranks. Whether it meets its limit is for ``fit`` to see."""
    captured, options, results = graph.program, graph.options, graph.results
    target = choose_target(options, device)
    if target.compiles_slowly and _is_small_part(graph):
        target = choose_target(options.op_by_op(), device)
    queries = options.hardware_for(captured.device.type).queries_at_once
    # Ascend's kernel would take the mask of a group of frames only at full size.
    queries *= 0 if captured.device.type == "npu" else options.working_ranks(world_size)
    is_cpu = device.type == "cpu" and options.hardware != "accelerator"
    halos = HaloFormat(options.exchange == "all_gather", not is_cpu) if target.copies_bits else None
    passes = build_passes(options, results.trains, fewest_queries=int(queries), halo_format=halos)
    with torch.no_grad(), without_autocast():
        program = passes.simplify(captured)
        if target.channels_last:
            program = _with_state_channels_last(program)
        chosen = options.for_partitioning(world_size)
        plan = passes.finish(choose_plan(program, world_size, chosen, passes.optimize))
    prepares = target.prepares_weights and options.weight_cache != "off" and not results.trains
    decisions = Decisions(device, target, prepares)
    planned = PartitionedProgram(
        plan, decisions, captured, options, results, graph.role, graph.graph_break
    )
    return _with_wide_attention(_with_winograd(planned))


def forms_for(options: Options, decisions: Decisions) -> Forms:
    """Return what chooses the algorithm of each convolution."""
    target, is_cpu = decisions.target, decisions.device.type == "cpu"
    return Forms(
        is_forced=options.convolution == "winograd",
        has_kernel=is_cpu and target.has_winograd_kernel and decisions.prepares_weights,
        sees_frames=set(options.split_dims) <= {-2, -1},
        compiler=target.name,
        measured=options.choices.forms,
        is_fused=target.fuses_in_order,
    )


def _is_small_part(graph: CapturedGraph) -> bool:
    """Whether a graph is one of a call's many, and has few layers. All ranks find the same."""
    is_part = graph.graph_break or graph.role not in ("graph", "chunk")
    return bool(is_part) and sum(map(is_heavy, graph.program.graph.nodes)) < _FEWEST_LAYERS


def _with_winograd(direct: PartitionedProgram) -> PartitionedProgram:
    """Give convolutions a Winograd form where that is asked for, or pays and fits the limit."""
    options, program, decisions = direct.options, direct.plan.program, direct.decisions
    if options.convolution == "direct" or not options.optimize or direct.results.trains:
        return direct
    forms = forms_for(options, decisions)
    if not (forms.is_forced or forms.has_kernel or forms.measured):
        return direct
    winograd = Winograd(forms, program.weights)
    decisions = replace(
        decisions, winograd=winograd, winograd_layers=winograd.layers(program.graph)
    )
    if forms.is_forced or not options.byte_limit or not decisions.winograd_layers:
        return replace(direct, decisions=decisions)

    # Subtract the prepared weights from the limit before fitting the activations. Without them,
    # Winograd is slower than direct.
    reserved, limit = sum(prepared_at_most(program, decisions).values()), options.byte_limit
    plan = direct.plan
    peak = max(max(memory_over_time(plan, rank)) for rank in range(plan.grid.size))
    if reserved <= max(limit - peak, WEIGHTS_SHARE * limit):
        return replace(direct, decisions=replace(decisions, reserved=reserved))
    return direct


def _with_wide_attention(planned: PartitionedProgram) -> PartitionedProgram:
    """Compute wide heads by matrix products, where the device and the target have what it takes."""
    options, decisions = planned.options, planned.decisions
    if not decisions.target.fuses_in_order or not options.optimize or planned.results.trains:
        return planned
    if not (dtypes := widening_dtypes(decisions.device)):
        return planned
    limit = options.byte_limit
    prepared = sum(prepared_at_most(planned.plan.program, decisions).values()) if limit else 0
    attention = WideAttention(decisions.device, dtypes, limit, prepared)
    return replace(planned, decisions=replace(decisions, wide_attention=attention))


def _with_state_channels_last(program: Program) -> Program:
    """Lay out the sharded outputs as convolutions want them. Only graphs ever see those."""
    orders = (
        (0, *range(2, len(order)), 1)
        if index in program.sharded_outputs and len(order) in (4, 5)
        else order
        for index, order in enumerate(program.dim_orders)
    )
    return replace(program, dim_orders=tuple(orders)) if program.sharded_outputs else program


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
    if dynamo_graph.trains and options.byte_limit:
        raise OptionError(
            "memory_limit is for inference, and this call records gradients. Make it under "
            "torch.no_grad(). To train in less memory, use gradient checkpointing."
        )
