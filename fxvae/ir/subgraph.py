"""Takes a run of nodes out of a typed graph, as a function that can be compared with others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from fxvae.ir.builder import GraphBuilder
from fxvae.ir.digest import node_key
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import is_random


class Subgraph:
    """Consecutive nodes of a graph, with the values that they read from it and give back to it.

    Subgraphs are compared by value numbering. Two that share the table ``numbers`` compute the same
    if their ``signature`` and ``results`` are equal.
    """

    def __init__(self, nodes: Sequence[fx.Node], numbers: dict[Hashable, int]) -> None:
        inside = set(nodes)
        read = (x for node in nodes for x in node.all_input_nodes)
        self.nodes = nodes
        self.inputs = [x for x in dict.fromkeys(read) if x not in inside and x.op != "get_attr"]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        #: The types of the inputs, and the value number of each output.
        self.signature = tuple(map(type_of, self.inputs))
        self.results = self._number(numbers)

    def module(self, finish: Callable[[fx.Node, fx.Proxy], Any] = lambda _, x: x) -> fx.GraphModule:
        """Copy the nodes into a module that returns ``finish(output, copy)`` for each output."""
        builder = GraphBuilder()
        inputs = enumerate(self.inputs)
        copies = {x: builder.input(f"input_{i}", type_of(x)).node for i, x in inputs}
        for node in self.nodes:
            builder.copy(node, copies)
        return builder.finish([finish(node, builder.proxy(copies[node])) for node in self.outputs])

    def _number(self, numbers: dict[Hashable, int]) -> tuple[int, ...]:
        known = {x: f"input {place}" for place, x in enumerate(self.inputs)}
        draws = 0
        for node in self.nodes:
            draws += is_random(node)
            key = node_key(node, known), draws
            known[node] = f"%{numbers.setdefault(key, len(numbers))}"
        return tuple(int(known[node][1:]) for node in self.outputs)
