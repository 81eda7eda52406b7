"""Index sequences along one dim, and the regions of a tensor that they describe together."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple, TypeVar

Shape = tuple[int, ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Indices:
    """A sequence of indices along one dim, stored as half-open runs.

    Indices may repeat or go backwards, as they do under a reflecting pad. An index outside the
    tensor stands for constant padding.
    """

    runs: tuple[range, ...] = ()

    @staticmethod
    def span(start: int, stop: int) -> Indices:
        """Return the interval ``[start, stop)``."""
        return Indices((range(start, stop),) if start < stop else ())

    @staticmethod
    def join(runs: Iterable[range]) -> Indices:
        """Concatenate runs, and merge those that are adjacent."""
        merged: list[range] = []
        for run in filter(None, runs):
            if merged and merged[-1].stop == run.start:
                merged[-1] = range(merged[-1].start, run.stop)
            else:
                merged.append(run)
        return Indices(tuple(merged))

    @staticmethod
    def of(indices: Iterable[int]) -> Indices:
        """Return exactly these indices, in this order."""
        return Indices.join(range(i, i + 1) for i in indices)

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def stop(self) -> int:
        return self.runs[-1].stop

    @cached_property
    def _offsets(self) -> tuple[int, ...]:
        return tuple(accumulate(map(len, self.runs), initial=0))

    @cached_property
    def _hash(self) -> int:
        return hash(self.runs)

    @cached_property
    def distinct(self) -> Indices:
        """The same indices, sorted and without repeats."""
        runs, reached = [], None
        for run in sorted(self.runs, key=lambda run: run.start):
            start = run.start if reached is None else max(run.start, reached)
            runs.append(range(start, run.stop))
            reached = max(start, run.stop)
        return Indices.join(runs)

    def __len__(self) -> int:
        return self._offsets[-1]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs)

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        shown = ",".join(f"{run.start}:{run.stop}" for run in self.runs[:3])
        return f"{shown},…" if len(self.runs) > 3 else shown or "none"

    def __and__(self, other: Indices) -> Indices:
        """Return the indices that are in both, sorted and without repeats."""
        mine, theirs = self.distinct.runs, other.distinct.runs
        common, i, j = [], 0, 0
        while i < len(mine) and j < len(theirs):
            a, b = mine[i], theirs[j]
            common.append(range(max(a.start, b.start), min(a.stop, b.stop)))
            i, j = (i + 1, j) if a.stop < b.stop else (i, j + 1)
        return Indices.join(common)

    def __sub__(self, other: Indices) -> Indices:
        """Return the indices that are not in ``other``, sorted and without repeats."""
        if not self or not other:
            return self.distinct
        edges = [edge for run in other.distinct.runs for edge in (run.start, run.stop)]
        edges = [self.distinct.start, *edges, self.distinct.stop]
        return self & Indices.join(map(range, edges[::2], edges[1::2]))

    def shifted(self, offset: int) -> Indices:
        return Indices(tuple(range(run.start + offset, run.stop + offset) for run in self.runs))

    def within(self, size: int) -> bool:
        """Whether all indices lie inside a dim of this size, so that none is padding."""
        return not self or (self.distinct.start >= 0 and self.distinct.stop <= size)

    def places_in(self, picked: range) -> Indices:
        """Return the positions in the ascending range ``picked`` that hold one of these indices."""
        return Indices.join(
            range(bisect_left(picked, run.start), bisect_left(picked, run.stop))
            for run in self.runs
        )

    def at(self, positions: Indices) -> Indices:
        """Return ``self[positions]``. A position outside ``self`` gives padding."""
        runs = []
        for wanted in positions.runs:
            position = wanted.start
            while position < wanted.stop:
                if 0 <= position < len(self):
                    k = bisect_right(self._offsets, position) - 1
                    run = self.runs[k][position - self._offsets[k] : wanted.stop - self._offsets[k]]
                else:
                    stop = min(wanted.stop, 0) if position < 0 else wanted.stop
                    run = range(position - stop, 0)
                runs.append(run)
                position += len(run)
        return Indices.join(runs)


#: A part of a tensor, given as the indices that it has along each dim.
Region = tuple[Indices, ...]
#: For each rank, the region of one tensor that it holds or wants.
RankRegions = tuple[Region, ...]


def everything(shape: Shape) -> Region:
    """Return the region that covers a tensor of ``shape``."""
    return tuple(Indices.span(0, size) for size in shape)


def extents(region: Region) -> Shape:
    """Return the shape of the tensor that holds ``region``."""
    return tuple(map(len, region))


def volume(region: Region) -> int:
    return math.prod(extents(region))


def overlap(a: Region, b: Region) -> Region:
    return tuple(i & j for i, j in zip(a, b, strict=True))


def along(per_dim: Sequence[T], dim: int, entry: T) -> tuple[T, ...]:
    """Return a region, a shape or the like with its entry for ``dim`` replaced."""
    return (*per_dim[:dim], entry, *per_dim[dim + 1 :])


def converges(have: RankRegions, want: RankRegions) -> bool:
    """Whether two ranks that hold different regions want the same one, as in a gather."""
    pairs = {(wanted, held) for wanted, held in zip(want, have, strict=True) if volume(wanted)}
    return len({wanted for wanted, _ in pairs}) < len(pairs)


class Segment(NamedTuple):
    """A run of positions inside one block, or a run of padding if ``block`` is None."""

    block: int | None
    positions: range


def locate(wanted: Indices, blocks: Sequence[Indices]) -> list[Segment]:
    """Find the block that holds each wanted index, and its position there.

    Each block must be ascending, and blocks must not overlap. An index in no block is padding.
    """
    table = sorted(
        (run.start, run.stop, number, offset)
        for number, block in enumerate(blocks)
        for run, offset in zip(block.runs, block._offsets, strict=False)
    )
    starts = [start for start, *_ in table]
    segments: list[Segment] = []
    block: int | None
    for run in wanted.runs:
        index = run.start
        while index < run.stop:
            row = bisect_right(starts, index) - 1
            if row >= 0 and index < table[row][1]:
                start, stop, block, offset = table[row]
                first = offset + index - start
            else:
                block, first = None, 0
                stop = starts[row + 1] if row + 1 < len(starts) else run.stop
            count = min(stop, run.stop) - index
            index += count
            last = segments[-1] if segments else None
            if last and last.block == block and (block is None or last.positions.stop == first):
                segments[-1] = Segment(block, range(last.positions[0], last.positions.stop + count))
            else:
                segments.append(Segment(block, range(first, first + count)))
    return segments


def bounds_within(wanted: Region, held: Region) -> list[tuple[int, int, int]] | None:
    """Return each ``(dim, start, stop)`` that slices ``wanted`` out of ``held``.

    The result is None if ``wanted`` is not a box inside ``held``.
    """
    bounds = []
    for dim, (want, have) in enumerate(zip(wanted, held, strict=True)):
        if want == have:
            continue
        if (positions := _positions(want, have)) is None:
            return None
        bounds.append((dim, positions.start, positions.stop))
    return bounds


def _positions(want: Indices, have: Indices) -> range | None:
    """Return where ``have`` holds all of ``want`` in one stretch, if it does."""
    if have == have.distinct:
        segments = locate(want, [have])
        return segments[0].positions if [each.block for each in segments] == [0] else None
    # It repeats indices, as under a reflecting pad.
    for run, offset in zip(have.runs, have._offsets, strict=False) if len(want.runs) == 1 else ():
        if run.start <= want.start and want.stop <= run.stop:
            return range(offset + want.start - run.start, offset + want.stop - run.start)
    return None
