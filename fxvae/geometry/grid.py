"""The 2D grid of ranks, even cuts along one of its axes, and the choice of a grid."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

#: The boundaries between the shards of one dim: 0, then each cut, then the size of the dim.
Cuts = tuple[int, ...]


class Grid(NamedTuple):
    """A row-major grid of ranks. Axis 0 runs down the rows and axis 1 along the columns."""

    rows: int
    cols: int

    @property
    def size(self) -> int:
        return self.rows * self.cols

    def first(self, ranks: int) -> Grid:
        """Return the grid of the top rows that hold the first ``ranks`` ranks."""
        return Grid(ranks // self.cols, self.cols)

    def __str__(self) -> str:
        return f"{self.rows}×{self.cols}"

    @staticmethod
    def every(ranks: int) -> list[Grid]:
        """List all grids of this many ranks, those with more rows first."""
        return [Grid(rows, ranks // rows) for rows in range(ranks, 0, -1) if ranks % rows == 0]


def even_cuts(size: int, parts: int, working: int | None = None) -> Cuts:
    """Divide ``[0, size)`` into parts that differ by at most one, the longer ones first.

    Only the first ``working`` parts get elements. The others are empty.
    """
    working = min(working or parts, parts)
    base, extra = divmod(size, working)
    return tuple(min(i * base + min(i, extra), size) for i in range(parts + 1))


def widest(cuts: Cuts) -> int:
    """Return the length of the longest part."""
    return max(stop - start for start, stop in pairwise(cuts))


def choose_grid(grids: Iterable[Grid], height: int, width: int, seam_cost: float) -> Grid:
    """Return the grid whose busiest rank finishes first.

    A rank's cost is the area of its shard, plus ``seam_cost`` for each unit of length that it
    shares with a neighbour.
    """

    def cost(grid: Grid) -> float:
        rows, cols = -(-height // grid.rows), -(-width // grid.cols)
        seams = min(grid.rows - 1, 2) * cols + min(grid.cols - 1, 2) * rows
        return rows * cols + seam_cost * seams

    return min(grids, key=cost)
