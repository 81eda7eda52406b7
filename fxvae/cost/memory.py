"""Predicts how many bytes of activations are live as a rank runs.

There is one liveness analysis, :func:`_live_bytes`. It is fed from a plan while the search still
compares plans, and from a rank's graph once that exists. Weights, inputs that are not donated
and the workspace of a library's kernels are left out.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxvae.geometry.query_tiles import QueryTiles, elements_of, room_for_tiles, tile_lengths
from fxvae.ir.instructions import Buffer, Call, Fetch, Instruction
from fxvae.ir.local_attention import LOCAL_ATTENTION, reach_by_dim
from fxvae.ir.metadata import info_of, type_of, updates_output_buffer
from fxvae.ir.ops import aten, is_aliasing, is_elementwise
from fxvae.ir.plan import Plan
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, WEIGHTS, workspace_of
from fxvae.support._torch.distributed import functional_collectives

#: A limit must be this many times a predicted peak, for the allocator's rounding and bookkeeping.
HEADROOM = 1.01
#: Views that a reshape must copy.
_SCATTERED = (aten.permute.default, aten.slice.Tensor, aten.select.int, aten.expand.default)


class _Event(NamedTuple):
    """One instruction or node, as the liveness analysis sees it."""

    read: Sequence[Hashable]
    #: Each new tensor, with its bytes or with the tensor that it views.
    made: Sequence[tuple[Hashable, Any]]
    scratch: int = 0


def memory_over_time(plan: Plan, rank: int) -> list[int]:
    """For each step, the most bytes that one rank holds."""
    events = [_Event(i.operands, _made(i, rank), _scratch(i, rank)) for i in plan.instructions]
    inputs = plan.program.inputs
    donated = [plan.given[inputs[place]] for place in plan.program.donated]
    start = _Event([], [(x, x.on(rank).nbytes) for x in donated])
    live = iter(_live_bytes([start, *events, _Event(plan.outputs, [])])[1:])
    peaks: list[int] = []
    for step in plan.steps:
        during = [next(live) for _ in step.instructions]
        peaks.append(max(during, default=peaks[-1] if peaks else 0))
    return peaks


def _made(instruction: Instruction, rank: int) -> list[tuple[Buffer, Any]]:
    if isinstance(instruction, Fetch):
        return [
            (t.result, t.source if t.route.is_slice(rank) else t.result.on(rank).nbytes)
            for t in instruction.transfers
        ]
    viewed = instruction.viewed
    return [(result, viewed or result.on(rank).nbytes) for result in instruction.results]


def _scratch(instruction: Instruction, rank: int) -> int:
    """What an instruction holds only while it runs.

    For a collective that is the receive buffer. The send buffer is gone before the result is made.
    """
    if isinstance(instruction, Call) and instruction.function is LOCAL_ATTENTION:
        return _tiles(instruction, rank) if instruction.runs_on(rank) else 0
    if not (collective := instruction.collective):
        return 0
    return sum(collective.receive_counts(rank)) * collective.dtype.itemsize


def _tiles(call: Call, rank: int) -> int:
    """The bytes of the tiles of local attention, as many as it makes at once."""
    (query, key, value, texts, *_), _ = call.arguments(rank, lambda buffer: buffer.shapes[rank])
    reach = tuple(reach_by_dim(texts).values())
    tiles = list(map(QueryTiles, reach, tile_lengths(reach)))
    elements = min(elements_of(tiles, key, value), room_for_tiles(query, key, value))
    return elements * call.results[0].dtype.itemsize


def may_alias(node: fx.Node) -> bool:
    """Whether a node of a typed graph may share the memory of its first argument."""
    if node.target is operator.getitem:
        return may_alias(node.all_input_nodes[0])
    if node.target is aten.to.dtype:
        return type_of(node).dtype == type_of(node.all_input_nodes[0]).dtype
    is_wait = node.target is functional_collectives.wait_tensor.default
    return is_wait or is_aliasing(node.target)


def storages(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the first one whose memory it may share."""
    found: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        found[node] = found[node.all_input_nodes[0]] if may_alias(node) else node
    return found


def size_of(node: fx.Node) -> int:
    """The bytes of a call's result. A tuple's bytes count at the nodes that pick its items."""
    info = info_of(node)
    is_own = node.op == "call_function" or info.is_donated
    return info.type.nbytes if isinstance(info.type, TensorType) and is_own else 0


def memory_at_nodes(graph: fx.Graph, fused: bool = False) -> list[int]:
    """For each node, the bytes that are live while it runs.

    The nodes of one body run as one call, and its caller holds the arguments until it returns.
    ``fused`` is for a compiler that does not store what it can compute on the way.
    """
    events, nodes = [], list(graph.nodes)
    arguments: list[fx.Node] = []
    for node, following in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
        read, body = node.all_input_nodes, info_of(node).body
        is_in_place = updates_output_buffer(node) and any(map(updates_output_buffer, read))
        made = read[0] if is_in_place or (may_alias(node) and not _copies(node)) else size_of(node)
        if fused and (source := _fused_source(node)):
            made = source
        if body is not None:
            arguments += (x for x in read if info_of(x).body != body)
            if info_of(following).body != body:
                read, arguments = [*read, *arguments], []
        events.append(_Event(read, [(node, made)], _workspace(node)))
    return _live_bytes(events)


def room_left(module: fx.GraphModule, limit: int) -> float:
    """The bytes that a rank's graph leaves of a memory limit, if it runs op by op."""
    return limit / HEADROOM - max(memory_at_nodes(module.graph))


def _workspace(node: fx.Node) -> int:
    if node.target is WEIGHTS:  # The weight is padded, and then laid out.
        weight = type_of(node.all_input_nodes[0])
        return 2 * weight.nbytes
    return workspace_of(node).nbytes if node.target is CONVOLUTION else 0


def _fused_source(node: fx.Node) -> fx.Node | None:
    """If a fusing compiler would not store ``node``, the large operand that it keeps instead."""
    readers = [user for user in node.users if user.target is not aten.slice.Tensor]
    if len(readers) != 1 or info_of(readers[0]).body != info_of(node).body:
        return None
    if not all(map(_is_fusible, (node, *readers))) or not size_of(node):
        return None
    large = [x for x in node.all_input_nodes if 2 * type_of(x).numel > type_of(node).numel]
    stored = [x for x in large if x.target is not aten.expand.default]
    return stored[0] if len(stored) == 1 else None


def _is_fusible(node: fx.Node) -> bool:
    return is_elementwise(node.target) or node.target in (aten.to.dtype, aten.cat.default)


def _copies(node: fx.Node) -> bool:
    """Whether a ``reshape`` or ``contiguous`` has to copy, as its operand is a scattered view."""
    if node.target not in (aten.reshape.default, aten.contiguous.default):
        return False
    source = node.all_input_nodes[0]
    return source.target in _SCATTERED and type_of(source).ndim > 1


def _live_bytes(events: Sequence[_Event]) -> list[int]:
    """For each event, the bytes of all storages between their first write and their last read."""
    storage: dict[Any, Any] = {}
    size: dict[Any, int] = {}
    last_use: dict[Any, int] = {}
    for time, (read, made, _) in enumerate(events):
        for tensor, how in made:
            is_view = not isinstance(how, int)
            storage[tensor] = storage.get(how, how) if is_view else tensor
            size[tensor] = 0 if is_view else how
        for tensor in (*read, *(tensor for tensor, _ in made)):
            last_use[storage.get(tensor, tensor)] = time
    freed = [0] * len(events)
    for tensor, time in last_use.items():
        freed[time] += size.get(tensor, 0)
    live, curve = 0, []
    for (_, made, scratch), released in zip(events, freed, strict=True):
        live += sum(size[tensor] for tensor, _ in made)
        curve.append(live + scratch)
        live -= released
    return curve


class ClipMemory(NamedTuple):
    """What a rank holds while a clip runs chunk by chunk."""

    #: The peak of the largest chunk, its state included.
    chunk: int
    #: Its shards of all results, and those results once they are delivered.
    shards: int
    delivered: int

    @staticmethod
    def of(plans: Sequence[Plan], rank: int) -> ClipMemory:
        """``plans`` has each chunk, and then the plan that delivers its pieces of the results."""
        chunks = {id(plan): plan for plan in plans[::2]}.values()
        return ClipMemory(
            max(max(memory_over_time(plan, rank)) for plan in chunks),
            sum(x.on(rank).nbytes for plan in plans[1::2] for x in plan.given.values()),
            sum(x.on(rank).nbytes for plan in plans[1::2] for x in plan.outputs),
        )

    @property
    def is_late(self) -> bool:
        """Whether it lowers the peak to deliver all pieces after the last chunk."""
        return self.shards < min(self.chunk, self.delivered)

    @property
    def peak(self) -> int:
        if self.is_late:
            return self.shards + max(self.chunk, self.delivered)
        return self.chunk + self.delivered
