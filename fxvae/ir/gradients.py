"""The ops by which a program redefines a gradient, and the analysis of where gradients flow."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.ir.builder import call_like
from fxvae.ir.metadata import annotate, info_of
from fxvae.ir.ops import aten, opaque, outputs_of
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import OpOverload
from fxvae.support.trees import leaves


@torch.library.custom_op("fxvae::with_history", mutates_args=(), tags=(torch.Tag.pointwise,))
def _with_history(values: Tensor, history: Tensor) -> Tensor:
    return values.clone()


_with_history.register_fake(lambda values, history: torch.empty_like(values))
_with_history.register_autograd(lambda ctx, gradient: (None, gradient))

#: ``values``, whose gradient goes to ``history`` unchanged, as after a write under ``no_grad``.
with_history = torch.ops.fxvae.with_history.default


@torch.library.custom_op("fxvae::gate", mutates_args=(), tags=(torch.Tag.pointwise,))
def _gate(x: Tensor, outputs: list[int]) -> Tensor:
    return x.clone()


_gate.register_fake(lambda x, outputs: torch.empty_like(x))

#: ``x``, to which a gradient passes only if the loss uses one of these outputs of the program.
gate = torch.ops.fxvae.gate.default


@opaque
def with_backward(
    backward: fx.GraphModule, outputs: list[Any], inputs: list[Any], saved: list[Any]
) -> Any:
    """Return ``outputs``. The gradients of ``inputs`` are ``backward(*gradients, *saved)``."""
    return _WithBackward.apply(backward, outputs, saved, *inputs)  # type: ignore[no-untyped-call]


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, outputs: Any, saved: Any, *inputs: Any) -> Any:
        ctx.module, ctx.operands, ctx.count = backward, saved, len(inputs)
        return tuple(x.clone() if isinstance(x, Tensor) else x for x in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        args = *gradients, *ctx.operands
        # Older releases of torch trace a backward with an unused context as its first argument.
        unused = len(ctx.module.graph.find_nodes(op="placeholder")) - len(args)
        found = fx.Interpreter(ctx.module).run(*[None] * unused, *args)
        return None, None, None, *_as_list(found)[: ctx.count]


def gradients_of(backward: fx.GraphModule) -> list[fx.Node | None]:
    """What a traced backward or hook returns for each input."""
    return _as_list(backward.graph.output_node().args[0])


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def has_custom_backward(node: fx.Node) -> bool:
    """Whether a gradient passes through code of the user's, which need not be linear in it."""
    op = node.target
    is_custom_op = isinstance(op, OpOverload) and op.namespace not in ("aten", "prims", "fxvae")
    return info_of(node).is_differentiated and (op is with_backward or is_custom_op)


def trace_gradients(
    graph: fx.Graph, wanted: Sequence[bool], seeded: Sequence[bool], untracked: Collection[fx.Node]
) -> list[frozenset[int]]:
    """Mark the nodes that a gradient passes, and keep autograd out of all others.

    ``wanted`` marks the inputs that need a gradient, and ``seeded`` the outputs that may get one.
    Returns, for each output, the inputs that its gradient reaches.
    """
    inputs = graph.find_nodes(op="placeholder")
    # One bit for each input that a node's gradient would reach.
    reach = {node: wanted[place] << place for place, node in enumerate(inputs)}
    for node in graph.nodes:
        if node not in reach:
            operands = [] if node in untracked else _differentiable_operands(node)
            reach[node] = reduce(operator.or_, map(reach.__getitem__, operands), 0)

    ends = [
        reach[y] if has_seed else 0 for y, has_seed in zip(outputs_of(graph), seeded, strict=True)
    ]
    passed = {y for y, bits in zip(outputs_of(graph), ends, strict=True) if bits}
    for node in reversed(graph.nodes):
        if node in passed:
            annotate(node, is_differentiated=True)
            passed.update(x for x in _differentiable_operands(node) if reach[x])
    _detach_the_rest(graph, passed.union(node for node in inputs if reach[node]))
    return [frozenset(i for i in range(len(inputs)) if bits >> i & 1) for bits in ends]


def gate_branches(graph: fx.Graph, reaches: Sequence[frozenset[int]]) -> None:
    """Put a :data:`gate` wherever a branch that serves fewer outputs leaves a shared tensor.

    One backward graph serves every loss, so it runs on zeros for an output that a loss does not
    use. An infinite derivative would make NaN of those, and a custom backward anything.
    """
    serves: defaultdict[fx.Node, frozenset[int]] = defaultdict(frozenset)
    for place, y in compress(enumerate(outputs_of(graph)), reaches):
        serves[y] |= {place}
    nodes = [node for node in graph.nodes if info_of(node).is_differentiated]
    for node in reversed(nodes):
        for x in _differentiable_operands(node):
            serves[x] |= serves[node]

    gates: dict[tuple[fx.Node, frozenset[int]], fx.Node] = {}
    for node in nodes:
        if node.target is operator.getitem:  # A tuple takes no gate, so its items' readers do.
            serves[node] = serves[node.all_input_nodes[0]]
        for x in _differentiable_operands(node):
            if info_of(x).is_differentiated and serves[x] != serves[node]:
                if (key := (x, serves[node])) not in gates:
                    with graph.inserting_before(node):
                        gates[key] = call_like(node, gate, x, sorted(serves[node]))
                node.replace_input_with(x, gates[key])


def _differentiable_operands(node: fx.Node) -> list[fx.Node]:
    if node.target is aten.detach.default or not _is_continuous(node):
        return []
    if node.target is with_history:
        return leaves(node.args[1], fx.Node)
    if node.target is with_backward:
        return leaves(node.args[2], fx.Node)
    return node.all_input_nodes


def _is_continuous(node: fx.Node) -> bool:
    dtypes = (type_.dtype for type_ in leaves(info_of(node).type, TensorType))
    return any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)


def _detach_the_rest(graph: fx.Graph, tracked: set[fx.Node]) -> None:
    """Detach what is computed from a ``tracked`` node without being one, and nothing else.

    Every collective runs in backward, and would hand such a node zeros. Times an infinite
    derivative, as that of ``sqrt`` at 0, those would be NaN.
    """
    for node in list(graph.nodes):
        if node in tracked or not _is_continuous(node):
            continue
        if node.target in (with_history, aten.detach.default):
            node.target, node.args = aten.detach.default, node.args[:1]
            if node.args[0] not in tracked:
                node.replace_all_uses_with(node.all_input_nodes[0])
        elif tracked.isdisjoint(node.all_input_nodes):
            continue
        elif isinstance(info_of(node).type, TensorType):
            users = list(node.users)
            with graph.inserting_after(node):
                detached = call_like(node, aten.detach.default, node)
            for user in users:
                user.replace_input_with(node, detached)
        else:  # Each of its results is detached when it is picked.
            tracked.add(node)
