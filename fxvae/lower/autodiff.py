"""The backward graph of a rank.

The ranks' graphs together are one function, and its loss is taken as the mean of their losses. So
each rank seeds its copy of an output with a share of the gradient, every collective runs in
reverse, and the gradients of the inputs, of which each rank then has a part, are added up.

The token that chains the forward collectives takes part like any tensor. Its gradient chains the
backward ones, even on a rank that only sent or only received.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.recorder import Recorder
from fxvae.cost.memory import may_alias, size_of
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.metadata import Source, info_of, type_of
from fxvae.ir.ops import is_collective, is_elementwise, is_random, outputs_of
from fxvae.support._torch.dispatch import FakeTensorMode, OpOverload
from fxvae.support._torch.distributed import functional_collectives
from fxvae.support.group_info import GroupInfo

aten, c10d = torch.ops.aten, functional_collectives

#: Their kernels count on strides that a tile need not have, so they are recorded in parts.
_IN_PARTS = (aten.native_group_norm, aten.native_group_norm_backward, aten.native_layer_norm)
#: Summing across ranks copies what it sums, so gradients go about this much at a time.
_BUCKET_BYTES = 2**24


@dataclass(frozen=True)
class TrainingGraphs:
    #: Returns the outputs, and then what backward needs.
    forward: fx.GraphModule
    #: Takes those tensors, then a gradient for each output with a share. Returns the wanted ones.
    backward: fx.GraphModule


def differentiate(
    module: fx.GraphModule, wanted: Sequence[bool], shares: Sequence[float], group: GroupInfo
) -> TrainingGraphs:
    """``wanted`` marks the inputs that need gradients. ``shares`` has our part of each output."""
    recorder = Recorder(lambda op: op.overloadpacket not in _IN_PARTS)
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
        seeds = [
            (y, torch.empty_like(y), share)
            for y, share in zip(returned, shares, strict=False)
            if share
        ]
        for place, (_, seed, _) in enumerate(seeds):
            recorder.add_input(f"gradient_{place}", seed)
        with recorder:
            pairs = [(y, seed * share if share != 1 else seed) for y, seed, share in seeds]
            pairs += [(token, torch.zeros_like(token)) for token in returned[len(shares) :]]
            gradients = _gradients(pairs, [*compress(inputs, wanted), *forward.first_token])
            if group.size > 1:
                gradients = _added_up(gradients, len(forward.first_token), group.name)
        recorder.graph.output(tuple(map(recorder.read, gradients[: sum(wanted)])))
    constants = torch.nn.Module()
    vars(constants).update(recorder.constants)
    recorder.graph.owning_module = constants  # type: ignore[assignment]
    return _split(recorder.graph, last, outputs)


def _gradients(seeds: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Zeros for an input that this rank has no use for."""
    if not (live := [(y, seed) for y, seed in seeds if y.requires_grad]):
        return list(map(torch.zeros_like, inputs))
    outputs, gradients = zip(*live, strict=True)
    found = torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def _added_up(gradients: list[Tensor], tokens: int, group_name: str) -> list[Tensor]:
    """One collective for each bucket. Each carries the token's gradient, and so comes in turn."""
    own, token = gradients[: len(gradients) - tokens], gradients[len(gradients) - tokens :]
    for places in _buckets(own):
        dtype = own[places[0]].dtype
        flat = torch.cat([*(own[i].reshape(-1) for i in places), *(t.to(dtype) for t in token)])
        total = c10d.wait_tensor(c10d.all_reduce(flat, "sum", group_name))
        for i, stop in zip(places, accumulate(own[i].numel() for i in places), strict=True):
            own[i] = total[stop - own[i].numel() : stop].view(own[i].shape)
        token = [total[-1:].real]
    return own


def _buckets(gradients: Sequence[Tensor]) -> list[list[int]]:
    buckets: dict[tuple[torch.dtype, int], list[int]] = {}
    ends = accumulate(x.numel() * x.element_size() for x in gradients)
    for place, (x, end) in enumerate(zip(gradients, ends, strict=True)):
        buckets.setdefault((x.dtype, end // _BUCKET_BYTES), []).append(place)
    return list(buckets.values())


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, receives: Any, sends: Any, group_name: str) -> Any:
        ctx.back = sends, receives, group_name
        return c10d.wait_tensor(c10d.all_to_all_single(buffer, receives, sends, group_name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (
            c10d.wait_tensor(c10d.all_to_all_single(_dense(gradient), *ctx.back)),
            None,
            None,
            None,
        )


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, size: int, group_name: str, rank: int) -> Any:
        ctx.own, ctx.group_name = slice(rank * len(buffer), (rank + 1) * len(buffer)), group_name
        return c10d.wait_tensor(c10d.all_gather_into_tensor(buffer, size, group_name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        total = c10d.wait_tensor(c10d.all_reduce(_dense(gradient), "sum", ctx.group_name))
        return total[ctx.own], None, None, None


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class _Forward(fx.Interpreter):
    """Runs a rank's graph under autograd."""

    def __init__(self, module: fx.GraphModule, recorder: Recorder, group: GroupInfo) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.first_token: list[Tensor] = []
        self._recorder, self._group = recorder, group

    def run_node(self, n: fx.Node) -> Any:
        self._recorder.source = info_of(n).source
        result = super().run_node(n)
        if info_of(n).is_first_token:
            self.first_token.append(result.requires_grad_())
        return result

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is c10d.all_to_all_single.default:
            return _AllToAll.apply(*args)  # type: ignore[no-untyped-call]
        if target is c10d.all_gather_into_tensor.default:
            return _AllGather.apply(*args, self._group.rank)  # type: ignore[no-untyped-call]
        if target is c10d.wait_tensor.default:
            return args[0]
        if target is aten.copy.default:  # Only its twin that works in place has a derivative.
            return args[1].to(args[0]).expand_as(args[0])
        if target is aten.scaled_dot_product_attention.default:  # Its kernel goes by strides.
            args = *map(_dense, args[:3]), *args[3:]
        return target(*args, **kwargs)


def _split(joint: fx.Graph, last: fx.Node, outputs: Sequence[fx.Node]) -> TrainingGraphs:
    """Cut the graph after ``last``, as autograd would: backward gets what it reads."""
    nodes = [node for node in joint.nodes if node.op in ("placeholder", "call_function")]
    before = {node for node in nodes if node <= last}
    after = [node for node in nodes if node not in before]
    returned = outputs_of(joint)
    needed, again = set(returned), set()
    for node in reversed(nodes):
        if node in needed and (node not in before or _is_recomputed(node, before, needed)):
            again.add(node)
            needed.update(node.all_input_nodes)
    saved = [node for node in nodes if node in before and node in needed and node not in again]

    forward, backward = GraphBuilder(), GraphBuilder()
    copies: dict[fx.Node, fx.Node] = {}
    for node in filter(before.__contains__, nodes):
        forward.copy(node, copies)
    first = forward.finish([forward.copied(node, copies) for node in (*outputs, *saved)])

    given = [*saved, *(node for node in after if node.op == "placeholder")]
    copies = {x: backward.input(f"input_{i}", type_of(x)).node for i, x in enumerate(given)}

    def write(node: fx.Node) -> None:
        stack = [node]
        while stack:  # What is recomputed is written where backward first reads it.
            missing = [x for x in stack[-1].all_input_nodes if x in again and x not in copies]
            stack += missing
            if not missing and (ready := stack.pop()) not in copies:
                backward.copy(ready, copies)

    for node in (*filter(again.__contains__, after), *returned):
        write(node)
    return TrainingGraphs(first, backward.finish([copies[node] for node in returned]))


def _is_recomputed(node: fx.Node, forward: set[fx.Node], needed: set[fx.Node]) -> bool:
    """Views are, elementwise ops on what is saved anyway, and the inside of a checkpointed region.

    What was received or drawn is always saved.
    """
    if node.op != "call_function":
        return False
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if is_collective(maker) or is_random(maker) or not isinstance(maker.target, OpOverload):
        return False
    extra = sum(size_of(x) for x in node.all_input_nodes if x not in needed)
    if is_elementwise(node.target) and extra < size_of(node) / 2:
        return True
    region = info_of(node).source.checkpoint
    readers = (info_of(user).source for user in node.users if user in forward)
    is_inside = all(source.checkpoint == region for source in readers)
    return may_alias(node) or (region is not None and is_inside)
