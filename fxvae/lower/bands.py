"""Meets a memory limit by running the fullest stretches of a rank's graph in bands.

The stretch goes through the partitioner once more, with bands for ranks. So whatever can be split
can be banded, by the same rules.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse, groupby
from typing import Any

import torch
from torch import fx

from fxvae.capture.trace import DynamoGraph
from fxvae.cost.memory import memory_at_nodes, size_of, storages
from fxvae.errors import MemoryLimitError
from fxvae.geometry.grid import Grid
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.metadata import type_of, updates_output_buffer
from fxvae.ir.ops import is_collective
from fxvae.ir.subgraph import Subgraph
from fxvae.ir.types import TensorType
from fxvae.lower.band_schedule import SHARED, interleave
from fxvae.optimize.early_copies import copy_slices_early
from fxvae.options import Options
from fxvae.partition.input_layouts import input_shardings
from fxvae.partition.propagate import propagate
from fxvae.partition.registry import has_rule
from fxvae.support._torch.dispatch import FakeTensorMode
from fxvae.support.trees import leaves
from fxvae.support.units import in_bytes

#: In order of cost: how many bands, where memory exceeds what share of the limit.
_ATTEMPTS = ((4, 1.0), (12, 1.0), (32, 1.0), (32, 0.5), (32, 0.0))
#: The fewest rows of a band. In thinner ones the halos take what the bands save.
_THINNEST = 8
#: For the allocator's own rounding and books.
_HEADROOM = 1.01
#: A stretch takes in the life of each tensor that is this much of the limit.
_LARGE = 1 / 16


def fit(module: fx.GraphModule, limit: int, split_dims: tuple[int, ...]) -> fx.GraphModule:
    """``module``, or one that computes the same and is predicted to need at most ``limit``."""
    curve, room = memory_at_nodes(module.graph), limit / _HEADROOM
    if max(curve) <= room:
        return module
    most = max(_rows(module.graph, split_dims[0]) // _THINNEST, 2)
    for bands, share in dict.fromkeys((min(bands, most), share) for bands, share in _ATTEMPTS):
        options = Options(Grid(bands, 1), strided_conv="halo", hide_exchanges=False)
        stretches = _stretches(module.graph, curve, share * room)
        banded = _splice(module, stretches, replace(options, split_dims=split_dims))
        if (peak := max(memory_at_nodes(banded.graph))) <= room:
            return banded
    smallest = _rounded_up(int(min(peak, max(curve)) * _HEADROOM))
    raise MemoryLimitError(f"This rank needs {in_bytes(smallest)}.", smallest)


def _rows(graph: fx.Graph, dim: int) -> int:
    """The size along ``dim`` of the largest tensor that has it."""
    shapes = (
        type_of(n).shape for n in sorted(graph.nodes, key=size_of, reverse=True) if size_of(n)
    )
    return next((shape[dim] for shape in shapes if -len(shape) <= dim < len(shape)), 0)


def _rounded_up(size: int) -> int:
    """To three digits of its unit."""
    size += 1
    unit = 1024 ** min((size.bit_length() - 1) // 10, 4)
    step = unit * 10 ** (len(str(size // unit)) - 1) / 100
    return -int(-(size // step + 1) * step // 1)


def _stretches(graph: fx.Graph, curve: Sequence[int], limit: float) -> Iterator[list[fx.Node]]:
    """In each round, from the first to the last use of what is alive when memory is too full."""
    nodes, storage = list(graph.nodes), storages(graph)
    place = {node: index for index, node in enumerate(nodes)}
    last_use = {storage[x]: place[node] for node in nodes for x in node.all_input_nodes}
    inner = (n for n in nodes if n.op == "call_function" and n.meta["origin"] != "output")
    for _, group in groupby(
        filterfalse(updates_output_buffer, inner), key=lambda node: node.meta.get("round")
    ):
        iteration = list(group)
        if not (over := [place[node] for node in iteration if curve[place[node]] > limit]):
            continue
        lives = [(place[n], last_use.get(n, 0)) for n in iteration if size_of(n) > _LARGE * limit]
        ends = [end for life in lives if life[0] <= over[-1] and life[1] >= over[0] for end in life]
        start, stop = min(over + ends), max(over + ends)
        yield _closed([node for node in iteration if start <= place[node] <= stop], iteration)


def _closed(stretch: list[fx.Node], iteration: list[fx.Node]) -> list[fx.Node]:
    """Widen a stretch to whole steps, so that only tensors cross its ends."""
    origins = {stretch[0].meta["origin"], stretch[-1].meta["origin"]}
    places = [i for i, node in enumerate(iteration) if node.meta["origin"] in origins]
    return iteration[places[0] : places[-1] + 1]


def _splice(
    module: fx.GraphModule, stretches: Iterator[list[fx.Node]], options: Options
) -> fx.GraphModule:
    builder = GraphBuilder()
    copies: dict[fx.Node, fx.Node] = {}
    numbers: dict[Hashable, int] = {}
    banded: dict[Hashable, fx.GraphModule] = {}
    starts = {stretch[0]: stretch for stretch in stretches}
    inside = {node for stretch in starts.values() for node in stretch}
    passed = 0
    for node in module.graph.nodes:
        if node in starts:
            part = Subgraph(starts[node], numbers)
            if (key := (part.signature, part.results)) not in banded:
                banded[key] = _in_bands(part, options)
            results = _inline(builder, banded[key], [copies[x] for x in part.inputs], passed)
            copies.update(zip(part.outputs, results, strict=True))
            passed += 1
        elif node not in inside and node.op in ("placeholder", "call_function"):
            # A graph with no rounds is one body.
            body = node.meta.get("body", None if "round" in node.meta else 0)
            builder.meta = {
                "body": None if body is None or node.op == "placeholder" else (passed, body)
            }
            builder.copy(node, copies)
    builder.meta = {}
    returned: Any = module.graph.output_node().args[0]
    return builder.finish([builder.copied(node, copies) for node in returned])


def _inline(
    builder: GraphBuilder, module: fx.GraphModule, inputs: Sequence[fx.Node], number: int
) -> list[fx.Node]:
    """Each task of a band is a body. What the bands share stays in the driver."""
    copies = dict(zip(module.graph.nodes, inputs, strict=False))
    for node in module.graph.nodes:
        if node.op == "call_function":
            task = node.meta["task"]
            builder.meta = {"body": None if task.band == SHARED else (number, task)}
            builder.copy(node, copies)
    returned: Any = module.graph.output_node().args[0]
    return [builder.copied(node, copies) for node in returned]


def _in_bands(part: Subgraph, options: Options) -> fx.GraphModule:
    assert options.grid
    with FakeTensorMode():
        examples = [type_.empty() for type_ in part.signature]
    program, _ = DynamoGraph(part.module(), examples).capture(examples, has_rule)
    for node in program.graph.nodes:
        is_flat = any(type_.ndim <= 1 for type_ in leaves(node.meta.get("type"), TensorType))
        if is_flat or is_collective(node):  # Such as what is packed for other ranks.
            node.meta["whole"] = True
    input_sharding, *_ = input_shardings(program, options.grid.size, options)
    with torch.no_grad():
        return interleave(copy_slices_early(propagate(program, input_sharding, options)))
