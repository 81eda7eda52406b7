"""Which chunk of the input completes each index along one dim of a tensor."""

from __future__ import annotations

import math
import sys
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from fxvae.geometry.indices import Indices, Shape

#: In place of a chunk's number, for what depends on no frame of the input.
ALWAYS = -1
#: And for what needs to know where the clip ends, as the padding after its last frame does.
END = sys.maxsize


class Run(NamedTuple):
    length: int
    chunk: int


@dataclass(frozen=True)
class Timeline:
    """The runs of indices along ``dim``. They recur if a batch was merged into that dim."""

    dim: int
    runs: tuple[Run, ...]

    @staticmethod
    def of(dim: int, runs: Iterable[tuple[int, int]]) -> Timeline:
        """Join equal neighbours. Constants, such as padding, go with the chunk beside them."""
        given = [Run(*run) for run in runs if run[0]]
        chunk = next((run.chunk for run in given if run.chunk != ALWAYS), ALWAYS)
        dated = [Run(n, chunk := chunk if own == ALWAYS else own) for n, own in given]
        groups = groupby(dated, key=lambda run: run.chunk)
        return Timeline(dim, tuple(Run(sum(r.length for r in same), k) for k, same in groups))

    @cached_property
    def edges(self) -> list[int]:
        return list(accumulate((run.length for run in self.runs), initial=0))

    @cached_property
    def pieces(self) -> dict[int, Indices]:
        """The indices that each chunk completes, in the order of the chunks."""
        spans: dict[int, list[range]] = {}
        for run, ends in zip(self.runs, pairwise(self.edges), strict=True):
            spans.setdefault(run.chunk, []).append(range(*ends))
        return {chunk: Indices.join(spans[chunk]) for chunk in sorted(spans)}

    @property
    def last(self) -> int:
        return max((run.chunk for run in self.runs), default=ALWAYS)

    def within(self, span: range) -> list[Run]:
        """Return the runs of the indices in ``span``."""
        found, place = [], max(bisect_right(self.edges, span.start) - 1, 0)
        while place < len(self.runs) and self.edges[place] < span.stop:
            start, stop = self.edges[place : place + 2]
            found.append(Run(min(stop, span.stop) - max(start, span.start), self.runs[place].chunk))
            place += 1
        return found

    def latest(self, span: range) -> int:
        return max((run.chunk for run in self.within(span)), default=ALWAYS)

    def reshaped(self, before: Shape, after: Shape) -> Timeline | None:
        """Return the timeline after a reshape, or None if it no longer runs along one dim."""
        inner, runs = math.prod(before[self.dim + 1 :]), _period(self.runs)
        flat = [Run(run.length * inner, run.chunk) for run in runs]
        period = sum(run.length for run in flat)
        for dim, size in enumerate(after):
            unit = math.prod(after[dim + 1 :])
            if size * unit % period == 0 and all(run.length % unit == 0 for run in flat):
                once = [(run.length // unit, run.chunk) for run in flat]
                return Timeline.of(dim, once * (size * unit // period))
        return None


def latest_of(dim: int, timelines: Sequence[Timeline], least: int) -> Timeline:
    """Return when each index is complete in all ``timelines``, and no earlier than ``least``."""
    edges = sorted({edge for each in timelines for edge in each.edges})
    spans = [range(*ends) for ends in pairwise(edges)]
    return Timeline.of(
        dim, ((len(s), max(least, *(t.latest(s) for t in timelines))) for s in spans)
    )


def _period(runs: tuple[Run, ...]) -> tuple[Run, ...]:
    count = len(runs)
    return next(runs[:n] for n in range(1, count + 1) if runs[:n] * (count // n) == runs)
