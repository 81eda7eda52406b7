"""Splits a joint graph into forward and backward, and chooses what to save or recompute."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from fxvae.cost.memory import may_alias, size_of
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import aten, is_collective, is_elementwise, is_random, outputs_of
from fxvae.support._torch.dispatch import OpOverload


@dataclass(frozen=True)
class TrainingGraphs:
    #: Returns the outputs, and then what backward needs.
    forward: fx.GraphModule
    #: Takes those tensors, a gradient for each output with a share, and a mask of the outputs that
    #: the loss uses. Returns the wanted gradients.
    backward: fx.GraphModule


def split_joint_graph(joint: fx.Graph, last: fx.Node, outputs: Sequence[fx.Node]) -> TrainingGraphs:
    """Split the graph after ``last``. Forward also returns the tensors that backward reads."""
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
    """Whether backward computes a forward node again, in place of having it saved.

    It does for views, for elementwise ops on what is saved anyway, and inside a checkpointed
    region. What was received from other ranks or drawn at random is always saved.
    """
    if node.op != "call_function":
        return False
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if is_collective(maker) or is_random(maker) or not isinstance(maker.target, OpOverload):
        return False
    # The derivative of amax looks for its result, which another kernel may round past.
    is_searched = any(x.target is aten.eq.Tensor for x in node.users if x not in forward)
    if is_searched and not may_alias(node):
        return False
    extra = sum(size_of(x) for x in node.all_input_nodes if x not in needed)
    if is_elementwise(node.target) and extra < size_of(node) / 2:
        return True
    region = info_of(node).source.checkpoint
    readers = (info_of(user).source for user in node.users if user in forward)
    is_inside = all(source.checkpoint == region for source in readers)
    return may_alias(node) or (region is not None and is_inside)
