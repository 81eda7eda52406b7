"""Decides the halo of local attention: which keys each query sees along one dim of the tokens.

Tokens lie on a grid, such as frames by rows by columns. A query sees a box of keys, which is the
product of one window along each dim. So a mask of tokens² elements comes down to a few short lists.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, pairwise

from fxvae.geometry.indices import Indices, locate


@dataclass(frozen=True)
class Reach:
    """Query ``i`` sees the keys ``range(starts[i], stops[i], step)``, and at least one."""

    starts: tuple[int, ...]
    stops: tuple[int, ...]
    step: int = 1

    @staticmethod
    def neighbourhood(
        size: int, kernel: int, stride: int = 1, dilation: int = 1, is_causal: bool = False
    ) -> Reach:
        """The windows of neighbourhood attention, which shift inward at the edges.

        Tokens that lie ``dilation`` apart attend among themselves. Of those, each ``stride`` in a
        row share the window around their middle one. A causal window is counted back from their
        last one, and stops at the query.
        """
        windows = []
        for query in range(size):
            place, offset = divmod(query, dilation)
            peers = range(offset, size, dilation)
            leader = place - place % stride + (stride - 1 if is_causal else stride // 2)
            leader = min(leader, len(peers) - 1)
            if is_causal:
                seen = peers[max(leader - kernel + 1, 0) : place + 1]
            else:
                seen = peers[max(min(leader - kernel // 2, len(peers) - kernel), 0) :][:kernel]
            windows.append((seen[0], seen[-1] + 1))
        return Reach._of(windows, dilation)

    @staticmethod
    def _of(windows: Iterable[tuple[int, int]], step: int) -> Reach:
        starts, stops = zip(*windows, strict=True)
        return Reach(starts, stops, step)

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def pairs(self) -> int:
        """How many pairs of a query and a key there are."""
        return sum(-((a - b) // self.step) for a, b in zip(self.starts, self.stops, strict=True))

    @cached_property
    def blocks(self) -> dict[range, range]:
        """Each run of queries that share a window, with that window."""
        found, first = {}, 0
        for window, run in groupby(zip(self.starts, self.stops, strict=True)):
            queries = range(first, first + len(list(run)))
            found[queries], first = range(*window, self.step), queries.stop
        return found

    def sees_all(self, keys: int) -> bool:
        return self.pairs == len(self) * keys

    def span(self, queries: range) -> range:
        """Return the shortest interval that holds the windows of some queries."""
        own = slice(queries.start, queries.stop)
        return range(min(self.starts[own]), max(self.stops[own]))

    def sources(self, queries: Indices) -> Indices:
        """Return the keys that some queries need: the span of each run of them."""
        return Indices(tuple(map(self.span, queries.runs))).distinct

    def part(self, queries: Indices) -> Reach:
        """Return the windows of some queries, among only their :meth:`sources`."""
        keys = [self.sources(queries)]
        windows: list[tuple[int, int]] = []
        for run in queries.runs:
            span = self.span(run)
            (found,) = locate(Indices((span,)), keys)
            shift = found.positions.start - span.start
            windows += ((self.starts[i] + shift, self.stops[i] + shift) for i in run)
        return Reach._of(windows, self.step)

    def __str__(self) -> str:
        """Such as ``[1,[0,3],[0,0,1],[1,1,5],[0,0,1]]``, which stays short for a long dim.

        That is the step, the first window, and then moves: by how much the start and the stop of
        the next window differ, and how many times in a row.
        """
        windows = list(zip(self.starts, self.stops, strict=True))
        moves = groupby((c - a, d - b) for (a, b), (c, d) in pairwise(windows))
        runs = ((*move, len(list(run))) for move, run in moves)
        return json.dumps([self.step, windows[0], *runs], separators=(",", ":"))

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(text: str) -> Reach:
        step, first, *runs = json.loads(text)
        windows = [first]
        for by_start, by_stop, count in runs:
            start, stop = windows[-1]
            windows += ((start + n * by_start, stop + n * by_stop) for n in range(1, count + 1))
        return Reach._of(windows, step)
