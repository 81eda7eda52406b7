"""Outlines the marked bodies of a rank's graph into submodules, one for each distinct body."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

from torch import fx

from fxvae.ir.builder import GraphBuilder
from fxvae.ir.metadata import annotate, info_of, type_of
from fxvae.ir.ops import aten, outputs_of
from fxvae.ir.subgraph import Subgraph
from fxvae.ir.types import TensorType, body_format
from fxvae.lower.find_loops import weight_of

_SLICES = (aten.slice.Tensor, aten.select.int)
#: The value number and the type of each result of a body.
_Results = tuple[tuple[int, TensorType], ...]


def outline(module: fx.GraphModule, channels_last: bool) -> fx.GraphModule:
    """Return an entry graph that calls the bodies, or ``module`` itself if it has none.

    A body gets all its activations in ``body_format``, so that no two calls differ in a stride.
    """
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    if all(info_of(node).body is None for node in nodes):
        return module
    entry_graph = _EntryGraph(module, channels_last)
    stepping_slices = _stepping_slices(nodes)
    for body, group in groupby(nodes, key=lambda node: info_of(node).body):
        run = list(group)
        for node in run:
            if body is None or node in stepping_slices:
                entry_graph.builder.copy(node, entry_graph.copies)
        if body is not None and (rest := [node for node in run if node not in stepping_slices]):
            entry_graph.call(rest)
    return entry_graph.finish(outputs_of(module.graph))


def _stepping_slices(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """Find the slices by which several bodies step through one tensor, as frames do a clip.

    Their bounds differ, so they stay in the entry graph. Slices of weights stay inside the bodies,
    or the entry graph would hold a copy of each for a whole body.
    """
    weights = set(map(weight_of, nodes))
    sources: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        if node.target in _SLICES and (body := info_of(node).body) is not None:
            x = node.all_input_nodes[0]
            if x not in weights and (x in sources or info_of(x).body != body):
                sources[node] = sources.get(x, x)
    bodies = Counter(x for x, _ in {(x, info_of(node).body) for node, x in sources.items()})
    return {node for node, x in sources.items() if bodies[x] > 1}


class _EntryGraph:
    """Builds the graph that calls the bodies, and reuses a body where it can."""

    def __init__(self, module: fx.GraphModule, channels_last: bool) -> None:
        self.builder = GraphBuilder()
        self.copies: dict[fx.Node, fx.Node] = {}
        for node in module.graph.find_nodes(op="placeholder"):
            self.builder.copy(node, self.copies)
        self._channels_last = channels_last
        self._formatted = set(self.copies)
        self._numbers: dict[Hashable, int] = {}
        #: By signature: the name of each body, and what its results are.
        self._bodies: dict[Hashable, list[tuple[str, _Results]]] = {}

    def call(self, nodes: Sequence[fx.Node]) -> None:
        body, graph = Subgraph(nodes, self._numbers), self.builder.graph
        name, results = self._find(body)
        for x in body.inputs:
            if x not in self._formatted:
                self.copies[x] = self._format(x, self.builder.proxy(self.copies[x])).node
        call = graph.create_node("call_module", name, tuple(self.copies[x] for x in body.inputs))
        annotate(call, type=tuple(type_ for _, type_ in results), body=info_of(nodes[0]).body)
        places = {number: place for place, (number, _) in enumerate(results)}
        for node, number in zip(body.outputs, body.results, strict=True):
            self.copies[node] = self.builder.call(operator.getitem, call, places[number]).node
        self._formatted.update(body.inputs, body.outputs)

    def finish(self, outputs: Sequence[fx.Node]) -> fx.GraphModule:
        return self.builder.finish([self.builder.copied(node, self.copies) for node in outputs])

    def _find(self, body: Subgraph) -> tuple[str, _Results]:
        """Reuse a body whose outputs are a superset of those needed, or else add a new one.

        The last frame of a clip is like the others, except that nothing reads its caches.
        """
        alike = self._bodies.setdefault(body.signature, [])
        for name, results in alike:
            if set(body.results) <= {number for number, _ in results}:
                return name, results
        name = self.builder.submodule(body.module(self._format_result))
        alike.append((name, tuple(zip(body.results, map(type_of, body.outputs), strict=True))))
        return alike[-1]

    def _format_result(self, node: fx.Node, x: fx.Proxy) -> Any:
        """Put a body's result in ``body_format``, unless only the graph's output reads it."""
        return x if all(user.op == "output" for user in node.users) else self._format(node, x)

    def _format(self, node: fx.Node, x: fx.Proxy) -> Any:
        format_ = body_format(type_of(node).ndim, self._channels_last)
        return aten.contiguous.default(x, memory_format=format_)
