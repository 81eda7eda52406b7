"""Connects the results of a split call to autograd, with a backward that is split too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import compress, count
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from fxvae.capture.results import Results
from fxvae.driver.compile import compile_as_it_is
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.driver.plan import lower_rank
from fxvae.errors import CaptureError, CompilerError, InputError, PlanError
from fxvae.ir.digest import plan_digest
from fxvae.ir.types import TensorType
from fxvae.lower.autodiff import TrainingGraphs, differentiate
from fxvae.lower.emit import emit
from fxvae.lower.oversize import refusal, unsafe_calls
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.consistency import sync_call
from fxvae.runtime.sync.recovery import Exchange, exchanges_in, schedule_of
from fxvae.support._torch.autograd import has_tangent, is_transformed
from fxvae.support._torch.dispatch import as_plain_tensor, with_torch_function, without_autocast
from fxvae.support.group_info import GroupInfo
from fxvae.targets.target import Runner

#: Takes what forward saved, a gradient for each differentiable output, and the outputs that this
#: rank's loss uses. Returns the wanted gradients, and the outputs that any rank's loss uses.
Backward = Callable[
    [Sequence[Tensor], Sequence[Tensor], list[int]], tuple[Sequence[Tensor], Collection[int]]
]
#: A call that has run: its backward, how its results are made, what it saved, and its outputs.
_Call = tuple[Backward, Results, Sequence[Tensor], Sequence[Tensor]]

_SAME_GRADIENTS = "Every rank must call backward, for the same calls and the same tensors."


def training_graphs(planned: PartitionedProgram, group: GroupInfo) -> TrainingGraphs:
    """Return a rank's forward and backward graphs, after checking backward's collectives."""
    if planned.results.obstacle:
        raise CaptureError(planned.results.obstacle)
    differentiable = planned.results.differentiable_outputs
    pairs = zip(differentiable, planned.plan.destinations, strict=True)
    shares = [has_history / regions.count(regions[group.rank]) for has_history, regions in pairs]
    module = emit(planned.plan, group.rank, group.name)
    if unsafe := unsafe_calls(module.graph):
        raise refusal(unsafe[0], "Bands would divide it, but have no backward. Use more ranks.")
    with without_autocast():
        graphs = differentiate(module, planned.results.wanted, shares, group)
    # The plan is verified for all ranks. So backward is, if it undoes the plan's collectives.
    forward = schedule_of(planned.plan, group.rank)
    carrying = [each for each in forward if each.dtype.is_floating_point or each.dtype.is_complex]
    expected = list(map(_reversed, reversed(carrying)))
    found = exchanges_in(graphs.backward.graph)
    mirrored, sums = found[: len(expected)], found[len(expected) :]
    if mirrored != expected or any(each.kind != "all_reduce" for each in sums):
        raise PlanError(f"The backward graph of rank {group.rank} does not mirror its collectives.")
    return graphs


def _reversed(exchange: Exchange) -> Exchange:
    kind, dtype, sends, receives = exchange
    if kind == "all_to_all":
        return Exchange(kind, dtype, receives, sends)
    return Exchange("all_reduce", dtype, [sum(receives)], [])


def trainable(planned: PartitionedProgram, group: GroupInfo) -> tuple[fx.GraphModule, Backward]:
    """Return this rank's forward graph, and a backward that compiles when it is first called.

    Many callers only forgot ``no_grad``. So if there can be no backward, the error is raised when
    backward is called, and not here.
    """
    target = planned.decisions.target
    try:
        if not target.has_backward:
            raise CompilerError(f'{target.name} is for inference. To train, pass compiler="eager".')
        graphs = training_graphs(planned, group)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"

        def refuse(*_: Any) -> Any:
            raise CompilerError(f"This call has no backward. {reason}")

        return lower_rank(planned, group.rank, group.name), refuse
    return graphs.forward, _SplitBackward(graphs.backward, planned, group)


class _SplitBackward:
    """Runs a rank's backward graph together with the other ranks."""

    def __init__(
        self, module: fx.GraphModule, planned: PartitionedProgram, group: GroupInfo
    ) -> None:
        self._module, self._planned, self._group = module, planned, group
        self._schedule = exchanges_in(module.graph)
        self._facts = {
            "the call to differentiate": plan_digest(planned.plan),
            "the inputs that need gradients": str(list(compress(count(), planned.results.wanted))),
        }
        self._run: Runner | None = None

    def __call__(
        self, saved: Sequence[Tensor], seeds: Sequence[Tensor], seeded: list[int]
    ) -> tuple[Sequence[Tensor], Collection[int]]:
        with sync_call(self._group, self._planned.options.timeout) as sync:
            ranks = sync.agree(self._facts, _SAME_GRADIENTS, extra=[self._run is None, seeded])
            used = {place for _, places in ranks for place in places}
            inputs = *saved, *seeds, output_mask(self._planned, used)
            if any(is_new for is_new, _ in ranks):
                with heartbeat.compiling():
                    self._run = self._run or compile_as_it_is(self._planned, self._module, inputs)
                    sync.share(None)
            assert self._run
            device = self._planned.plan.program.device
            with sync.collectives(device, self._schedule), without_autocast():
                return self._run(*inputs), used


def output_mask(planned: PartitionedProgram, places: Collection[int]) -> Tensor:
    """Return the last input of a backward graph, for a loss that uses these outputs."""
    mask = [place in places for place in range(len(planned.plan.outputs))]
    return torch.tensor(mask, dtype=torch.bool, device="cpu")


def attach(
    planned: PartitionedProgram,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    saved: Sequence[Tensor],
    backward: Backward,
) -> list[Any]:
    """Do what ``Results.finish`` does, and record ``backward`` for the results."""
    mutated = planned.captured.mutated
    overwritten = {inputs[i].untyped_storage().data_ptr() for i in mutated}
    saved = [
        x.clone() if x.is_inference() or x.untyped_storage().data_ptr() in overwritten else x
        for x in saved
    ]
    wanted = compress(inputs, planned.results.wanted)
    with torch.enable_grad():
        *results, _ = _Split.apply((backward, planned.results, saved, results), *wanted)  # type: ignore[no-untyped-call]
    return planned.results.finish(inputs, results)


class _Split(torch.autograd.Function):
    """Returns the results, and last an empty tensor that stands for their history in backward."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run_backward, ctx.results, saved, results = call
        ctx.types = list(map(TensorType.of, results))
        ctx.differentiable = ctx.results.differentiable_outputs
        history = torch.empty(0, device="cpu")
        ctx.save_for_backward(history, *(x.detach() for x in saved))
        outputs = tuple(x.detach() for x in results)  # Autograd forbids writing to a view.
        ctx.mark_non_differentiable(*compress(outputs, (not each for each in ctx.differentiable)))
        ctx.set_materialize_grads(False)  # An output that the loss does not use reaches no input.
        return *outputs, history

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        history, *saved = ctx.saved_tensors
        given = {place: x for place, x in enumerate(gradients[:-1]) if x is not None}
        if has_tangent(given.values()) or any(map(is_transformed, given.values())):
            raise InputError(
                "The backward of a split call takes plain gradients, not batched or dual ones. "
                "Leave out is_grads_batched and vectorize, or call the model unsplit."
            )
        with torch.no_grad(), with_torch_function():
            seeds = [
                as_plain_tensor(given[place]).contiguous()
                if place in given
                else type_.empty().zero_()
                for place, type_ in compress(enumerate(ctx.types), ctx.differentiable)
            ]
            found, seeded = ctx.run_backward(list(map(as_plain_tensor, saved)), seeds, list(given))
        if torch.is_grad_enabled():  # Under create_graph=True.
            found = _FirstDerivatives.apply(found, history, *given.values())  # type: ignore[no-untyped-call]
        reached = frozenset[int]().union(*(ctx.results.reaches[place] for place in seeded))
        places = compress(count(), ctx.results.wanted)
        return None, *(x if i in reached else None for i, x in zip(places, found, strict=True))


class _FirstDerivatives(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them raises an error.

    Without a history they would count as constants, and a gradient penalty would add nothing.
    """

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in gradients)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise CompilerError(
            "A split call has no second derivative, which a gradient penalty or a Hessian needs. "
            "Compute that term with the model unsplit."
        )
