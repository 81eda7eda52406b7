"""Finds the unrolled loops of a rank's graph: over the frames of a video, or a model's tiles.

An iteration is one pass through the same layers. It is recognised by their weights, so it does not
matter how the model wrote its loop. Each iteration is then divided into bodies, which ``outline``
turns into functions.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, filterfalse, pairwise

from torch import fx

from fxvae.cost.memory import size_of, storages
from fxvae.cost.work import is_heavy
from fxvae.ir.metadata import annotate, info_of, updates_output_buffer
from fxvae.ir.ops import aten, is_collective, is_elementwise
from fxvae.ir.winograd import CONVOLUTION

#: A caller holds all arguments until a call returns, by when the new caches exist too. With this
#: many bodies in an iteration, only the old caches of one body live longer than they are needed.
_BODIES_PER_ITERATION = 4


def mark_iterations(module: fx.GraphModule) -> fx.GraphModule:
    """Set each node's ``iteration`` and ``body``, if any layers repeat.

    Nodes between two iterations that neither compute nor communicate get no body. Nor do the writes
    to an output buffer.
    """
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    writes = [i for i, node in enumerate(nodes) if updates_output_buffer(node)]
    cuts = sorted({0, *_borders(nodes), *writes, *(i + 1 for i in writes), len(nodes)})
    if len(cuts) <= 2:
        return module
    spans = [nodes[start:stop] for start, stop in pairwise(cuts)]
    for number, span in enumerate(spans):
        for node in span:
            annotate(node, iteration=number)
    caches, bodies = _caches(module.graph), count()
    for number, span in enumerate(spans):
        for piece in _pieces(span) if caches[number] > max(map(size_of, span)) else [span]:
            body = next(bodies)
            compiled = filterfalse(updates_output_buffer, piece)
            if any(is_heavy(node) or is_collective(node) for node in compiled):
                for node in piece:
                    annotate(node, body=body)
    return module


def _borders(nodes: Sequence[fx.Node]) -> Iterator[int]:
    """The places where each iteration begins and ends, and where the last collective ends."""
    weights = {i: found for i, node in enumerate(nodes) if (found := weight_of(node))}
    places = list(weights)
    heads, seen = set(), set()
    for before, place in pairwise(places):
        seen.add(weights[before])
        if weights[place] in seen and weights[place] is not weights[before]:
            heads.add(weights[place])
            seen.clear()
    if not heads:
        return

    def end_of(place: int) -> int:
        origin = info_of(nodes[place]).origin
        others = (i for i in range(place, len(nodes)) if info_of(nodes[i]).origin != origin)
        return next(others, len(nodes))

    for before, place in pairwise([-1, *places]):
        if weights[place] in heads and weights.get(before) is not weights[place]:
            yield (start := end_of(before) if before in weights else 0)
            yield start + _first_ancestor(nodes[start : place + 1])
    uses = Counter(weights.values())
    yield (end := end_of(max(place for place in places if uses[weights[place]] > 1)))
    yield max([end, *(i + 1 for i in range(end, len(nodes)) if is_collective(nodes[i]))])


def weight_of(node: fx.Node) -> fx.Node | None:
    """The input that the weight of a layer is made from."""
    if node.target not in (aten.convolution.default, CONVOLUTION, aten.linear.default):
        return None
    weight: fx.Node = node.args[1]  # type: ignore[assignment]
    while weight.all_input_nodes:
        weight = weight.all_input_nodes[0]
    return weight


def _first_ancestor(nodes: Sequence[fx.Node]) -> int:
    """The place of the first node that the last one depends on."""
    needed = set(nodes[-1:])
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return next((place for place, node in enumerate(nodes) if node in needed), 0)


def _caches(graph: fx.Graph) -> Counter[int]:
    """For each iteration, the bytes that earlier ones hand on to it alone."""
    storage = storages(graph)
    readers: dict[fx.Node, set[int]] = {}
    for node in graph.nodes:
        iteration = info_of(node).iteration
        for source in (storage[x] for x in node.all_input_nodes):
            if iteration is not None and iteration != info_of(source).iteration:
                readers.setdefault(source, set()).add(iteration)
    handed: Counter[int] = Counter()
    for source, iterations in readers.items():
        if len(iterations) == 1:  # What many read, such as a folded weight, is no cache.
            handed[iterations.pop()] += size_of(source)
    return handed


def _pieces(span: Sequence[fx.Node]) -> Iterator[Sequence[fx.Node]]:
    """Divide an iteration into bodies. Each ends after a layer, where nothing could be fused.

    A cache is part of a layer's input, so equal shares of the inputs are about equal shares of the
    caches. Unlike the caches, the inputs do not depend on the iteration before, so equal iterations
    are divided alike.
    """
    inputs = [size_of(node.all_input_nodes[0]) if is_heavy(node) else 0 for node in span]
    read = list(accumulate(inputs))
    marks = [read[-1] * k / _BODIES_PER_ITERATION for k in range(1, _BODIES_PER_ITERATION)]
    start, passed = 0, bisect_right(marks, 0)
    for place, (node, following) in enumerate(pairwise(span), 1):
        reached = bisect_right(marks, read[place - 1])
        is_between = info_of(node).origin != info_of(following).origin
        if reached > passed and is_between and not _is_merge(following):
            yield span[start:place]
            start, passed = place, reached
    yield span[start:]


def _is_merge(node: fx.Node) -> bool:
    """Whether a node is like a residual sum, after which one tensor is live in place of two."""
    alike = [x for x in node.all_input_nodes if size_of(x) == size_of(node)]
    return is_elementwise(node.target) and len(alike) > 1
