"""Reports, for each node of the captured program, how it was rewritten and what it costs."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import fx

from fxvae.cost.memory import memory_over_time
from fxvae.cost.work import traffic, work
from fxvae.debug.listings import listing
from fxvae.debug.notation import type_text
from fxvae.debug.origins import Origins
from fxvae.debug.plane import ShardMap
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer, Fetch
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import op_name
from fxvae.ir.plan import Rewrite, Step
from fxvae.ir.provenance import module_path, source_line
from fxvae.ir.types import TensorType
from fxvae.support.trees import leaves

ALGEBRAIC = "algebraic"
#: Every name that :attr:`NodeReport.rewrites` may hold, and what it means.
MEANINGS = {
    Rewrite.REPLICATED.value: "Every rank runs the same op, on the whole tensor.",
    Rewrite.SHARDED.value: "Each rank runs the same op, on its shard.",
    Rewrite.HALO.value: "A window reaches across a cut, so ranks fetch their neighbours' edges.",
    Rewrite.PAD.value: "Only the outer edges are padded, by the next fetch.",
    Rewrite.SLICE_AND_TRIM.value: "A rank reads what its outputs need, and trims extra outputs.",
    Rewrite.GATHER_KV.value: "Queries stay local. Keys and values are gathered.",
    Rewrite.CHANNEL_SPLIT.value: "A rank computes some channels, and trades them for its shard.",
    Rewrite.STATISTICS.value: "Each rank reduces its shard, and the ranks combine the results.",
    Rewrite.RESHARD.value: "Operands are sharded again, so that their cuts agree.",
    Rewrite.TILE_PARALLEL.value: "One rank alone computes this tile of the model's own tiling.",
    Rewrite.FALLBACK.value: "No rule could shard the op, so its operands are gathered.",
    Rewrite.OUTPUT.value: "Results go where the option output says.",
    ALGEBRAIC: "The node was replaced by cheaper ones, or taken into another.",
}
REWRITES = tuple(MEANINGS)
#: Under these a node stays the op that it was.
_PLAIN = (Rewrite.REPLICATED.value, Rewrite.SHARDED.value)


@dataclass(frozen=True)
class NodeReport:
    """What one set of options made of a node. Each tuple of numbers has one for each rank."""

    rewrites: tuple[str, ...]
    reasons: tuple[str, ...]
    layouts: tuple[str, ...]
    collectives: tuple[str, ...]
    bytes_received: tuple[int, ...]
    #: The ranks that those bytes come from.
    senders: tuple[tuple[int, ...], ...]
    work: tuple[int, ...]
    #: The predicted bytes of activations that are alive while the node runs.
    memory: tuple[int, ...]
    #: The shards of the operand that it exchanges, or else those of its result.
    shard_map: ShardMap | None
    #: For a convolution: "direct", or its Winograd form.
    algorithm: str | None
    #: Whether its result is left on the ranks, for a later graph or call.
    stays_sharded: bool

    @property
    def is_plain(self) -> bool:
        """Whether each rank runs the same op as before, on its shard or on a replicated tensor."""
        is_same = self.algorithm in (None, "direct") and not self.stays_sharded
        return is_same and not self.collectives and set(self.rewrites).issubset(_PLAIN)


@dataclass(frozen=True)
class Node:
    """A node of the captured program, with a report for each set of options."""

    #: Which of the graphs or chunks it is in. Names are unique within one.
    graph: int
    name: str
    op: str
    module: str
    #: Which call of its module this is, from 1. A video decoder makes one for each frame.
    call: int
    source: str
    shapes: tuple[tuple[int, ...], ...]
    type: str
    reports: tuple[NodeReport, ...]
    #: How often the call runs its graph, as a clip does a chunk that repeats.
    runs: int = 1
    #: The index of an earlier node that this one repeats, on other data.
    repeats: int | None = None


def report_nodes(variants: Sequence[Sequence[Origins]], runs: Sequence[int]) -> list[Node]:
    """Report on the nodes of all graphs. ``variants[v][g]`` is graph ``g`` under options ``v``."""
    nodes: list[Node] = []
    first: dict[Hashable, int] = {}
    for graph, plans in enumerate(zip(*variants, strict=True)):
        code, reports = listing(plans[0], "captured", 0), zip(*map(_reports, plans), strict=True)
        for captured, lines, own in zip(plans[0].captured, code, reports, strict=True):
            node = replace(_node(graph, captured, own), runs=runs[graph])
            earlier = first.setdefault(_repeat_key(node, lines[0]), len(nodes))
            nodes.append(node if earlier == len(nodes) else replace(node, repeats=earlier))
    return nodes


def _node(graph: int, captured: fx.Node, reports: tuple[NodeReport, ...]) -> Node:
    type_ = info_of(captured).type
    if captured.op == "output":
        types = tuple(info_of(node).type for node in captured.all_input_nodes)
        type_ = types[0] if len(types) == 1 else types
    shapes = tuple(each.shape for each in leaves(type_, TensorType))
    # Dynamo marks each call of a module after the first, as in "conv@2".
    again = re.search(r"@(\d+)$", next(reversed(info_of(captured).source.nn_module_stack or [""])))
    where = module_path(captured), int(again[1]) + 1 if again else 1, source_line(captured)
    return Node(graph, captured.name, op_name(captured), *where, shapes, type_text(type_), reports)


def _repeat_key(node: Node, line: str) -> Hashable:
    """Return a key that is equal for nodes that do the same in the same place, on any data."""
    reports = tuple((r.rewrites, r.layouts, r.bytes_received, r.work) for r in node.reports)
    arguments = re.sub(r"\b[A-Za-z_]\w*\b(?![=(])", "", line)
    return node.op, node.module, node.source, arguments, reports


def _reports(origins: Origins) -> Iterator[NodeReport]:
    """Yield a report for each captured node. One with no steps has the memory of the one before."""
    plan = origins.planned.plan
    ranks = range(plan.grid.size)
    curves = zip(*(memory_over_time(plan, rank) for rank in ranks), strict=True)
    memory_in = {step.node: live for step, live in zip(plan.steps, curves, strict=True)}
    layout_of = dict(pair for s in plan.steps for pair in zip(s.shards, s.layouts, strict=True))
    memory = (0,) * len(ranks)
    for captured in origins.captured:
        steps, result = origins.steps[captured.name], origins.result_step(captured)
        if steps:
            memory = tuple(map(max, zip(*(memory_in[step.node] for step in steps), strict=True)))
        layouts = result.layouts if result else ()
        yield NodeReport(
            *_rewrites(origins, captured),
            layouts=tuple(map(str, layouts)),
            collectives=tuple(each.kind for step in steps for each in step.collectives),
            bytes_received=tuple(sum(traffic(step, r) for step in steps) for r in ranks),
            senders=tuple(_senders(steps, r) for r in ranks),
            work=tuple(sum(work(step, r) for step in steps) for r in ranks),
            memory=memory,
            shard_map=_exchanged(steps, layout_of) or (ShardMap(layouts[0]) if layouts else None),
            algorithm=_algorithm(origins, captured),
            stays_sharded=not plan.sharded_nodes.isdisjoint(origins.simplified[captured.name]),
        )


def _rewrites(origins: Origins, captured: fx.Node) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the rewrites that a node went through, and the reasons for them."""
    simplified, steps = origins.simplified[captured.name], origins.steps[captured.name]
    if not simplified:
        return (ALGEBRAIC,), (_why_absent(origins, captured),)
    notes = dict.fromkeys(note for node in simplified for note in info_of(node).simplifications)
    found = [(ALGEBRAIC, ", ".join(notes))] if notes else []
    found += [(s.rewrite.value, s.reason) for s in steps if s.rewrite.value not in _PLAIN]
    if not found:
        last = steps or origins.steps[_producer(origins, captured).name]
        is_replicated = all(layout.is_replicated for step in last for layout in step.layouts)
        rewrite = Rewrite.REPLICATED if is_replicated else Rewrite.SHARDED
        found = [(rewrite.value, steps[-1].reason if steps else "")]
    rewrites, reasons = map(dict.fromkeys, zip(*found, strict=True))
    return tuple(rewrites), tuple(filter(None, reasons))


def _algorithm(origins: Origins, captured: fx.Node) -> str | None:
    layers = origins.planned.decisions.winograd_layers
    own = (x for x in origins.simplified[captured.name] if op_name(x) == "aten.convolution")
    kinds = dict.fromkeys(f"Winograd {layers[x]}" if x in layers else "direct" for x in own)
    return " and ".join(kinds) or None


def _senders(steps: Sequence[Step], rank: int) -> tuple[int, ...]:
    fetches = (i for step in steps for i in step.instructions if isinstance(i, Fetch))
    sent = (pair for fetch in fetches for pair in enumerate(fetch.bytes_by_sender(rank)))
    return tuple(sorted({sender for sender, count in sent if count > 0}))


def _producer(origins: Origins, item: fx.Node) -> fx.Node:
    """An item of a tuple has no step of its own, so return the node that computes the tuple."""
    while item.name in origins.steps and not origins.steps[item.name] and item.all_input_nodes:
        item = item.all_input_nodes[0]
    return item


def _why_absent(origins: Origins, captured: fx.Node) -> str:
    """Say why the simplified program has no node for ``captured``."""
    user = next(iter(captured.users), None)
    while user and not origins.simplified[user.name]:
        user = next(iter(user.users), None)
    return f"taken into {user.name}" if user else "nothing reads it any more"


def _exchanged(steps: Sequence[Step], layout_of: dict[Buffer | None, Layout]) -> ShardMap | None:
    """Return the shard map of the first program tensor that these steps send between ranks."""
    fetches = (i for step in steps for i in step.instructions if isinstance(i, Fetch))
    for transfer in (t for fetch in fetches for t in fetch.transfers):
        moves = any(piece.source != piece.target for piece in transfer.route.pieces)
        if moves and transfer.source in layout_of:
            return ShardMap(layout_of[transfer.source], transfer.route)
    return None
