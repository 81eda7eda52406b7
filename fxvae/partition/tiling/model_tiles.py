"""Finds the tiles of a model that does its own tiling, and assigns each tile to one rank.

A tile is a branch of the graph that reads only one window of the input. Its rank needs no exchange
to compute it. The tiles are then gathered, and all ranks blend them as the model does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace

from torch import fx

from fxvae.cost.work import is_heavy, node_work, unsplit_work
from fxvae.ir.metadata import annotate, info_of, type_of
from fxvae.ir.ops import aten, is_random
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.partition.input_layouts import InputSharding
from fxvae.support.trees import leaves

#: Stand in for the window of a node that reads the uncropped input, or several windows.
_ALL, _MIXED = "all", "mixed"
#: The largest share of the work that may lie outside the tiles, since every rank repeats it.
_MOST_OUTSIDE = 0.05


def assign_model_tiles(
    program: Program, input_sharding: InputSharding, options: Options
) -> Program:
    """Give each node of a tile an owner, if the program has tiles and that is predicted faster."""
    ranks = options.working_ranks(input_sharding.grid.size)
    if options.tiles == "cut" or input_sharding.grid.size == 1:
        return program
    reads = _reads(program.graph, input_sharding)
    branches = _branches(program.graph, reads)
    work: Counter[Hashable] = Counter()
    for node, window in branches.items():
        work[window] += node_work(node)
    total = unsplit_work(program)
    if len(work) < 2 or total - work.total() > _MOST_OUTSIDE * total or not _can_move(reads):
        return program

    loads, owners = [0] * ranks, {}
    for window, amount in work.most_common():
        owners[window] = loads.index(min(loads))
        loads[owners[window]] += amount
    hardware = options.hardware_for(program.device.type)
    idle = (max(loads) - work.total() / ranks) / hardware.multiply_adds_per_second
    exchanges = sum(map(is_heavy, branches)) * hardware.exchange_seconds(0, ranks)
    if options.tiles == "auto" and (len(work) < ranks or idle > exchanges):
        return program
    return with_owners(program, {node: owners[window] for node, window in branches.items()})


def with_owners(program: Program, owners: Mapping[fx.Node, int]) -> Program:
    """Copy a program, and mark the nodes in ``owners`` with their rank.

    All nodes that read the tiles move after the last tile, so that one gather serves them all.
    """
    later: dict[fx.Node, None] = {}
    for node in program.graph.nodes:
        is_reader = any(x in later or x in owners for x in node.all_input_nodes)
        if node not in owners and (is_reader or node.op == "output"):
            later[node] = None
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in (*(node for node in program.graph.nodes if node not in later), *later):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in owners:
            annotate(copies[node], owner=owners[node])
        elif node not in later:
            annotate(copies[node], replicated=True)
    return replace(program, graph=graph)


def _reads(graph: fx.Graph, input_sharding: InputSharding) -> dict[fx.Node, Hashable]:
    """Map each node that depends on the image to its window, named by the slices taken."""
    reads: dict[fx.Node, Hashable] = dict.fromkeys(input_sharding.activations, _ALL)
    views = set(input_sharding.activations)
    for node in graph.nodes:
        found = {reads[x] for x in node.all_input_nodes if x in reads}
        if not found:
            continue
        reads[node] = found.pop() if len(found) == 1 else _MIXED
        if reads[node] == _ALL or (node.target is aten.slice.Tensor and node.args[0] in views):
            views.add(node)
        if node in views and node.target is aten.slice.Tensor and _crops(node, input_sharding):
            reads[node] = reads[node], *node.args[1:]
    return reads


def _crops(slice_: fx.Node, input_sharding: InputSharding) -> bool:
    """Whether a slice takes only some of the rows or columns of an image."""
    before, after = type_of(slice_.all_input_nodes[0]), type_of(slice_)
    is_image = any(type_of(x).ndim <= before.ndim for x in input_sharding.activations)
    return is_image and any(before.shape[dim] != after.shape[dim] for dim in input_sharding.dims)


def _branches(graph: fx.Graph, reads: Mapping[fx.Node, Hashable]) -> dict[fx.Node, Hashable]:
    """Map the nodes of each tile to its window.

    A tile reaches up to its last heavy op, and on from there until the graph forks or joins.
    """
    windows = {node: read for node, read in reads.items() if read not in (_ALL, _MIXED)}
    branches: dict[fx.Node, Hashable] = {}
    for node in reversed(graph.nodes):
        if node in windows and (is_heavy(node) or windows[node] in map(branches.get, node.users)):
            branches[node] = windows[node]
    for node, window in windows.items():
        operands = [x for x in node.all_input_nodes if x in reads]
        if all(x in branches and len(x.users) == 1 for x in operands):
            branches[node] = window
    return branches


def _can_move(reads: Mapping[fx.Node, Hashable]) -> bool:
    """Whether the tiles can be left to single ranks.

    They cannot if they draw random numbers, since all ranks must draw the same ones. Nor can they
    hold a tensor with no dims, since that cannot be empty on the other ranks.
    """
    return not any(
        is_random(node) or any(not t.ndim for t in leaves(info_of(node).type, TensorType))
        for node, read in reads.items()
        if read != _ALL and (read != _MIXED or is_random(node))
    )
