"""Chooses which stretches of a program run in bands, and which tensors are kept between them.

A *segment* runs either whole or in bands. What crosses from one to the next is a *checkpoint*. A
banded segment sweeps its bands once for each norm in it, from its checkpoint up to that norm, and
once more for the next checkpoint. So fewer checkpoints mean less memory, and more recomputing.

The fastest schedule within a budget is a shortest path over the places for checkpoints. All figures
here are estimates from the program alone.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import fx

from fxvae.chunking.bands.axis import Axis
from fxvae.chunking.flows import READ_MEMORY
from fxvae.cost.hardware import Hardware
from fxvae.cost.memory import may_alias, memory_at_nodes
from fxvae.cost.work import is_heavy, node_work
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.types import TensorType
from fxvae.lower import oversize
from fxvae.support.trees import leaves

#: The most layers in a banded segment, which bounds the search.
_LONGEST = 128
#: A band whose first layers reach the end before its last needs a program of its own. This bounds
#: the number of those in all sweeps of a segment, and so the time to plan.
_MOST_ENDINGS = 40


class Machine(NamedTuple):
    """What the estimates assume."""

    ranks: int
    hardware: Hardware
    #: Whether the compiler fuses elementwise ops.
    fuses: bool


class Segment(NamedTuple):
    #: Positions in ``Axis.nodes``.
    span: range
    is_banded: bool


class Schedule(NamedTuple):
    seconds: float
    #: A rank's bytes.
    peak: float
    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class _Block:
    """The nodes between two neighbouring places for a checkpoint."""

    seconds: float
    #: What each band adds to the time, however thin it is.
    overhead: float
    #: A rank's peak if it runs whole, and what bands would divide among them.
    whole: float
    divided: float
    #: The bytes of the rows that are kept from band to band.
    state: float
    #: The least lag of its operands, and the greatest of its nodes.
    lags: tuple[float, float]
    #: Its largest tensor for a library's kernel, in multiples of what those can take.
    oversize: float
    begins_with_norm: bool
    #: How many ends of tensors wrap around in it. Each takes a step before the sweeps.
    wraps: int
    #: Whether no two of its bands can share a program.
    is_irregular: bool
    #: A banded segment that has this block starts at this node or later.
    earliest: float


class Segments:
    """The ways to run a program along one axis. ``kept`` are the outputs that stay in the table."""

    def __init__(self, axis: Axis, machine: Machine, kept: Collection[int]) -> None:
        self.axis, self._machine = axis, machine
        program, nodes = axis.program, axis.nodes
        self._position = {node: place for place, node in enumerate(nodes)}
        self._curve = dict(
            zip(axis.order, memory_at_nodes(program.graph, machine.fuses), strict=True)
        )
        kept_nodes = {program.outputs[i] for i in kept}
        #: For each tensor of the table, the positions before which it is live.
        self._lives: dict[fx.Node, range] = {}
        for x in filter(axis.is_stored, axis.dims):
            uses = [self._position[user] for user in x.users if user in self._position]
            last = len(nodes) if x in kept_nodes else max(uses, default=-1)
            self._lives[x] = range(self._position.get(x, -1) + 1, last + 1)
        #: Before each position, a rank's bytes of the table, and of the results so far.
        self._live = self._summed({x: _bytes(x) / machine.ranks for x in self._lives})
        made = [0.0] * (len(nodes) + 1)
        for x in (x for i, x in enumerate(program.outputs) if i not in kept):
            made[self._position.get(x, len(nodes) - 1) + 1] += _bytes(x)
        self._results = list(accumulate(made))
        self._halos = {node: self._halos_of(node) for node in nodes}
        #: How far each tensor lags behind the inputs in a sweep, as a share of all rows.
        self._lags = dict.fromkeys(axis.dims, 0.0)
        for node, halos in self._halos.items():
            lag = max((self._lags.get(x, 0.0) for x in node.all_input_nodes), default=0.0)
            self._lags[node] = lag + max((share / 2 for _, share in halos), default=0.0)
        self._places = self._find_places()
        self._blocks = [self._block(range(*ends)) for ends in pairwise(self._places)]
        self._options: dict[int, list[list[tuple[int, float, float]]]] = {}

    def live_at(self, position: int) -> list[fx.Node]:
        """Return the tensors that are made before a position, and read at it or later."""
        return [x for x, life in self._lives.items() if position in life]

    def fastest(self, height: int, budget: float) -> Schedule | None:
        """Return the fastest schedule with bands of this height that needs at most ``budget``."""
        return self._shortest(height, budget, by_peak=False)

    def lowest(self, height: int) -> float:
        """Return the least budget that has a schedule."""
        found = self._shortest(height, math.inf, by_peak=True)
        return found.peak if found else math.inf

    def _shortest(self, height: int, budget: float, *, by_peak: bool) -> Schedule | None:
        def best(schedules: Iterator[Schedule]) -> Schedule | None:
            fitting = (each for each in schedules if each.peak <= budget)
            return min(fitting, key=lambda x: x.peak if by_peak else x.seconds, default=None)

        def longer(before: Schedule, span: range, is_banded: bool, *cost: float) -> Schedule:
            (seconds, peak), segments = cost, before.segments
            if segments and segments[-1].is_banded != is_banded:  # Tensors are cut or joined.
                peak = max(peak, self._conversion[span.start])
            elif segments and not is_banded:
                span, segments = range(segments[-1].span.start, span.stop), segments[:-1]
            segments = (*segments, Segment(span, is_banded))
            return Schedule(before.seconds + seconds, max(before.peak, peak), segments)

        # For each place, the best ways there: one that ends whole, and one that ends in bands.
        places, ways = self._places, [[Schedule(0, 0, ())]]
        for end, block in enumerate(self._blocks, start=1):
            span, stop = range(*places[end - 1 : end + 1]), places[end]
            cost = block.seconds + block.overhead, block.whole
            whole = (longer(x, span, False, *cost) for x in ways[end - 1] if block.oversize < 1)
            banded = (
                longer(x, range(places[start], stop), True, seconds, peak)
                for start, seconds, peak in self._banded(height)[end - 1]
                if peak <= budget
                for x in ways[start]
            )
            ways.append(list(filter(None, (best(whole), best(banded)))))
        return best(iter(ways[-1]))

    def _banded(self, height: int) -> list[list[tuple[int, float, float]]]:
        """For each block, the banded segments that end with it: first block, seconds and peak."""
        if height not in self._options:
            ends = range(1, len(self._places))
            self._options[height] = [list(self._ending_at(end, height)) for end in ends]
        return self._options[height]

    def _ending_at(self, end: int, height: int) -> Iterator[tuple[int, float, float]]:
        count, share = self.axis.count(height), height / self.axis.length
        stop, traffic = self._places[end], self._machine.hardware.memory_bytes_per_second
        seconds, sweeps = 2 * self._live[stop] / traffic, 1
        working = state = lag = earliest = 0.0
        wraps, is_irregular = 0, False
        for start in reversed(range(max(end - _LONGEST, 0), end)):
            block, position = self._blocks[start], self._places[start]
            lag = max(lag, block.lags[1])
            lead = lag - block.lags[0]  # By this much it runs ahead of the segment's end.
            rows, earliest = min(share + lead, 1), max(earliest, block.earliest)
            # A quarter more, for uneven cuts.
            if position < earliest or 1.25 * block.oversize * rows >= 1:
                return
            wraps, is_irregular = wraps + block.wraps, is_irregular or block.is_irregular
            endings = count if is_irregular else min(lead / share, count)
            if sweeps * endings + wraps > _MOST_ENDINGS:
                return
            seconds += sweeps * (block.seconds + count * block.overhead) + wraps * block.overhead
            sweeps += block.begins_with_norm
            working, state = max(working, block.divided * rows), state + block.state
            # The new checkpoint takes the place of the old one, band by band.
            held = max(self._live[position], self._live[stop]) + self._results[stop]
            yield start, seconds, held + working + state

    @cached_property
    def _conversion(self) -> dict[int, float]:
        """For each place, the peak while its tensors are cut or joined, one at a time."""
        largest = dict.fromkeys(self._places, 0.0)
        for x, life in self._lives.items():
            for place in filter(largest.__contains__, life):
                largest[place] = max(largest[place], _bytes(x) / self._machine.ranks)
        return {p: self._live[p] + self._results[p] + size for p, size in largest.items()}

    def _summed(self, sizes: dict[fx.Node, float]) -> list[float]:
        changes = [0.0] * (len(self.axis.nodes) + 2)
        for x, size in sizes.items():
            if life := self._lives[x]:
                changes[life.start] += size
                changes[life.stop] -= size
        return list(accumulate(changes))

    def _find_places(self) -> list[int]:
        """Return the positions for checkpoints: around what bands cannot do, and between layers."""
        axis, nodes = self.axis, self.axis.nodes
        bound = (x for x in self._lives if not _may_cross(x))
        barred = self._summed(dict.fromkeys(bound, 1.0))
        places, since_layer = {0, len(nodes)}, list[int]()
        for place, node in enumerate(nodes):
            if not barred[place]:
                since_layer.append(place)
            is_edge = (node in axis.rows) != (nodes[place - 1] in axis.rows)
            if is_edge or node in axis.norms or self._earliest(node):
                places.update(since_layer[-1:])
            if is_heavy(node):
                if since_layer:
                    places.add(
                        min(since_layer, key=lambda p: (round(self._live[p]), p not in places))
                    )
                since_layer = []
        return sorted(places)

    def _earliest(self, node: fx.Node) -> float:
        """Return the position after the last tensor that a node needs all of."""
        if node not in self.axis.rows:
            return math.inf
        return max((self._position.get(x, -1) + 1 for x in self.axis.rows[node].wholes), default=0)

    def _block(self, span: range) -> _Block:
        (ranks, hardware, fuses), axis = self._machine, self.axis
        nodes = axis.nodes[span.start : span.stop]
        seconds = overhead = whole = divided = state = 0.0
        for node in nodes:
            moved = 0 if may_alias(node) else 2 * _bytes(node)
            seconds += node_work(node) / hardware.multiply_adds_per_second / ranks
            seconds += moved / hardware.memory_bytes_per_second / ranks
            overhead += hardware.launch
            touched = sum(_bytes(x) for x in (node, *node.all_input_nodes) if x in axis.dims)
            # What only passes by is part of the checkpoint.
            own, gathered = min(self._curve[node], 2 * touched), 0.0
            if node in axis.norms and not fuses:  # It goes through float32.
                own += 4 * type_of(node).numel
            for x in axis.rows[node].wholes if node in axis.rows else ():
                gathered += _bytes(x) * (1 - 1 / ranks) if axis.is_stored(x) else 0
            for x, share in self._halos[node]:
                # The kept rows are joined with the new, and a skip connection waits for as many.
                own, state = own + _bytes(x), state + 1.5 * share * _bytes(x)
                overhead += hardware.latency if ranks > 1 else 0
            whole = max(whole, self._curve[node] / ranks + gathered)
            divided, state = max(divided, own / ranks), state + gathered * ranks
        read = (self._lags[x] for node in nodes for x in node.all_input_nodes if x in axis.dims)
        unsafe = (x for x in nodes if not oversize.is_right_at_any_size(x))
        return _Block(
            seconds,
            overhead,
            whole + self._results[span.start] + self._gathering(span),
            divided,
            state / ranks,
            (min(read, default=0.0), max(map(self._lags.__getitem__, nodes))),
            max(map(oversize.oversize, unsafe), default=0) / ranks,
            nodes[0] in axis.norms,
            sum(len(axis.wraps(node)) for node in nodes),
            any(axis.rows[node].is_irregular for node in nodes if node in axis.rows),
            max(map(self._earliest, nodes)),
        )

    def _gathering(self, span: range) -> float:
        """Return what it adds to gather some nodes' results: a buffer, and its sorted copy."""
        made = self._results[span.stop] - self._results[span.start]
        return 2 * made if self._machine.ranks > 1 else 0

    def _halos_of(self, node: fx.Node) -> Sequence[tuple[fx.Node, float]]:
        """Return the operands of which two bands read the same rows, with the share of those."""
        if node not in self.axis.rows or (size := self.axis.size(node)) < 2:
            return []
        found = []
        for x, dim, rows, _ in self.axis.rows[node].reads:
            before, after = rows(range(size // 2)), rows(range(size // 2, size))
            if before and after and before.stop > after.start:
                found.append((x, (before.stop - after.start) / type_of(x).shape[dim]))
        return found


def _bytes(x: fx.Node) -> int:
    return sum(type_.nbytes for type_ in leaves(info_of(x).type, TensorType))


def _may_cross(x: fx.Node) -> bool:
    """Whether a value can be in the table, which has only tensors, and lays them out anew."""
    is_tensor = isinstance(info_of(x).type, TensorType)
    return is_tensor and not any(user.target in READ_MEMORY for user in x.users)
