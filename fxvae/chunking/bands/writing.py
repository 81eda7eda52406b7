"""Writes the steps of a program that runs in segments."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from torch import fx

from fxvae.chunking.bands.script import Part, Slot, Step, renamed
from fxvae.chunking.bands.segments import Segment, Segments
from fxvae.chunking.bands.steps import StepWriter, constant, piece_slot, whole_slot
from fxvae.chunking.bands.sweep import Goals, Sweep
from fxvae.chunking.writer import resized
from fxvae.ir.metadata import type_of
from fxvae.ir.program import Program


def output_slot(place: int) -> Slot:
    """Where a chunk's steps leave one of the outputs that are its new state."""
    return "output", place


def write_steps(
    found: Segments, height: int, segments: Sequence[Segment], state: Collection[int] = ()
) -> list[Step]:
    """Return the steps. The outputs at the places ``state`` go to the table, as a chunk's do."""
    writer = _Writer(found, height, state)
    for segment, following in zip(segments, [*segments[1:], None], strict=True):
        if segment.is_banded:
            writer.banded(segment.span, following.span if following and following.is_banded else ())
        else:
            writer.whole(segment.span)
    writer.end()
    return writer.steps


def outputs_at_the_end(program: Program) -> set[int]:
    """Return the outputs that must come whole from one step, as they may stay sharded."""
    return {*program.sharded_outputs, *range(len(program.mutated))}


class _Writer:
    """Knows in which form the table has each tensor, and changes that as the segments need it."""

    def __init__(self, found: Segments, height: int, state: Collection[int]) -> None:
        self._found, self._axis, self._height, self._state = found, found.axis, height, state
        self.steps: list[Step] = []
        program = self._axis.program
        self._wholes = {program.inputs[place] for place in program.donated}
        self._in_pieces: set[fx.Node] = set()
        #: The norms whose factors are in the table.
        self._known: set[fx.Node] = set()
        self._last = outputs_at_the_end(program)
        self._undelivered = dict(enumerate(program.outputs))

    def whole(self, span: range) -> None:
        nodes = self._axis.nodes[span.start : span.stop]
        writer, own = StepWriter(self._axis), set(nodes)
        self._join(x for node in nodes for x in node.all_input_nodes if x not in own)
        for node in nodes:
            writer.compute(node)
        for place, x in self._results_among(own):
            writer.deliver(constant(Part(place)), writer.whole(x))
        for x in filter(own.__contains__, self._found.live_at(span.stop)):
            writer.write(constant(whole_slot(x)), writer.whole(x))
            self._wholes.add(x)
        self.steps.append(writer.finish().step())

    def banded(self, span: range, following: Iterable[int]) -> None:
        """Sweep for each norm and wrap, and then for the checkpoint and the norms that read it."""
        axis, nodes = self._axis, self._axis.nodes[span.start : span.stop]
        own = set(nodes)
        wholes = [x for node in nodes for x in axis.rows[node].wholes]
        self._join(wholes)
        reads = (read.operand for node in nodes for read in axis.rows[node].reads)
        self._cut((x for x in reads if x not in own), keeping=wholes)
        for node in nodes:
            if node in axis.norms and node not in self._known:
                self._sweep(nodes, Goals(norms=[node]))
            if wraps := axis.wraps(node):
                self._sweep(nodes, Goals(wraps=wraps))
        stored = list(filter(own.__contains__, self._found.live_at(span.stop)))
        later = (axis.nodes[place] for place in following)
        norms = [x for x in later if x in axis.norms and x.args[0] in stored]
        self._sweep(nodes, Goals(stored, self._results_among(own), norms))
        self._in_pieces.update(stored)

    def end(self) -> None:
        """Return the outputs that no segment has delivered."""
        program, outputs = self._axis.program, self._undelivered
        self._join(outputs.values())
        # New state that is in the table already only changes its name.
        computed = (i for i in self._state if outputs[i].op == "call_function")
        moved = {outputs[i]: i for i in computed if self._axis.is_stored(outputs[i])}
        if outputs := {i: x for i, x in outputs.items() if moved.get(x) != i}:
            writer = StepWriter(self._axis)
            for place in program.mutated:
                writer.whole(program.inputs[place])
            for place, x in outputs.items():
                if place in self._state:
                    writer.write(constant(output_slot(place)), writer.whole(x))
                else:
                    writer.deliver(constant(Part(place)), writer.whole(x))
            self.steps.append(writer.finish(role="band" if self._state else "end").step())
        slots = {whole_slot(x): output_slot(place) for x, place in moved.items()}
        self.steps = [renamed(step, slots) for step in self.steps] if slots else self.steps

    def _results_among(self, nodes: Collection[fx.Node]) -> list[tuple[int, fx.Node]]:
        found = [(i, x) for i, x in self._undelivered.items() if x in nodes and i not in self._last]
        for place, _ in found:
            del self._undelivered[place]
        return found

    def _sweep(self, nodes: Sequence[fx.Node], goals: Goals) -> None:
        self.steps += Sweep(self._axis, self._height, nodes, goals).steps()
        self._known.update(goals.norms)

    def _pieces(self, x: fx.Node) -> tuple[int, list[tuple[Slot, range]]]:
        dim, cuts = self._axis.dims[x], self._axis.cuts(x, self._height)
        assert dim is not None
        return dim, [(piece_slot(x, band), rows) for band, rows in enumerate(cuts) if rows]

    def _cut(self, tensors: Iterable[fx.Node], keeping: Collection[fx.Node]) -> None:
        for x in dict.fromkeys(tensors):
            if x in self._wholes and x not in self._in_pieces:
                writer, (dim, pieces) = StepWriter(self._axis), self._pieces(x)
                for slot, rows in pieces:
                    writer.write(constant(slot), writer.narrow(writer.whole(x), dim, rows))
                self.steps.append(writer.finish().step())
                self._in_pieces.add(x)
                if x not in keeping:
                    self._wholes.remove(x)

    def _join(self, tensors: Iterable[fx.Node]) -> None:
        for x in dict.fromkeys(tensors):
            if x in self._in_pieces and x not in self._wholes:
                writer, (dim, pieces) = StepWriter(self._axis), self._pieces(x)
                types = (resized(type_of(x), dim, len(rows)) for _, rows in pieces)
                parts = list(map(writer.read, (constant(slot) for slot, _ in pieces), types))
                writer.write(constant(whole_slot(x)), writer.joined(parts, dim))
                self.steps.append(writer.finish().step())
                self._wholes.add(x)
                self._in_pieces.remove(x)
