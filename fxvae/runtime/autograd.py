"""Connects the results of a split call to autograd, with a backward that is split too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import once_differentiable

from fxvae.capture.trace import DynamoGraph
from fxvae.errors import CompilerError, PlanError
from fxvae.ir.digest import plan_digest
from fxvae.lower.autodiff import TrainingGraphs, differentiate
from fxvae.partitioned import PartitionedProgram
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.consistency import sync_call
from fxvae.runtime.sync.recovery import Exchange, exchanges_in, schedule_of
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.group_info import GroupInfo
from fxvae.targets import Runner, choose_compiler

#: From what forward saved, and a gradient for each differentiable output, to the wanted ones.
Backward = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]

_SAME_GRADIENTS = "Every rank must call backward, for the same calls and the same tensors."


def training_graphs(
    dynamo_graph: DynamoGraph, planned: PartitionedProgram, group: GroupInfo
) -> TrainingGraphs:
    """Return a rank's forward and backward graphs, after checking backward's collectives."""
    differentiable = planned.results.differentiable_outputs(dynamo_graph.wanted_gradients)
    pairs = zip(differentiable, planned.plan.destinations, strict=True)
    shares = [has_history / regions.count(regions[group.rank]) for has_history, regions in pairs]
    module = planned.emit(group.rank, group.name)
    with without_autocast():
        graphs = differentiate(module, dynamo_graph.wanted_gradients, shares, group)
    # The plan is verified for all ranks. So backward is, if it undoes the plan's collectives.
    forward = [
        each
        for each in schedule_of(planned.plan, group.rank)
        if each.dtype.is_floating_point or each.dtype.is_complex
    ]
    expected = list(map(_reversed, reversed(forward)))
    found, count = exchanges_in(graphs.backward.graph), len(expected)
    if found[:count] != expected or any(each.kind != "all_reduce" for each in found[count:]):
        raise PlanError(f"The backward graph of rank {group.rank} does not mirror its collectives.")
    return graphs


def _reversed(exchange: Exchange) -> Exchange:
    kind, dtype, sends, receives = exchange
    if kind == "all_to_all":
        return Exchange(kind, dtype, receives, sends)
    return Exchange("all_reduce", dtype, [sum(receives)], [])


def trainable(
    dynamo_graph: DynamoGraph, planned: PartitionedProgram, group: GroupInfo
) -> tuple[fx.GraphModule, Backward]:
    """Return this rank's forward graph, and a backward that compiles when it is first called.

    Many callers only forgot ``no_grad``. So if there can be no backward, the error is raised when
    backward is called, and not here.
    """
    compiler = choose_compiler(planned.options, planned.plan.program.device)
    try:
        if str(compiler).startswith("ascend_"):
            raise CompilerError(f'{compiler} is for inference. To train, pass compiler="eager".')
        graphs = training_graphs(dynamo_graph, planned, group)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"

        def refuse(*_: Any) -> Any:
            raise CompilerError(f"This call has no backward. {reason}")

        return planned.lower(group.rank, group.name), refuse
    return graphs.forward, _SplitBackward(
        graphs.backward, planned, group, dynamo_graph.wanted_gradients
    )


class _SplitBackward:
    """Runs a rank's backward graph together with the other ranks."""

    def __init__(
        self,
        module: fx.GraphModule,
        planned: PartitionedProgram,
        group: GroupInfo,
        wanted: Sequence[bool],
    ) -> None:
        self._module, self._planned, self._group = module, planned, group
        self._schedule = exchanges_in(module.graph)
        self._facts = {
            "the call to differentiate": plan_digest(planned.plan),
            "the inputs that need gradients": str([i for i, each in enumerate(wanted) if each]),
        }
        self._run: Runner | None = None

    def __call__(self, saved: Sequence[Tensor], seeds: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = *saved, *(seed.contiguous() for seed in seeds)
        with sync_call(self._group, self._planned.options.timeout) as sync:
            if any(sync.agree(self._facts, _SAME_GRADIENTS, extra=self._run is None)):
                with heartbeat.compiling():
                    self._run = self._run or self._planned.compile(self._module, inputs)
                    sync.share(None)
            assert self._run
            device = self._planned.plan.program.device
            with sync.collectives(device, self._schedule), without_autocast():
                return self._run(*inputs)


def attach(
    dynamo_graph: DynamoGraph,
    planned: PartitionedProgram,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    saved: Sequence[Tensor],
    backward: Backward,
) -> list[Any]:
    """Do what ``PartitionedProgram.finish`` does, and record ``backward`` for the results."""
    mutated = planned.captured.mutated
    overwritten = {inputs[i].untyped_storage().data_ptr() for i in mutated}
    saved = [
        x.clone() if x.is_inference() or x.untyped_storage().data_ptr() in overwritten else x
        for x in saved
    ]
    wanted = compress(inputs, dynamo_graph.wanted_gradients)
    differentiable = planned.results.differentiable_outputs(dynamo_graph.wanted_gradients)
    with torch.enable_grad():
        results = _Split.apply(backward, saved, results, differentiable, *wanted)  # type: ignore[no-untyped-call]
    return planned.finish(inputs, results)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backward: Backward,
        saved: Sequence[Tensor],
        results: Sequence[Tensor],
        differentiable: Sequence[bool],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.run, ctx.differentiable = backward, differentiable
        ctx.save_for_backward(*(x.detach() for x in saved))
        outputs = tuple(x.detach() for x in results)  # Autograd forbids writing to a view.
        ctx.mark_non_differentiable(*compress(outputs, (not each for each in differentiable)))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        seeds = list(compress(gradients, ctx.differentiable))
        return None, None, None, None, *ctx.run(ctx.saved_tensors, seeds)
