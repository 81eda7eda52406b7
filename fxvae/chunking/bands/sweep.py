"""Writes one loop over the bands. No row is computed twice in it.

Each node runs just as far ahead as its readers need, and keeps the few rows that they will read
again in a later band. Bands that do the same share one program: mostly all but the first and last.
The exception is rows that wrap around, as under a circular pad: a short sweep makes those first.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import fx

from fxvae.chunking.bands.axis import Axis
from fxvae.chunking.bands.norms import Moments, scale_and_shift, with_rows
from fxvae.chunking.bands.rows import Read
from fxvae.chunking.bands.script import Part, Slot, Step
from fxvae.chunking.bands.steps import PerBand, StepWriter, Template, constant, piece_slot
from fxvae.chunking.writer import resized
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.partition.strategies.formulas import accumulation_dtype

_NONE = range(0)


@dataclass(frozen=True)
class Goals:
    """What a sweep is for."""

    #: The tensors that it puts into the table, piece by piece.
    stored: Sequence[fx.Node] = ()
    #: The call's results that it delivers, by their places.
    delivered: Sequence[tuple[int, fx.Node]] = ()
    #: The norms whose factors it finds.
    norms: Sequence[fx.Node] = ()
    #: The reads whose wrapped rows it puts into the table. It makes only what those depend on.
    wraps: Sequence[Read] = ()

    @property
    def tensors(self) -> list[fx.Node]:
        inputs = (norm.all_input_nodes[0] for norm in self.norms)
        return [*self.stored, *(x for _, x in self.delivered), *inputs]


class _Progress(NamedTuple):
    """The rows of a tensor in one band: those kept from earlier, the new, and those kept on."""

    old: range
    new: range
    kept: range


#: A read, with its rows in each band.
_Demand = tuple[Read, Sequence[range]]


class Sweep:
    """Computes ``goals`` by way of any of ``nodes``. All other data must be in the table."""

    def __init__(self, axis: Axis, height: int, nodes: Sequence[fx.Node], goals: Goals) -> None:
        self._axis, self._height, self._goals = axis, height, goals
        self._count = axis.count(height)
        self._cuts: dict[fx.Node, list[range]] = {}
        self._targets = {x: self._target(x) for x in goals.tensors}
        self._progress: dict[fx.Node, list[_Progress]] = {}
        self._demands: dict[fx.Node, list[_Demand]] = {}
        self._ends = list(map(self._end, goals.wraps))
        self._results = [*self._targets.values(), *self._ends]
        wanted: dict[fx.Node, list[Sequence[range]]] = {}
        for read, rows in self._results:
            wanted.setdefault(read.operand, []).append(rows)
        for node in filter(wanted.__contains__, reversed(nodes)):
            progress = _rolled([hull(each) for each in zip(*wanted[node], strict=True)])
            self._progress[node], self._demands[node] = progress, []
            for read in axis.rows[node].reads:
                rows = [read.rows(new) if new else _NONE for _, new, _ in progress]
                self._demands[node].append((read, rows))
                if not read.wrapped and any(rows):
                    wanted.setdefault(read.operand, []).append(rows)
        self._nodes = list(reversed(self._progress))

    def steps(self) -> Iterator[Step]:
        templates: dict[Hashable, Template] = {}
        for band in range(self._count):
            if any(rows[band] for _, rows in self._results):
                if (key := tuple(self._signature(band))) not in templates:
                    templates[key] = self._write(band)
                yield templates[key].step(band)

    def _target(self, x: fx.Node) -> _Demand:
        dim = self._axis.dims[x]
        assert dim is not None
        return Read(x, dim), self._cuts_of(x)

    def _end(self, read: Read) -> _Demand:
        """Ask for the first rows of a tensor in the first band, or for its last in the last."""
        assert read.wrapped
        turn = self._count - 1 if read.wrapped.start else 0
        rows = [read.wrapped if band == turn else _NONE for band in range(self._count)]
        return Read(read.operand, read.dim), rows

    def _cuts_of(self, x: fx.Node) -> list[range]:
        if x not in self._cuts:
            self._cuts[x] = self._axis.cuts(x, self._height)
        return self._cuts[x]

    def _signature(self, band: int) -> Iterator[Hashable]:
        """Yield all that a band's program depends on, with rows counted from within the band."""
        for node in self._nodes:
            old, new, kept = self._progress[node][band]
            yield len(old), len(kept), self._axis.rows[node].form(new) if new else None
            yield from (self._whence(each, band) for each in self._demands[node])
        for demand in self._results:
            yield self._whence(demand, band)
        for norm in self._goals.norms:
            yield self._turn(norm, band)

    def _whence(self, demand: _Demand, band: int) -> Hashable:
        """Say where :meth:`_piece` finds some rows."""
        x, rows = demand[0].operand, demand[1][band]
        if not rows:
            return None
        if demand[0].wrapped:
            return rows
        if x in self._progress:
            old, new, _ = self._progress[x][band]
            return rows.start - (old or new).start, len(rows)
        if self._axis.is_stored(x):
            return tuple((i - band, len(cut), span) for i, cut, span in self._overlaps(x, rows))
        return len(rows) if self._axis.is_given(x) or x.target is aten.full.default else rows

    def _overlaps(self, x: fx.Node, rows: range) -> Iterator[tuple[int, range, range]]:
        """Yield each stored piece that has some of the rows: its band, its rows, and where."""
        for band, cut in enumerate(self._cuts_of(x)):
            if cut.start >= rows.stop:
                return
            if span := _within(cut, rows):
                yield band, cut, span

    def _turn(self, norm: fx.Node, band: int) -> tuple[bool, bool]:
        """Whether a band has the first rows of a norm's input, and whether the last."""
        x = norm.all_input_nodes[0]
        rows = self._cuts_of(x)[band]
        return rows.start == 0, rows.stop == self._axis.size(x)

    def _write(self, band: int) -> Template:
        writer, goals = StepWriter(self._axis), self._goals
        held: dict[fx.Node, list[tuple[range, fx.Node]]] = {}
        for node in self._nodes:
            self._advance(writer, node, band, held)

        def piece(x: fx.Node) -> fx.Node | None:
            demand = self._targets[x]
            return self._piece(writer, demand, band, held) if demand[1][band] else None

        for place, x in goals.delivered:
            if new := piece(x):
                writer.deliver(_part(place, self._targets[x]), new)
        for x in goals.stored:
            if new := piece(x):
                writer.write(_nearby_piece(x, 0), new)
        for norm in goals.norms:
            if new := piece(norm.all_input_nodes[0]):
                self._gather_moments(writer, norm, new, band)
        for end in self._ends:
            if rows := end[1][band]:
                writer.write(_end_slot(end[0].operand, rows), self._piece(writer, end, band, held))
        return writer.finish(band)

    def _advance(
        self,
        writer: StepWriter,
        node: fx.Node,
        band: int,
        held: dict[fx.Node, list[tuple[range, fx.Node]]],
    ) -> None:
        """Compute a node's new rows, and keep those that later bands read."""
        (old, new, kept), dim = self._progress[node][band], self._axis.dims[node]
        assert dim is not None
        writer.info, slot = info_of(node)._replace(owner=None), constant((node.name, "rows"))
        held[node] = []
        if old:
            held[node].append((old, writer.read(slot, resized(type_of(node), dim, len(old)))))
        if new:
            demands = (each for each in self._demands[node] if each[1][band])
            pieces = [self._piece(writer, each, band, held) for each in demands]
            if node in self._axis.norms:
                pieces += (writer.read(constant(s), _moment_type(node)) for s in _factors(node))
            held[node].append((new, self._axis.rows[node].make(writer, pieces, new)))
        if kept:
            writer.write(slot, rows_among(writer, held[node], dim, kept))

    def _piece(
        self,
        writer: StepWriter,
        demand: _Demand,
        band: int,
        held: Mapping[fx.Node, Sequence[tuple[range, fx.Node]]],
    ) -> fx.Node:
        (x, dim, _, wrapped), rows, axis = demand[0], demand[1][band], self._axis
        if wrapped and axis.is_stored(x):
            end = writer.read(_end_slot(x, wrapped), resized(type_of(x), dim, len(wrapped)))
            return rows_among(writer, [(wrapped, end)], dim, rows)
        if x in held:
            return rows_among(writer, held[x], dim, rows)
        if axis.is_stored(x):
            pieces = [
                (
                    cut,
                    writer.read(
                        _nearby_piece(x, i - band), resized(type_of(x), dim, len(cut)), band
                    ),
                )
                for i, cut, _ in self._overlaps(x, rows)
            ]
            return rows_among(writer, pieces, dim, rows)
        if axis.is_given(x):
            type_ = resized(type_of(x), dim, len(rows))
            return writer.take(_part(axis.places[x], demand), type_, band)
        return writer.narrow(writer.whole(x), dim, rows)

    def _gather_moments(self, writer: StepWriter, norm: fx.Node, x: fx.Node, band: int) -> None:
        (is_first, is_last), type_ = self._turn(norm, band), _moment_type(norm)
        writer.info, earlier = info_of(norm)._replace(owner=None), None
        slots: list[Slot] = [(norm.name, name) for name in Moments._fields]
        if not is_first:
            types = type_, type_, replace(type_, shape=(1,))
            earlier = Moments(*map(writer.read, map(constant, slots), types))
        moments = with_rows(writer, earlier, x, self._targets[norm.all_input_nodes[0]][0].dim)
        made: Sequence[fx.Node] = moments
        if is_last:
            slots, made = _factors(norm), scale_and_shift(writer, norm, moments)
        for slot, new in zip(slots, made, strict=True):
            writer.write(constant(slot), new)


def _rolled(wanted: Sequence[range]) -> list[_Progress]:
    """Return how a tensor advances, given the rows that are read of it in each band."""
    # The first row that each band or any later one reads.
    floors = [end := max(rows.stop for rows in wanted)]
    for rows in reversed(wanted):
        floors.append(min(floors[-1], rows.start if rows else end))
    floors.reverse()
    done, old, found = 0, _NONE, []
    for band, rows in enumerate(wanted):
        new = range(max(done, floors[band]), rows.stop) if rows else _NONE
        done = new.stop if new else done
        found.append(_Progress(old, new, old := range(floors[band + 1], done)))
    return found


def hull(spans: Collection[range]) -> range:
    """Return the shortest interval that covers all of some others."""
    some = list(filter(None, spans))
    return range(min(x.start for x in some), max(x.stop for x in some)) if some else _NONE


def _within(held: range, rows: range) -> range:
    """Return the positions in ``held`` that have any of ``rows``."""
    return range(max(rows.start, held.start) - held.start, min(rows.stop, held.stop) - held.start)


def rows_among(
    writer: StepWriter, pieces: Sequence[tuple[range, fx.Node]], dim: int, rows: range
) -> fx.Node:
    """Return some rows of a tensor as one node, given pieces of it and the rows that each has."""
    spans = ((_within(held, rows), new) for held, new in pieces)
    return writer.joined([writer.narrow(new, dim, span) for span, new in spans if span], dim)


def _part(place: int, demand: _Demand) -> PerBand[Part]:
    return lambda band: Part(place).narrowed(demand[0].dim, demand[1][band])


def _nearby_piece(x: fx.Node, offset: int) -> PerBand[Slot]:
    return lambda band: piece_slot(x, band + offset)


def _end_slot(x: fx.Node, rows: range) -> PerBand[Slot]:
    return constant((x.name, "end", rows.start, rows.stop))


def _factors(norm: fx.Node) -> list[Slot]:
    return [(norm.name, "scale"), (norm.name, "shift")]


def _moment_type(norm: fx.Node) -> TensorType:
    type_ = type_of(norm)
    shape = *type_.shape[:2], *[1] * (type_.ndim - 2)
    return replace(type_, shape=shape, dtype=accumulation_dtype(type_.dtype))
