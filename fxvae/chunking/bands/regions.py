"""Takes a region of a clip through all of its chunks, and then the next, so that caches shrink.

The *head* of a chunk is all up to the last op that sees the whole frame. The heads run first, and
their results are kept. The rest, the *tail*, runs for one region at a time. Regions hand each other
nothing, so each computes again the margin that its convolutions read.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import fx

from fxvae.chunking.bands.axis import Axis
from fxvae.chunking.bands.clip import Clip, Turn
from fxvae.chunking.bands.script import Part, Slot, Step
from fxvae.chunking.bands.steps import StepWriter, constant, whole_slot
from fxvae.chunking.bands.sweep import hull, rows_among
from fxvae.chunking.bands.writing import output_slot
from fxvae.chunking.chunks import Chunk
from fxvae.chunking.writer import resized
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import ancestors
from fxvae.ir.types import TensorType


@dataclass(frozen=True, eq=False)
class Halves:
    """A chunk's program, divided."""

    axis: Axis
    #: The nodes of the head, and the state that it reads.
    head: frozenset[fx.Node]
    tail: Sequence[fx.Node]

    @property
    def crossing(self) -> list[fx.Node]:
        """The tensors that the head computes for the tail."""
        read = dict.fromkeys(x for node in self.tail for x in node.all_input_nodes)
        return [x for x in read if x in self.head and x.op == "call_function"]


class Regions:
    """The steps of a whole clip. ``axes`` follows one dim through each distinct chunk."""

    def __init__(self, clip: Clip, axes: Mapping[Chunk, Axis]) -> None:
        self._turns, self._results = clip.turns, len(clip.chunks[0].dims)
        self.halves: list[Halves] = []
        #: The state that is kept whole. For the other, the dim along which its readers cut it.
        self._whole: set[Slot] = set()
        dims: dict[Slot, int | None] = {}
        known: dict[Hashable, Halves] = {}
        for turn in reversed(self._turns):
            axis = axes[turn.chunk]
            inputs, outputs = axis.program.inputs, axis.program.outputs
            needed = frozenset(
                outputs[i]
                for i, slot in turn.writes.items()
                if slot in self._whole or (slot in dims and dims[slot] != axis.dims.get(outputs[i]))
            )
            if (axis, needed) not in known:
                known[axis, needed] = _divided(axis, needed)
            self.halves.insert(0, halves := known[axis, needed])
            own = set(halves.tail)
            self._whole.update(slot for i, slot in turn.writes.items() if outputs[i] not in own)
            self._whole.update(slot for i, slot in turn.reads.items() if inputs[i] in halves.head)
            dims |= {slot: axis.dims[inputs[i]] for i, slot in turn.reads.items()}
        self._read = set(dims)

    @property
    def is_possible(self) -> bool:
        """Whether the tails make all results."""
        return all(
            set(each.axis.program.outputs[: self._results]) <= set(each.tail)
            for each in self.halves
        )

    def heads(self) -> Iterator[Step]:
        made: dict[Hashable, Step] = {}
        for number, (turn, halves) in enumerate(zip(self._turns, self.halves, strict=True)):
            kept = tuple(i for i, s in turn.writes.items() if s in self._whole and s in self._read)
            if kept or halves.crossing:
                if (halves, kept) not in made:
                    made[halves, kept] = _head(halves, kept)
                yield turn.placed(made[halves, kept], self._slots(number))

    def tails(self, region: int, count: int) -> list[Step]:
        """Return the steps of one of ``count`` regions."""
        # From the last chunk back, as each makes the rows of the state that later ones read.
        held: dict[Slot, range] = {}
        known: dict[Hashable, dict[fx.Node, range]] = {}
        keys: list[tuple[Halves, tuple[tuple[int, range], ...]]] = []
        for turn, halves in zip(reversed(self._turns), reversed(self.halves), strict=True):
            axis = halves.axis
            inputs, outputs = axis.program.inputs, axis.program.outputs
            goals = [(i, _cut(axis.size(outputs[i]), region, count)) for i in range(self._results)]
            goals += (
                (i, held[s]) for i, s in turn.writes.items() if s in held and s not in self._whole
            )
            keys.insert(0, key := (halves, tuple(goal for goal in goals if goal[1])))
            if key not in known:
                known[key] = _needed(*key)
            for i, slot in turn.reads.items():
                if inputs[i] in known[key]:
                    held[slot] = hull([held.get(slot, range(0)), known[key][inputs[i]]])

        steps: list[Step] = []
        made: dict[Hashable, list[Step]] = {}
        for number, (turn, key) in enumerate(zip(self._turns, keys, strict=True)):
            cut = (i for i, slot in turn.reads.items() if slot in held and slot not in self._whole)
            state = tuple((i, held[turn.reads[i]]) for i in cut)
            if (key, state) not in made:
                made[key, state] = _tail(*key, known[key], dict(state), self._results)
            slots = self._slots(number)
            steps += (turn.placed(step, slots) for step in made[key, state])
        return steps

    def _slots(self, number: int) -> dict[Slot, Slot]:
        halves = self.halves[number]
        crossing: dict[Slot, Slot] = {
            whole_slot(x): ("head", number, x.name) for x in halves.crossing
        }
        return crossing | state_slots(self._turns[number], halves.axis)


def state_slots(turn: Turn, axis: Axis) -> dict[Slot, Slot]:
    """Return the clip's slots for those in which a chunk's steps have its state."""
    inputs = axis.program.inputs
    reads = {whole_slot(inputs[i]): slot for i, slot in turn.reads.items()}
    return reads | {output_slot(i): slot for i, slot in turn.writes.items()}


def _divided(axis: Axis, needed: Collection[fx.Node]) -> Halves:
    """Divide a chunk, of which later heads need some outputs."""
    seeing_all = [x for x in axis.nodes if x not in axis.rows or x in axis.norms or axis.wraps(x)]
    seen_whole = [x for rows in axis.rows.values() for x in rows.wholes]
    head = frozenset(filter(axis.dims.__contains__, ancestors([*needed, *seeing_all, *seen_whole])))
    return Halves(axis, head, [x for x in axis.nodes if x not in head])


def _cut(size: int, region: int, count: int) -> range:
    step = -(-size // count)
    return [range(*ends) for ends in pairwise([*range(0, size, step), *[size] * count])][region]


def _needed(halves: Halves, goals: Sequence[tuple[int, range]]) -> dict[fx.Node, range]:
    """Return the rows of each tensor of the table or the tail that some rows of outputs need."""
    axis, rows = halves.axis, dict[fx.Node, range]()

    def need(x: fx.Node, span: range) -> None:
        if span and axis.is_stored(x):
            rows[x] = hull([rows.get(x, span), span])

    outputs = axis.program.outputs
    for place, span in goals:
        need(outputs[place], span)
    for node in filter(rows.__contains__, reversed(halves.tail)):
        for read in axis.rows[node].reads:
            need(read.operand, read.rows(rows[node]))
    return rows


def _head(halves: Halves, kept: Sequence[int]) -> Step:
    writer, outputs = StepWriter(halves.axis), halves.axis.program.outputs
    for node in filter(halves.head.__contains__, halves.axis.nodes):
        writer.compute(node)
    for x in halves.crossing:
        writer.write(constant(whole_slot(x)), writer.whole(x))
    for place in kept:
        writer.write(constant(output_slot(place)), writer.whole(outputs[place]))
    return writer.finish().step()


def _tail(
    halves: Halves,
    goals: Sequence[tuple[int, range]],
    needed: Mapping[fx.Node, range],
    state: Mapping[int, range],
    results: int,
) -> list[Step]:
    """Write a region's steps for one chunk. ``state`` has the rows of what is not kept whole.

    A first step cuts the region out of what is whole, so that all inner regions share the second.
    """
    axis, tail = halves.axis, set(halves.tail)
    cutter, writer, outputs = StepWriter(axis), StepWriter(axis), axis.program.outputs
    pieces: dict[fx.Node, tuple[range, fx.Node]] = {}

    def dim_of(x: fx.Node) -> int:
        dim = axis.dims[x]
        assert dim is not None
        return dim

    def type_with(x: fx.Node, dim: int, rows: range) -> TensorType:
        return resized(type_of(x), dim, len(rows))  # type: ignore[no-any-return]

    def piece(x: fx.Node, dim: int, rows: range) -> fx.Node:
        if x in pieces:
            return rows_among(writer, [pieces[x]], dim, rows)
        if axis.is_given(x):
            part = Part(axis.places[x]).narrowed(dim, rows)
            return writer.take(constant(part), type_with(x, dim, rows))
        return writer.narrow(writer.whole(x), dim, rows)

    sources = [x for x in needed if x not in tail]
    whole = [x for x in sources if axis.places.get(x) not in state]
    for x in sources:
        rows, slot = needed[x], constant(whole_slot(x))
        if x in whole:
            slot = constant((x.name, "region"))
            cutter.write(slot, cutter.narrow(cutter.whole(x), dim_of(x), rows))
        else:
            rows = state[axis.places[x]]
        pieces[x] = rows, writer.read(slot, type_with(x, dim_of(x), rows))
    for node in filter(needed.__contains__, halves.tail):
        rows, how = needed[node], axis.rows[node]
        writer.info = info_of(node)._replace(owner=None)
        given = [piece(x, dim, span) for x, dim, of, _ in how.reads if (span := of(rows))]
        pieces[node] = rows, how.make(writer, given, rows)
        for place, span in (goal for goal in goals if outputs[goal[0]] is node):
            new = piece(node, dim_of(node), span)
            if place < results:
                writer.deliver(constant(Part(place).narrowed(dim_of(node), span)), new)
            else:
                writer.write(constant(output_slot(place)), new)
    return [
        each.finish().step() for each, has_work in ((cutter, whole), (writer, goals)) if has_work
    ]
