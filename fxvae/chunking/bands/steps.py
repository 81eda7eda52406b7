"""Builds the program of one step, and notes where its inputs come from and its outputs go."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from torch import fx

from fxvae.chunking.bands.axis import Axis
from fxvae.chunking.bands.script import Part, Slot, Stage, Step
from fxvae.chunking.writer import PieceWriter
from fxvae.ir.builder import add_node
from fxvae.ir.metadata import NodeInfo, annotate, info_of, type_of
from fxvae.ir.ops import aten
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType

T = TypeVar("T")
#: Something that depends on which band a step is for.
PerBand = Callable[[int], T]


def whole_slot(x: fx.Node) -> Slot:
    return x.name


def piece_slot(x: fx.Node, band: int) -> Slot:
    return x.name, band


@dataclass(frozen=True)
class Template:
    """A stage, with what it takes and gives in any band that runs it."""

    stage: Stage
    given: Sequence[PerBand[Part]]
    reads: Sequence[PerBand[Slot]]
    delivers: Sequence[PerBand[Part]]
    writes: Sequence[PerBand[Slot]]

    def step(self, band: int = 0) -> Step:
        given, delivers = (tuple(f(band) for f in own) for own in (self.given, self.delivers))
        reads, writes = (tuple(f(band) for f in own) for own in (self.reads, self.writes))
        return Step(self.stage, given, reads, delivers, writes)


@dataclass(frozen=True)
class _Port(Generic[T]):
    node: fx.Node
    at: PerBand[T]


class StepWriter(PieceWriter):
    """Writes one step of a script for ``axis.program``."""

    def __init__(self, axis: Axis) -> None:
        super().__init__()
        self._axis = axis
        self._copies: dict[fx.Node, fx.Node] = {}
        self._given: dict[Hashable, _Port[Part]] = {}
        self._reads: dict[Hashable, _Port[Slot]] = {}
        self._delivers: list[_Port[Part]] = []
        self._writes: list[_Port[Slot]] = []

    def take(self, part: PerBand[Part], type_: TensorType, band: int = 0) -> fx.Node:
        """Return a part of one of the call's inputs, as it is in ``band``."""
        key = part(band) if not part(band).spans else part
        if key not in self._given:
            name = str(self._axis.program.inputs[part(band).place].target)
            new = add_node(self.graph, "placeholder", name, (), {}, NodeInfo(type_))
            self._given[key] = _Port(new, part)
        return self._given[key].node

    def read(self, slot: PerBand[Slot], type_: TensorType, band: int = 0) -> fx.Node:
        """Return a tensor of the table."""
        if (key := slot(band)) not in self._reads:
            info, name = NodeInfo(type_, is_donated=True), f"kept_{len(self._reads)}"
            self._reads[key] = _Port(add_node(self.graph, "placeholder", name, (), {}, info), slot)
        return self._reads[key].node

    def deliver(self, part: PerBand[Part], new: fx.Node) -> None:
        self._delivers.append(_Port(new, part))

    def write(self, slot: PerBand[Slot], new: fx.Node) -> None:
        """Put a tensor into the table. A slice is copied at once, so that the rest can go."""
        if new.target is aten.slice.Tensor:
            new = self._add(aten.clone.default, (new,), {}, type_of(new))
        self._writes.append(_Port(new, slot))

    def whole(self, x: fx.Node) -> fx.Node:
        axis, pending = self._axis, [x]
        while pending:  # Masks are made by chains that are too long for recursion.
            node = pending.pop()
            if node in self._copies:
                continue
            if axis.is_stored(node):
                self._copies[node] = self.read(constant(whole_slot(node)), type_of(node))
            elif node in axis.places:
                self._copies[node] = self.take(constant(Part(axis.places[node])), type_of(node))
            elif missing := [each for each in node.all_input_nodes if each not in self._copies]:
                pending += node, *reversed(missing)
            else:
                self.compute(node)
        return self._copies[x]

    def compute(self, node: fx.Node) -> fx.Node:
        """Compute all of a node."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.whole)
        info = info_of(node)._replace(owner=None)
        self._copies[node] = add_node(self.graph, node.op, node.target, args, dict(kwargs), info)
        return self._copies[node]

    def define(self, x: fx.Node, new: fx.Node) -> None:
        """Let ``new`` stand for all of ``x``."""
        self._copies[x] = new

    def repeat(self, node: fx.Node, dim: int, size: int, /, **changed: object) -> fx.Node:
        new = super().repeat(node, dim, size, **changed)
        return annotate(new, owner=None) if info_of(new).owner is not None else new

    def finish(self, band: int = 0, role: Literal["band", "end"] = "band") -> Template:
        original = self._axis.program
        given, reads = list(self._given.values()), list(self._reads.values())
        self.graph.output(tuple(port.node for port in (*self._delivers, *self._writes)))
        for node in reversed([port.node for port in given] + [port.node for port in reads]):
            if (first := next(iter(self.graph.nodes))) is not node:
                first.prepend(node)
        places = tuple(port.at(band).place for port in given)
        results = [port.at(band).place for port in self._delivers]
        orders = [original.dim_orders[place] for place in results]
        orders += (tuple(range(type_of(port.node).ndim)) for port in self._writes)
        program = Program(
            self.graph,
            {**original.constants, **self.constants},
            activations=(*(original.activations[i] for i in places), *[True] * len(reads)),
            mutated=(),
            dim_orders=tuple(orders),
            sharded_inputs=_at(original.sharded_inputs, places),
            sharded_outputs=frozenset(range(len(results), len(orders))),
            donated=frozenset(range(len(given), len(given) + len(reads))),
        )
        if role == "end":
            kept = (i for i, place in enumerate(results) if place in original.sharded_outputs)
            mutated = tuple(map(places.index, original.mutated))
            program = replace(program, mutated=mutated, sharded_outputs=frozenset(kept))
        return Template(
            Stage(program, places, role),
            [port.at for port in given],
            [port.at for port in reads],
            [port.at for port in self._delivers],
            [port.at for port in self._writes],
        )


def constant(value: T) -> PerBand[T]:
    return lambda _: value


def _at(by_place: Mapping[int, T], places: Sequence[int]) -> dict[int, T]:
    return {i: by_place[place] for i, place in enumerate(places) if place in by_place}
