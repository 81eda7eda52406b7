"""A program that is planned for all ranks, and how each rank's part is lowered and compiled."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from fxvae.capture.results import Results
from fxvae.cost.memory import memory_at_nodes, memory_over_time
from fxvae.cost.winograd import Forms, is_measured_cpu
from fxvae.driver.passes import build_passes
from fxvae.errors import MemoryLimitError
from fxvae.ir.plan import Plan
from fxvae.ir.program import Program
from fxvae.ir.types import body_format
from fxvae.ir.winograd import WEIGHTS, Layer
from fxvae.lower.bands import room_left
from fxvae.lower.emit import emit
from fxvae.lower.outline import outline
from fxvae.lower.oversize import may_be_oversize
from fxvae.lower.prologue import Prologue, Recipe
from fxvae.lower.winograd import Winograd
from fxvae.options import Options
from fxvae.partition.search import choose_plan
from fxvae.simplify.rewriter import copy_program
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.units import in_bytes
from fxvae.targets import (
    Runner,
    choose_compiler,
    compile_for_every_size,
    compile_graph,
    is_generic,
    load_kernels_for,
)
from fxvae.targets.donation import holding_donations
from fxvae.targets.weight_cache import PreparedWeights, without_prepared
from fxvae.targets.whole_graph.bodies import compile_bodies
from fxvae.targets.whole_graph.cache import compile_once

#: One of Dynamo's graphs, an eager op on a sharded tensor, a chunk of a clip, or its delivery.
Role = Literal["graph", "op", "chunk", "delivery"]

#: How much of a memory limit auto may give to prepared weights, even if that calls for more bands.
_WEIGHTS_SHARE = 1 / 4


class _Memory(NamedTuple):
    activations: int
    #: The bytes of each prepared weight, by how it is made and from which inputs.
    prepared: Mapping[Hashable, int]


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
    role: Role = "graph"
    #: Why the graph is only part of the compiled function, if it is.
    graph_break: str | None = None
    _memories: dict[int, _Memory] = field(default_factory=dict)

    def emit(
        self, rank: int, group_name: str, device: torch.device | None = None
    ) -> fx.GraphModule:
        """Write the rank's part of the plan as a graph, step by step."""
        return emit(self.plan, rank, group_name, device)

    def lower(
        self, rank: int, group_name: str, device: torch.device | None = None
    ) -> fx.GraphModule:
        """Return the graph that the rank runs: in bands where needed, and with bodies marked."""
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
            self.options, self.results.trains, winograd=self.winograd, reserved=self._reserved
        )
        return passes.lower(module)

    @cached_property
    def winograd_layers(self) -> dict[fx.Node, Layer]:
        """The program's convolutions that every rank runs in a Winograd form."""
        return self.winograd.layers(self.plan.program.graph) if self.winograd else {}

    @cached_property
    def winograd(self) -> Winograd | None:
        options = self.options
        if options.convolution == "direct" or not options.optimize or self.results.trains:
            return None
        is_forced, is_cpu = options.convolution == "winograd", self.device.type == "cpu"
        has_kernel = is_cpu and self.compiler == "inductor" and self._may_prepare_weights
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
        limit, (rank, peak) = self.options.memory_limit or 0, fullest_rank(self.plan)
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
        return plan_for_device(
            self.captured, self.results, ranks, options, self.device
        )._smallest_limit()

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

    def compile_backward(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        """Compile a rank's backward graph, whose inputs are not the program's."""
        with torch.no_grad(), without_autocast():
            load_kernels_for(module)
            return self._compile(module, inputs)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        def compile_(body: fx.GraphModule, examples: Sequence[Tensor]) -> Runner:
            return compile_graph(body, examples, self.options, self.plan.program.device)

        if self.compiler == "eager":
            return compile_(module, inputs)
        if self.is_generic:
            return compile_for_every_size(module, inputs, self.options)
        channels_last = self.compiler == "inductor"
        run = compile_bodies(
            outline(module, channels_last),
            inputs,
            channels_last,
            lambda body, examples: compile_once(body, examples, self.options, compile_),
        )
        return holding_donations(run) if self.captured.donated else run

    def for_compiler(self, rank: int) -> tuple[fx.GraphModule, list[Recipe]]:
        """Return the graph that a rank's compiler gets, and how to make its last inputs."""
        module = self.lower(rank, "")
        prepares = self._may_prepare_weights and self._has_room_for_weights(module)
        return module, self._take_out_prologue(module) if prepares else []

    def peak_memory(self, rank: int) -> int:
        """Predict the peak of a rank's activations, in bytes, under the chosen compiler."""
        return self._memory(rank).activations

    def prepared_weights(self, rank: int) -> Mapping[Hashable, int]:
        """Predict the bytes of each prepared weight that a rank keeps between calls."""
        return self._memory(rank).prepared

    def _memory(self, rank: int) -> _Memory:
        if rank not in self._memories:
            self._memories[rank] = self._predict_memory(rank)
        return self._memories[rank]

    def _predict_memory(self, rank: int) -> _Memory:
        is_fused = self.compiler == "inductor"
        if not is_fused and not self.may_have_bands and not self.winograd_layers:
            return _Memory(max(memory_over_time(self.plan, rank)), self._prepared)
        module, recipes = self.for_compiler(rank)
        prepared = _sizes(recipes)
        if self.is_generic:
            from fxvae.targets.schedule import peak_bytes

            return _Memory(peak_bytes(module), prepared)
        return _Memory(max(memory_at_nodes(module.graph, is_fused)), prepared)

    @cached_property
    def may_have_bands(self) -> bool:
        return bool(self.options.memory_limit) or may_be_oversize(self.plan)

    @property
    def compiler(self) -> object:
        return choose_compiler(self.options, self.device)

    def state_format(self, ndim: int) -> torch.memory_format:
        """Return how a shard lies in memory that a chunk has kept."""
        return body_format(ndim, channels_last=self.compiler == "inductor")

    @property
    def is_generic(self) -> bool:
        return is_generic(self.options, self.compiler)

    @property
    def _weights(self) -> list[int]:
        return [place for place, is_data in enumerate(self.captured.activations) if not is_data]

    @property
    def _may_prepare_weights(self) -> bool:
        """Other compilers get the model's own weights, which they may want to freeze or pin."""
        is_ours = self.compiler in ("eager", "inductor")
        return is_ours and self.options.weight_cache != "off" and not self.results.trains

    @property
    def _prepared_bytes(self) -> int:
        return sum(self._prepared.values())

    @cached_property
    def _prepared(self) -> dict[Hashable, int]:
        """What a rank prepares at most, which the program shows as well as any rank's graph."""
        program, channels_last = self.plan.program, self.compiler == "inductor"
        if not self._may_prepare_weights:
            return {}
        if self.winograd:
            self.winograd.rewrite((program := copy_program(program)).graph)
        return _sizes(
            Prologue(program.graph, program.constants, self._weights, channels_last).recipes
        )

    def _has_room_for_weights(self, module: fx.GraphModule) -> bool:
        limit = self.options.memory_limit
        return not limit or self._prepared_bytes <= room_left(module, limit)

    def _take_out_prologue(
        self, module: fx.GraphModule, laid_out: Sequence[int] = ()
    ) -> list[Recipe]:
        constants, channels_last = dict(module.named_buffers()), self.compiler == "inductor"
        prologue = Prologue(module.graph, constants, self._weights, channels_last, laid_out)
        prologue.take_out()
        return prologue.recipes

    def finish(self, inputs: Sequence[Tensor], returned: Sequence[Tensor]) -> list[Any]:
        """Turn a rank's outputs into the results and side effects of Dynamo's graph."""
        return self.results.finish(inputs, returned[: len(self.plan.outputs)])


def plan_for_device(
    captured: Program, results: Results, world_size: int, options: Options, device: torch.device
) -> PartitionedProgram:
    queries = options.hardware_for(captured.device.type).queries_at_once
    # Ascend's kernel would take the mask of a group of frames only at full size.
    queries *= 0 if captured.device.type == "npu" else options.working_ranks(world_size)
    passes = build_passes(options, results.trains, fewest_queries=int(queries))
    with torch.no_grad(), without_autocast():
        program = passes.simplify(captured)
        if choose_compiler(options, device) == "inductor":
            program = _with_state_channels_last(program)
        plan = passes.finish(choose_plan(program, world_size, options, passes.optimize))
    return PartitionedProgram(captured, plan, options, results, device)._with_affordable_forms()


def _with_state_channels_last(program: Program) -> Program:
    """Only graphs see the shards that are kept, so those may lie as convolutions want them."""
    orders = (
        (0, *range(2, len(order)), 1) if index in program.kept and len(order) in (4, 5) else order
        for index, order in enumerate(program.dim_orders)
    )
    return replace(program, dim_orders=tuple(orders)) if program.kept else program


def _sizes(recipes: Sequence[Recipe]) -> dict[Hashable, int]:
    return {(recipe.key, *recipe.sources): recipe.type.nbytes for recipe in recipes}


def fullest_rank(plan: Plan) -> tuple[int, int]:
    """The rank with the highest predicted peak, and that peak."""
    peaks = [max(memory_over_time(plan, rank)) for rank in range(plan.grid.size)]
    return peaks.index(max(peaks)), max(peaks)
