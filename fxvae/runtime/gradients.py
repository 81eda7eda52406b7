"""Backward through a split call: each rank runs Dynamo's graph again, whole, under autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import once_differentiable

from fxvae.capture.trace import Source
from fxvae.errors import OptionError
from fxvae.pipeline import Partition
from fxvae.runtime.randomness import Generators
from fxvae.runtime.warning import warn_once
from fxvae.targets import Runner

#: From a program's inputs to its outputs, under autograd.
Replay = Callable[[Sequence[Tensor]], list[Tensor]]
#: Holds the place of a tensor among the arguments of Dynamo's graph.
_INPUT = object()


class Gradients:
    """Gives the results of one of Dynamo's graphs the history that they have on one device."""

    def __init__(self, source: Source) -> None:
        self._source = source
        graph = source.module.graph
        inputs = source.tensors([_example(node) for node in graph.find_nodes(op="placeholder")])
        outputs = map(_example, graph.output_node().args[0])  # type: ignore[arg-type]
        # Dynamo has traced under the caller's grad mode, and guards on it.
        self._inputs = [isinstance(x, Tensor) and x.requires_grad for x in inputs]
        self._outputs = [x.requires_grad for x in outputs if isinstance(x, Tensor)]
        self.are_needed = any(self._outputs) or (torch.is_grad_enabled() and any(self._inputs))

    def remembering(self, run: Runner, generators: Generators | None) -> Runner:
        """Make ``run`` also return the state that it drew from, after its results."""
        if generators is None or not self.are_needed:
            return run

        def run_and_remember(*inputs: Tensor) -> list[Any]:
            state = generators.state()
            return [*run(*inputs), partial(generators.replaying, state)]

        return run_and_remember

    def finish(
        self,
        planned: Partition,
        args: Sequence[Any],
        used: Sequence[Tensor],
        returned: Sequence[Any],
    ) -> list[Any]:
        """``Partition.finish`` with gradients. ``used`` is the inputs after any broadcast."""
        inputs, mutated = self._source.tensors(args), planned.captured.mutated
        modes = _modes(planned.plan.program.device)
        if returned and callable(returned[-1]):
            modes.append(returned[-1])
        ids = set(map(id, inputs))
        others = [_INPUT if id(arg) in ids else arg for arg in args]
        replay = partial(_replay, self._source, planned, others, modes)
        saved = [x.detach().clone() if i in mutated else x for i, x in enumerate(used)]
        wanted = [*(self._inputs[i] for i in mutated), *self._outputs]
        with torch.enable_grad():
            results = _Recomputed.apply(  # type: ignore[no-untyped-call]
                replay, saved, returned[: len(wanted)], wanted, *inputs
            )
        for index, value in zip(mutated, results, strict=False):
            # A leaf that requires grad can only have been written under no_grad.
            with torch.set_grad_enabled(
                not (inputs[index].is_leaf and inputs[index].requires_grad)
            ):
                inputs[index].copy_(value)
        return planned.restore(results[len(mutated) :])


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        replay: Replay,
        saved: Sequence[Tensor],
        results: Sequence[Tensor],
        wanted: Sequence[bool],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.replay = replay
        ctx.save_for_backward(*(x.clone() if x.is_inference() else x for x in saved))
        ctx.set_materialize_grads(False)
        outputs = tuple(x.detach() for x in results)  # Autograd forbids writing to a view.
        ctx.mark_non_differentiable(*(x for x, w in zip(outputs, wanted, strict=True) if not w))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[4:]
        inputs = [
            x.detach().requires_grad_(n) for x, n in zip(ctx.saved_tensors, needs, strict=True)
        ]
        pairs = zip(ctx.replay(inputs), grads, strict=True)
        if seeds := [(y, grad) for y, grad in pairs if grad is not None and y.requires_grad]:
            torch.autograd.backward([y for y, _ in seeds], [grad for _, grad in seeds])
        return None, None, None, None, *(x.grad for x in inputs)


def _replay(
    source: Source,
    planned: Partition,
    others: Sequence[Any],
    modes: Sequence[Callable[[], Any]],
    inputs: Sequence[Tensor],
) -> list[Tensor]:
    if planned.options.output != "all":
        raise OptionError(
            f'Backward needs the gradient of the whole result on every rank, which output="'
            f'{planned.options.output}" does not give. Use output="all".'
        )
    warn_once(
        "backward",
        "Backward is not split: every rank recomputes the whole forward pass, then runs backward, "
        "in the time and memory of one device.",
    )
    mutated = planned.captured.mutated
    with torch.enable_grad():
        values = [x.clone() if i in mutated else x for i, x in enumerate(inputs)]
    remaining = iter(values)
    args = [next(remaining) if other is _INPUT else other for other in others]
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode())
        returned = fx.Interpreter(source.module).run(*args)
    return [*(values[i] for i in mutated), *(x for x in returned if isinstance(x, Tensor))]


def _modes(device: torch.device) -> list[Callable[[], Any]]:
    """Makers of contexts that bring back the present grad mode and autocast."""
    autocasts = (
        partial(
            torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )
        for kind in {"cpu", device.type}
        if torch.amp.is_autocast_available(kind)
    )
    return [partial(torch.set_grad_enabled, torch.is_grad_enabled()), *autocasts]


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node
