"""Hands a rank's graph to the chosen target, and predicts its memory and time there."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from fxvae.cost.memory import memory_over_time, room_left
from fxvae.cost.time import seconds
from fxvae.cost.winograd import direct_layer
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.driver.plan import forms_for, lower_rank, prepared_at_most
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten, calls_to
from fxvae.ir.winograd import CONVOLUTION, WEIGHTS
from fxvae.lower.prologue import Prologue, Recipe, recipe_sizes
from fxvae.options.choices import Choices
from fxvae.support._torch.dispatch import without_autocast
from fxvae.targets.target import Runner, blaming
from fxvae.targets.weight_cache import PreparedWeights, without_prepared


class Memory(NamedTuple):
    """A rank's predicted memory, in bytes."""

    activations: int
    #: Each prepared weight, by how it is made and from which inputs.
    prepared: Mapping[Hashable, int]


def compile_rank(
    planned: PartitionedProgram,
    module: fx.GraphModule,
    inputs: Sequence[Tensor],
    around: Callable[[Runner], Runner] = lambda run: run,
) -> Runner:
    """Compile a rank's graph, with what depends on weights alone taken out. It is changed.

    ``around`` wraps what the target makes, which takes the prepared weights after the ``inputs``.
    """
    options, decisions, weights = planned.options, planned.decisions, planned.captured.weights
    if not _prepares_weights(planned, module):
        run = around(compile_as_it_is(planned, module, _marking_weights(planned, inputs)))
        needs_room = decisions.prepares_weights or planned.results.trains
        return without_prepared(run, weights) if needs_room else run
    load_kernels_for(module)
    laid_out = [i for i in weights if inputs[i].ndim > 1 and inputs[i].stride(1) == 1]
    recipes = _take_out_prologue(planned, module, laid_out)
    prepared = PreparedWeights(recipes, options.weight_cache == "checked")
    with without_autocast():
        inputs = _marking_weights(planned, inputs, prepared(inputs))
    run = prepared.before(around(compile_as_it_is(planned, module, inputs)))
    if options.byte_limit and not decisions.winograd_layers:  # Other sizes may have some.
        return without_prepared(run, weights, made_by=WEIGHTS)
    return run


def compile_as_it_is(
    planned: PartitionedProgram, module: fx.GraphModule, inputs: Sequence[Tensor]
) -> Runner:
    """Compile a graph whose inputs need not be the program's, such as a backward graph."""
    with torch.no_grad(), without_autocast():
        load_kernels_for(module)
        return planned.decisions.target.compile(module, inputs)


def load_kernels_for(module: fx.GraphModule) -> None:
    """Compile fxvae's own kernels that a graph calls, before any rank waits for this one."""
    if calls_to(module.graph, CONVOLUTION):
        with blaming("inductor"):
            from fxvae.targets.schedule.winograd import load_kernel

            load_kernel()


def graph_for_target(planned: PartitionedProgram, rank: int) -> tuple[fx.GraphModule, list[Recipe]]:
    """Return the graph that a rank's target gets, and how to make its last inputs."""
    module = lower_rank(planned, rank)
    return module, _take_out_prologue(planned, module) if _prepares_weights(planned, module) else []


def predict_memory(planned: PartitionedProgram, rank: int) -> Memory:
    """Predict the peak of a rank's activations, and what it keeps between calls."""
    plan, decisions = planned.plan, planned.decisions
    is_op_by_op = decisions.target.frees_donations or not plan.program.donated
    is_op_by_op &= not (decisions.target.fuses or decisions.winograd_layers)
    if is_op_by_op and not planned.options.byte_limit:
        return Memory(max(memory_over_time(plan, rank)), prepared_at_most(plan.program, decisions))
    module, recipes = graph_for_target(planned, rank)
    return Memory(decisions.target.peak_memory(module), recipe_sizes(recipes))


def predict_seconds(planned: PartitionedProgram) -> float:
    """Predict the time of a call, from all that tuning has measured, and else from the figures."""
    plan, options, decisions = planned.plan, planned.options, planned.decisions
    hardware, choices = options.hardware_for(plan.program.device.type), options.choices
    if options.hardware != "auto" or choices == Choices():
        return seconds(plan, hardware)
    forms, rates = forms_for(options, decisions), {}
    for node in calls_to(plan.program.graph, aten.convolution.default):
        layer = decisions.winograd_layers.get(node) or direct_layer(node)
        if layer and (rate := choices.rates.get(forms.name(layer))):
            rates[node] = rate
    # A call hashes the weights, and reads those from memory that a layer's timing found in a cache.
    weights = sum(type_of(plan.program.inputs[place]).nbytes for place in plan.program.weights)
    prepared = sum(prepared_at_most(plan.program, decisions).values())
    reading = (weights + prepared) / hardware.memory_bytes_per_second
    return (seconds(plan, hardware, rates) + reading) * choices.correction


def _marking_weights(
    planned: PartitionedProgram, inputs: Sequence[Tensor], prepared: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return a graph's examples. One that is launched whole copies in all but its parameters."""
    examples = [*inputs, *prepared]
    if planned.decisions.target.launches_whole:
        for place in (*planned.captured.weights, *range(len(inputs), len(examples))):
            examples[place] = torch.nn.Parameter(examples[place].detach(), requires_grad=False)
    return examples


def _prepares_weights(planned: PartitionedProgram, module: fx.GraphModule) -> bool:
    """Whether the target takes prepared weights, and the limit leaves room for them."""
    decisions, limit = planned.decisions, planned.options.byte_limit
    if not (limit and decisions.prepares_weights) or decisions.reserved:
        return decisions.prepares_weights
    needed = sum(prepared_at_most(planned.plan.program, decisions).values())
    return needed <= room_left(module, limit)


def _take_out_prologue(
    planned: PartitionedProgram, module: fx.GraphModule, laid_out: Sequence[int] = ()
) -> list[Recipe]:
    constants, channels_last = dict(module.named_buffers()), planned.decisions.target.channels_last
    prologue = Prologue(module.graph, constants, planned.captured.weights, channels_last, laid_out)
    prologue.take_out()
    return prologue.recipes
