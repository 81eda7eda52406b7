"""Derives a rank's backward graph, by recording its forward graph under autograd.

The ranks' graphs together are one function, and its loss is taken as the mean of their losses. So
each rank seeds its copy of an output with a share of the gradient, every collective runs in
reverse, and the gradients of the inputs, of which each rank then has a part, are added up.

The token that chains the forward collectives takes part like any tensor. Its gradient chains the
backward ones, even on a rank that only sent or only received.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.draws import draw, run_draw
from fxvae.capture.recorder import Recorder
from fxvae.ir.gradients import gate
from fxvae.ir.metadata import Source, info_of, type_of
from fxvae.ir.ops import aten
from fxvae.lower.collective_gradients import AllGather, AllToAll, dense, sum_across_ranks
from fxvae.lower.saved_tensors import TrainingGraphs as TrainingGraphs
from fxvae.lower.saved_tensors import split_joint_graph
from fxvae.support._torch.dispatch import FakeTensorMode
from fxvae.support._torch.distributed import functional_collectives
from fxvae.support.group_info import GroupInfo

c10d = functional_collectives

#: Their kernels count on strides that a shard need not have, so they are decomposed.
_DECOMPOSED = (aten.native_group_norm, aten.native_group_norm_backward, aten.native_layer_norm)


def differentiate(
    module: fx.GraphModule, wanted: Sequence[bool], shares: Sequence[float], group: GroupInfo
) -> TrainingGraphs:
    """Return the forward and the backward graph of one rank.

    ``wanted`` marks the inputs that need gradients. ``shares`` gives, for each output, the fraction
    of its gradient that this rank seeds.
    """
    recorder = Recorder(lambda op: op.overloadpacket not in _DECOMPOSED)
    nodes = module.graph.find_nodes(op="placeholder")
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        inputs = [type_of(n).empty().requires_grad_(w) for n, w in zip(nodes, wanted, strict=True)]
        for node, x in zip(nodes, inputs, strict=True):
            recorder.add_input(node.name, x)
        forward = _Forward(module, recorder, group)
        with recorder:
            returned = forward.run(*inputs)
        outputs = list(map(recorder.read, returned))
        *_, last = recorder.graph.nodes
        recorder.source = Source()
        shared = zip(returned, shares, strict=False)
        seeds = [(y, torch.empty_like(y), share) for y, share in shared if share]
        for place, (_, seed, _) in enumerate(seeds):
            recorder.add_input(f"gradient_{place}", seed)
        forward.is_used = torch.empty(len(shares), dtype=torch.bool, device="cpu")
        recorder.add_input("is_used", forward.is_used)
        with recorder:
            pairs = [(y, seed * share if share != 1 else seed) for y, seed, share in seeds]
            pairs += [(token, torch.zeros_like(token)) for token in returned[len(shares) :]]
            gradients = _gradients(pairs, [*compress(inputs, wanted), *forward.first_token])
            if group.size > 1:
                gradients = sum_across_ranks(gradients, len(forward.first_token), group.name)
        recorder.graph.output(tuple(map(recorder.read, gradients[: sum(wanted)])))
    constants = torch.nn.Module()
    vars(constants).update(recorder.constants)
    recorder.graph.owning_module = constants  # type: ignore[assignment]
    return split_joint_graph(recorder.graph, last, outputs)


def _gradients(seeds: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of each input, with zeros for one that this rank does not use."""
    if not (live := [(y, seed) for y, seed in seeds if y.requires_grad]):
        return list(map(torch.zeros_like, inputs))
    outputs, gradients = zip(*live, strict=True)
    found = torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


class _Forward(fx.Interpreter):
    """Runs a rank's graph under autograd."""

    def __init__(self, module: fx.GraphModule, recorder: Recorder, group: GroupInfo) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.first_token: list[Tensor] = []
        #: In backward, whether the loss uses each output.
        self.is_used: Tensor
        self._recorder, self._group = recorder, group

    def run_node(self, n: fx.Node) -> Any:
        self._recorder.source = info_of(n).source
        result = super().run_node(n)
        if info_of(n).is_first_token:
            self.first_token.append(result.requires_grad_())
        return result

    def get_attr(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = super().get_attr(target, args, kwargs)
        # A constant that was captured in inference mode could not be saved for backward.
        return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is c10d.all_to_all_single.default:
            return AllToAll.apply(*args)  # type: ignore[no-untyped-call]
        if target is c10d.all_gather_into_tensor.default:
            return AllGather.apply(*args, self._group.rank)  # type: ignore[no-untyped-call]
        if target is c10d.wait_tensor.default:
            return args[0]
        if target is gate:
            return _Gate.apply(*args, self)  # type: ignore[no-untyped-call]
        if target is aten.view_as_real.default:
            return _AsReal.apply(*args)  # type: ignore[no-untyped-call]
        if target is draw:  # The op inside has the derivative.
            return run_draw(*args)
        if target is aten.copy.default:  # Only its twin that works in place has a derivative.
            return args[1].to(args[0]).expand_as(args[0])
        if target is aten.scaled_dot_product_attention.default:  # Its kernel goes by strides.
            args = *map(dense, args[:3]), *args[3:]
        return target(*args, **kwargs)


class _AsReal(torch.autograd.Function):
    """Torch's derivative copies a gradient only if it is not dense, which is not known yet."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return torch.view_as_real(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.view_as_complex(dense(gradient))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, outputs: list[int], graph: _Forward) -> Tensor:
        ctx.outputs, ctx.graph = outputs, graph
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        is_open = torch.stack([ctx.graph.is_used[place] for place in ctx.outputs]).any()
        return torch.where(is_open.to(gradient.device), gradient, 0), None, None
