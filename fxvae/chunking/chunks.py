"""Makes a program of each chunk's pieces, and finds the one that repeats."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import fx

from fxvae.chunking.cut import Cut, padding_at
from fxvae.chunking.timeline import ALWAYS, END, Timeline
from fxvae.cost.memory import storages
from fxvae.cost.work import is_heavy
from fxvae.errors import InputError
from fxvae.ir.builder import add_node
from fxvae.ir.digest import constant_key, digest, program_digest
from fxvae.ir.metadata import NodeInfo, info_of, type_of
from fxvae.ir.ops import aten, is_random, outputs_of
from fxvae.ir.program import Program
from fxvae.ir.provenance import describe
from fxvae.simplify.local_attention import find_local_attention
from fxvae.simplify.rewriter import copy_program


class NotCausal(InputError):
    """A program cannot run chunk by chunk. The message completes "It cannot, as ..."."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """What runs for one chunk of frames. The state is a list of tensors, the oldest first.

    The program takes the clip's inputs and then the state that it ``reads``. It returns its piece
    of each result, and then new state, which is appended to the state that it ``carries`` on. All
    of that stays sharded. New state may be written over what had its place, unless that is carried.
    """

    program: Program
    reads: tuple[int, ...]
    carries: tuple[int, ...]
    #: The dim of each result along which its pieces are joined.
    dims: tuple[int, ...]
    #: A hash of how each result is computed, and of each node, whichever chunk this is.
    result_hashes: tuple[int, ...]
    node_hashes: frozenset[int]
    #: The hashes of its reads of padding, which the program does not tell apart.
    paddings: frozenset[int]

    @cached_property
    def key(self) -> str:
        """Equal for two chunks that may share their plans."""
        program = self.program
        used = (program.constants[str(n.target)] for n in program.graph.find_nodes(op="get_attr"))
        facts = *map(type_of, program.inputs), *map(constant_key, used), self.reads, self.carries
        return digest([program_digest(program), *facts])

    @cached_property
    def delivery(self) -> Program:
        """The program that takes the pieces of the results to where the caller wants them."""
        graph, count = fx.Graph(), len(self.dims)
        infos = (NodeInfo(type_of(x), is_donated=True) for x in self.program.outputs[:count])
        graph.output(tuple(add_node(graph, "placeholder", "frames", (), {}, i) for i in infos))
        orders, places = self.program.dim_orders[:count], frozenset(range(count))
        return Program(graph, {}, (True,) * count, (), orders, donated=places)

    def repeats(self, other: Chunk) -> bool:
        return self.key == other.key and self.paddings == other.paddings

    def is_within(self, other: Chunk) -> bool:
        """Whether this one does what ``other`` does, but for state that the clip's end drops."""
        return self.result_hashes == other.result_hashes and self.node_hashes <= other.node_hashes


@dataclass(frozen=True)
class Chunks:
    """The chunks of a clip of a certain length."""

    chunks: Sequence[Chunk]
    #: The chunks that a clip of any length goes through again and again. Mostly there is one.
    cycle: range | None

    def at(self, position: int) -> Chunk:
        """Return the chunk at a position in a clip that is longer than that."""
        if (cycle := self.cycle) and position >= cycle.start:
            position = cycle[(position - cycle.start) % len(cycle)]
        return self.chunks[position]

    def extends(self, shorter: Chunks) -> bool:
        """Whether a shorter clip's chunks are the first of these, state aside in its last half."""
        pairs = list(zip(shorter.chunks, self.chunks, strict=False))
        is_same = all(a.key == b.key for a, b in pairs[: len(pairs) // 2])
        return is_same and all(a.is_within(b) for a, b in pairs)


def cut_into_chunks(program: Program, place: int, dim: int, lengths: Sequence[int]) -> Chunks:
    """Cut the input at ``place`` into ``lengths`` along ``dim``, and the program with it."""
    if random := next(filter(is_random, program.graph.nodes), None):
        raise NotCausal(f"{describe(random)} draws noise for the whole clip at once")
    if program.mutated:
        raise NotCausal(f"it writes to {program.inputs[program.mutated[0]].name}")
    # Attention under a causal mask then reads only the frames that it sees.
    program = find_local_attention(copy_program(program))
    cut = Cut(program, place, Timeline.of(dim, ((n, chunk) for chunk, n in enumerate(lengths))))
    timelines = [_checked(cut, output, len(lengths)) for output in program.outputs]
    timed = list(zip(program.outputs, timelines, strict=True))
    results = [[cut.take(x, t.dim, t.pieces[k]) for x, t in timed] for k in range(len(lengths))]
    splitter = _Splitter(program, cut, results, tuple(each.dim for each in timelines))
    chunks = [splitter.chunk(number) for number in range(len(lengths))]
    return Chunks(chunks, _cycle(chunks, splitter.reach))


def chunk_program(
    graph: fx.Graph, like: Program, results: int, reads: Sequence[int], carries: Sequence[int]
) -> Program:
    """Return a chunk's program. Its first inputs and outputs are ``like``'s, the others state."""
    inputs, outputs = graph.find_nodes(op="placeholder"), outputs_of(graph)
    given = len(inputs) - len(reads)
    # By their places in the state: the outputs that are new there, and the inputs that leave it.
    new = dict(enumerate(range(results, len(outputs)), len(carries)))
    leaving = {slot: place for place, slot in enumerate(reads, given) if slot not in carries}
    state_orders = (tuple(range(type_of(x).ndim)) for x in outputs[results:])
    return Program(
        graph,
        like.constants,
        activations=(*like.activations[:given], *[True] * (len(inputs) - given)),
        mutated=(),
        dim_orders=(*like.dim_orders[:results], *state_orders),
        sharded_outputs=frozenset(range(len(outputs))),
        donated=frozenset(range(given, len(inputs))),
        replaced_by={place: new[slot] for slot, place in leaving.items() if slot in new},
    )


def _return_unshared(graph: fx.Graph, results: list[fx.Node], state: list[fx.Node]) -> None:
    """End a graph. Each tensor of the state gets its own memory, for a later chunk to overwrite."""
    storage, outputs = storages(graph), list(results)
    taken = {storage[x] for x in (*graph.find_nodes(op="placeholder"), *results)}
    for x in state:
        if x.target is aten.slice.Tensor or storage[x] in taken:  # A slice would keep all frames.
            with graph.inserting_after(x) if x.op == "call_function" else nullcontext():
                info = info_of(x)
                outputs.append(add_node(graph, "call_function", aten.clone.default, (x,), {}, info))
        else:
            taken.add(storage[x])
            outputs.append(x)
    graph.output(tuple(outputs))


def _checked(cut: Cut, output: fx.Node, count: int) -> Timeline:
    """Return the timeline of a result, if each chunk adds to it, and the last two equally."""
    timeline = cut.when(output)
    order = [run.chunk for run in timeline.runs] if isinstance(timeline, Timeline) else []
    if isinstance(timeline, Timeline) and order == list(range(count)) and _ends_evenly(timeline):
        return timeline
    if mixer := next((x for x in cut.mixers if cut.when(x) == count - 1), None):
        raise NotCausal(f"{describe(mixer)} mixes earlier frames with later ones")
    layers = (x for x, own in cut.timelines.items() if is_heavy(x) and not _ends_evenly(own))
    if ahead := next(layers, None):
        raise NotCausal(f"{describe(ahead)} reads later frames")
    raise NotCausal("its result does not grow by the same frames with each frame of its input")


def _ends_evenly(timeline: Timeline) -> bool:
    """Whether the last chunk completes no more than the one before."""
    *_, before, last = timeline.pieces.values()
    return timeline.last != END and len(before) == len(last)


def _cycle(chunks: Sequence[Chunk], reach: int) -> range | None:
    """Find the shortest run of chunks that repeats to the end, and at least once in full."""
    # A chunk's state is complete only if all chunks that could read it are in the clip.
    complete = len(chunks) - reach
    for period in range(1, complete // 2 + 1):
        start = complete - period
        while start and chunks[start - 1].repeats(chunks[start - 1 + period]):
            start -= 1
        found = Chunks(chunks, range(start, start + period))
        ends_alike = all(chunks[i].is_within(found.at(i)) for i in range(complete, len(chunks)))
        # A short run at the end may be part of a longer cycle, so the run must be most of the clip.
        if ends_alike and start + 2 * period <= complete and start <= len(chunks) // 2:
            return found.cycle
    return None


def _slices_first(graph: fx.Graph) -> list[fx.Node]:
    """Put each slice right after its source, so that no order depends on who asked for it first."""
    places: dict[fx.Node, tuple[Any, ...]] = {}
    for place, node in enumerate(graph.nodes):
        is_slice = node.target is aten.slice.Tensor
        places[node] = (*places[node.args[0]], *node.args[1:]) if is_slice else (place,)
    return sorted(places, key=places.__getitem__)


class _Splitter:
    """Sorts the nodes of a cut that some result needs into chunks."""

    def __init__(
        self,
        program: Program,
        cut: Cut,
        results: Sequence[Sequence[fx.Node]],
        dims: tuple[int, ...],
    ) -> None:
        self._program, self._cut, self._results, self._dims = program, cut, results, dims
        #: For each node that is needed, the chunks that read it.
        readers: dict[fx.Node, set[int]] = {}
        for number, own in enumerate(results):
            for node in own:
                readers.setdefault(node, set()).add(number)
        for node in reversed(cut.graph.nodes):
            chunk = cut.chunk_of[node]
            for x in node.all_input_nodes if node in readers else ():
                readers.setdefault(x, set()).update(readers[node] if chunk == ALWAYS else [chunk])
        self._readers = {x: readers[x] for x in _slices_first(cut.graph) if x in readers}
        lags = {x: max(own) - cut.chunk_of[x] for x, own in self._readers.items()}
        kept = [x for x, lag in lags.items() if lag and cut.chunk_of[x] != ALWAYS]
        self._kept = sorted(kept, key=cut.chunk_of.__getitem__)
        #: How many chunks back a chunk reads at most.
        self.reach = max(map(lags.__getitem__, kept), default=0)

    def chunk(self, number: int) -> Chunk:
        cut, program, graph = self._cut, self._program, fx.Graph()
        before, after = self._state(number), self._state(number + 1)
        reads = [i for i, x in enumerate(before) if number in self._readers[x]]
        copies: dict[fx.Node, fx.Node] = {}
        hashes: dict[fx.Node, int] = {}

        def take_in(x: fx.Node, name: str, identity: Hashable) -> None:
            info = NodeInfo(type_of(x), is_donated=ALWAYS < cut.chunk_of[x] < number)
            copies[x] = add_node(graph, "placeholder", name, (), {}, info)
            hashes[x] = hash((identity, type_of(x)))

        for x, place in cut.places.items():
            if cut.chunk_of[x] in (ALWAYS, number):
                take_in(x, str(x.target), place)
        for place in reads:
            take_in(before[place], f"state_{place}", cut.chunk_of[before[place]] - number)
        for node, readers in self._readers.items():
            chunk = cut.chunk_of[node]
            if node not in copies and (number in readers if chunk == ALWAYS else chunk == number):
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                if node.target is padding_at:
                    copies[node] = copies[node.all_input_nodes[0]]
                else:
                    info = info_of(node)
                    copies[node] = add_node(graph, node.op, node.target, args, kwargs, info)
                operands = fx.map_arg((node.args, node.kwargs), hashes.__getitem__)
                op: Hashable = node.target
                if node.op == "get_attr":
                    op = constant_key(program.constants[str(node.target)])
                hashes[node] = hash((op, repr(operands)))

        results, new = self._results[number], [x for x in after if cut.chunk_of[x] == number]
        _return_unshared(graph, [copies[x] for x in results], [copies[x] for x in new])
        carries = tuple(i for i, x in enumerate(before) if max(self._readers[x]) > number)
        own = chunk_program(graph, program, len(results), reads, carries)
        result_hashes = tuple(hashes[x] for x in results)
        paddings = frozenset(each for x, each in hashes.items() if x.target is padding_at)
        node_hashes = frozenset(hashes.values())
        return Chunk(own, tuple(reads), carries, self._dims, result_hashes, node_hashes, paddings)

    def _state(self, number: int) -> list[fx.Node]:
        """Return what earlier chunks have made for chunk ``number`` and those after it."""
        return [x for x in self._kept if self._cut.chunk_of[x] < number <= max(self._readers[x])]
