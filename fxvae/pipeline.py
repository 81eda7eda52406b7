"""Takes one of Dynamo's graphs through all stages of the compiler. Every entry point uses this.

capture → simplify → partition → optimize → verify → emit one rank → fit in memory → Winograd →
outline → compile

``fxvae.passes`` lists the passes within those stages.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxvae.capture.results import Results, Sharing
from fxvae.capture.trace import DynamoGraph
from fxvae.cost.memory import memory_at_nodes, memory_over_time
from fxvae.cost.winograd import Forms, is_measured_cpu
from fxvae.errors import MemoryLimitError, OptionError
from fxvae.ir.plan import Plan
from fxvae.ir.program import Program
from fxvae.ir.winograd import WEIGHTS, Layer
from fxvae.lower.bands import room_left
from fxvae.lower.emit import emit
from fxvae.lower.outline import outline
from fxvae.lower.prologue import Prologue, Recipe
from fxvae.lower.winograd import Winograd
from fxvae.options import Options
from fxvae.partition.input_layouts import input_shardings
from fxvae.partition.registry import has_rule
from fxvae.partition.search import choose_plan
from fxvae.partition.split_dims import with_dims_for
from fxvae.partition.tiling.overlapped_tiles import with_overlapped_tiles
from fxvae.passes import build_passes
from fxvae.simplify.rewriter import copy_program
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.progress import announce
from fxvae.support.units import in_bytes
from fxvae.targets import (
    Runner,
    choose_compiler,
    compile_for_every_size,
    compile_graph,
    load_kernels_for,
)
from fxvae.targets.bodies import compile_bodies
from fxvae.targets.cache import compile_once
from fxvae.targets.weight_cache import PreparedWeights, without_prepared

#: How much of a memory limit auto may give to prepared weights, even if that calls for more bands.
_WEIGHTS_SHARE = 1 / 4


class _Memory(NamedTuple):
    activations: int
    prepared: int


@dataclass(frozen=True)
class PartitionedProgram:
    """One of Dynamo's graphs at one shape, planned for all ranks."""

    #: The program before the algebraic rewrites. The plan has the one after.
    captured: Program
    plan: Plan
    options: Options
    results: Results
    #: The device whose compiler and convolutions are chosen.
    device: torch.device
    _memories: dict[int, _Memory] = field(default_factory=dict)

    def emit(
        self, rank: int, group_name: str, device: torch.device | None = None
    ) -> fx.GraphModule:
        """Write the rank's part of the plan as a graph, step by step."""
        return emit(self.plan, rank, group_name, device)

    def lower(
        self, rank: int, group_name: str, device: torch.device | None = None
    ) -> fx.GraphModule:
        """Return the graph that the rank runs: within the memory limit, and with bodies marked."""
        try:
            return self._lower(self.emit(rank, group_name, device))
        except MemoryLimitError:
            limit, smallest = self.options.memory_limit or 0, self._smallest_limit()
            raise MemoryLimitError(
                f"memory_limit={limit} ({in_bytes(limit)}) cannot be met at this size. The "
                f"smallest limit that can is {smallest} bytes ({in_bytes(smallest)}). Raise "
                "it, or use more ranks.",
                smallest,
            ) from None

    def _lower(self, module: fx.GraphModule) -> fx.GraphModule:
        passes = build_passes(
            self.options, self.results.trains, winograd=self._winograd, reserved=self._reserved
        )
        return passes.lower(module)

    @cached_property
    def winograd_layers(self) -> dict[fx.Node, Layer]:
        """The program's convolutions that every rank runs in a Winograd form."""
        return self._winograd.layers(self.plan.program.graph) if self._winograd else {}

    @cached_property
    def _winograd(self) -> Winograd | None:
        options = self.options
        if options.convolution == "direct" or not options.optimize or self.results.trains:
            return None
        is_forced, is_cpu = options.convolution == "winograd", self.device.type == "cpu"
        has_kernel = is_cpu and self._compiler == "inductor" and self._may_prepare_weights
        if not is_forced and not (has_kernel and is_measured_cpu()):
            return None
        sees_frames = set(options.split_dims) <= {-2, -1}
        return Winograd(Forms(is_forced, has_kernel, sees_frames), self._weights)

    @property
    def _reserved(self) -> int:
        """Auto counts on prepared weights, so under a limit the activations leave them room."""
        is_auto = self.options.convolution == "auto" and self.options.memory_limit
        return self._prepared_bytes if is_auto and self.winograd_layers else 0

    def _with_affordable_forms(self) -> PartitionedProgram:
        """This plan, or the same with direct convolutions if a limit has no room for others."""
        if not self._reserved:
            return self
        limit, (rank, peak) = self.options.memory_limit or 0, _fullest(self.plan)
        if self._reserved <= max(limit - peak, _WEIGHTS_SHARE * limit):
            with suppress(MemoryLimitError):
                self._lower(self.emit(rank, ""))
                return self
        return replace(self, options=replace(self.options, convolution="direct"))

    def _smallest_limit(self) -> int:
        """Find the lowest limit that every rank meets. Each one tried may bring another plan."""
        limit, ranks = self.options.memory_limit or 0, self.plan.grid.size
        needed = limit
        for rank in range(ranks):
            try:
                self._lower(self.emit(rank, ""))
            except MemoryLimitError as refusal:
                needed = max(needed, refusal.smallest)
        if needed == limit:
            return limit
        options = replace(self.options, memory_limit=needed)
        return _planned(self.captured, self.results, ranks, options, self.device)._smallest_limit()

    def compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        """Compile a rank's graph, whose casts are already explicit. The graph is changed."""
        with torch.no_grad(), without_autocast():
            load_kernels_for(module)
            if not self._may_prepare_weights:
                run = self._compile(module, inputs)
                return without_prepared(run, self._weights) if self.results.trains else run
            if not self._has_room_for_weights(module):
                return without_prepared(self._compile(module, inputs), self._weights)
            laid_out = [i for i in self._weights if inputs[i].ndim > 1 and inputs[i].stride(1) == 1]
            recipes = self._take_out_prologue(module, laid_out)
            prepared = PreparedWeights(recipes, self.options.weight_cache == "checked")
            run = prepared.before(self._compile(module, [*inputs, *prepared(inputs)]))
            if self.options.memory_limit and not self.winograd_layers:  # Other sizes may.
                return without_prepared(run, self._weights, made_by=WEIGHTS)
            return run

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        def compile_(body: fx.GraphModule, examples: Sequence[Tensor]) -> Runner:
            return compile_graph(body, examples, self.options, self.plan.program.device)

        if self._compiler == "eager":
            return compile_(module, inputs)
        if self._is_generic:
            return compile_for_every_size(module, inputs, self.options)
        channels_last = self._compiler == "inductor"
        return compile_bodies(
            outline(module, channels_last),
            inputs,
            channels_last,
            lambda body, examples: compile_once(body, examples, self.options, compile_),
        )

    def peak_memory(self, rank: int) -> int:
        """Predict the peak of a rank's activations, in bytes, under the chosen compiler."""
        return self._memory(rank).activations

    def prepared_memory(self, rank: int) -> int:
        """Predict the bytes of prepared weights that a rank keeps between calls."""
        return self._memory(rank).prepared

    def _memory(self, rank: int) -> _Memory:
        if rank not in self._memories:
            self._memories[rank] = self._predict_memory(rank)
        return self._memories[rank]

    def _predict_memory(self, rank: int) -> _Memory:
        is_fused = self._compiler == "inductor"
        if not is_fused and not self.options.memory_limit and not self.winograd_layers:
            return _Memory(max(memory_over_time(self.plan, rank)), self._prepared_bytes)
        module, prepared = self.lower(rank, ""), 0
        if self._may_prepare_weights and self._has_room_for_weights(module):
            prepared = sum(recipe.type.nbytes for recipe in self._take_out_prologue(module))
        if self._is_generic:
            from fxvae.targets.generic import peak_bytes

            return _Memory(peak_bytes(module), prepared)
        return _Memory(max(memory_at_nodes(module.graph, is_fused)), prepared)

    @property
    def _compiler(self) -> object:
        return choose_compiler(self.options, self.device)

    @property
    def _is_generic(self) -> bool:
        # Inductor's mode "lite" leaves every op to ATen, and so has no kernels to share.
        is_lite = self.options.compiler_options.get("fallback_by_default")
        return self._compiler == "inductor" and self.options.shapes == "generic" and not is_lite

    @property
    def _weights(self) -> list[int]:
        return [place for place, is_data in enumerate(self.captured.activations) if not is_data]

    @property
    def _may_prepare_weights(self) -> bool:
        """Other compilers get the model's own weights, which they may want to freeze or pin."""
        is_ours = self._compiler in ("eager", "inductor")
        return is_ours and self.options.weight_cache != "off" and not self.results.trains

    @cached_property
    def _prepared_bytes(self) -> int:
        """What a rank prepares at most, which the program shows as well as any rank's graph."""
        program, channels_last = self.plan.program, self._compiler == "inductor"
        if not self._may_prepare_weights:
            return 0
        if self._winograd:
            self._winograd.rewrite((program := copy_program(program)).graph)
        return Prologue(program.graph, program.constants, self._weights, channels_last).nbytes

    def _has_room_for_weights(self, module: fx.GraphModule) -> bool:
        limit = self.options.memory_limit
        return not limit or self._prepared_bytes <= room_left(module, limit)

    def _take_out_prologue(
        self, module: fx.GraphModule, laid_out: Sequence[int] = ()
    ) -> list[Recipe]:
        constants, channels_last = dict(module.named_buffers()), self._compiler == "inductor"
        prologue = Prologue(module.graph, constants, self._weights, channels_last, laid_out)
        prologue.take_out()
        return prologue.recipes

    def finish(self, inputs: Sequence[Tensor], returned: Sequence[Tensor]) -> list[Any]:
        """Turn a rank's outputs into the results and side effects of Dynamo's graph."""
        return self.results.finish(inputs, returned[: len(self.plan.outputs)])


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
    captured, results = dynamo_graph.capture(args, has_rule, sharing)
    options = with_dims_for(captured, options)
    if options.strategy == "overlap" and options.working_ranks(world_size) > 1:
        input_sharding, *_ = input_shardings(captured, world_size, options)
        captured = with_overlapped_tiles(
            captured,
            input_sharding,
            options.margin,
            lambda shapes: dynamo_graph.capture(dynamo_graph.resized(args, shapes), has_rule)[0],
        )
    announce("planning")
    is_for_cpu = is_report and captured.device.type == "meta" and options.hardware == "cpu"
    device = torch.device("cpu") if is_for_cpu else captured.device
    planned = _planned(captured, results, world_size, options, device)
    if options.memory_limit:  # Every rank tries the fullest one, so that most refusals come early.
        planned.peak_memory(_fullest(planned.plan)[0])
    return planned


def _planned(
    captured: Program, results: Results, world_size: int, options: Options, device: torch.device
) -> PartitionedProgram:
    queries = options.hardware_for(captured.device.type).queries_at_once
    # Ascend's kernel would take the mask of a group of frames only at full size.
    queries *= 0 if captured.device.type == "npu" else options.working_ranks(world_size)
    passes = build_passes(options, results.trains, fewest_queries=int(queries))
    with torch.no_grad(), without_autocast():
        program = passes.simplify(captured)
        plan = passes.finish(choose_plan(program, world_size, options, passes.optimize))
    return PartitionedProgram(captured, plan, options, results, device)._with_affordable_forms()


def _fullest(plan: Plan) -> tuple[int, int]:
    """The rank with the highest predicted peak, and that peak."""
    peaks = [max(memory_over_time(plan, rank)) for rank in range(plan.grid.size)]
    return peaks.index(max(peaks)), max(peaks)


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
        raise OptionError(
            f"{option} needs an unbroken graph, but torch.compile broke it: "
            f"{dynamo_graph.graph_break}. Remove the break, or leave that option out."
        )
    if dynamo_graph.trains and options.memory_limit:
        raise OptionError(
            "memory_limit is for inference, and this call records gradients. Make it under "
            "torch.no_grad(). To train in less memory, use gradient checkpointing."
        )
