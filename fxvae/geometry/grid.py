"""The grid of ranks, and the choice of one for an input."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise, product
from typing import NamedTuple

Cuts = tuple[int, ...]


class Grid(NamedTuple):
    """Ranks in row-major order. Axis 0 runs down the rows and axis 1 along the columns."""

    rows: int
    cols: int

    @property
    def size(self) -> int:
        return self.rows * self.cols

    @property
    def coordinates(self) -> tuple[tuple[int, int], ...]:
        """The (row, column) of each rank."""
        return tuple(product(range(self.rows), range(self.cols)))

    def first(self, ranks: int) -> Grid:
        """The rows that hold the first ``ranks``."""
        return Grid(ranks // self.cols, self.cols)

    def __str__(self) -> str:
        return f"{self.rows}×{self.cols}"

    @staticmethod
    def every(ranks: int) -> list[Grid]:
        """All grids of this many ranks, those with more rows first."""
        return [Grid(rows, ranks // rows) for rows in range(ranks, 0, -1) if ranks % rows == 0]


def even_cuts(size: int, parts: int, working: int | None = None) -> Cuts:
    """Cut ``[0, size)`` into parts that differ by at most one, the longer ones first.

    Only the first ``working`` parts get any.
    """
    working = min(working or parts, parts)
    base, extra = divmod(size, working)
    return tuple(min(i * base + min(i, extra), size) for i in range(parts + 1))


def widest(cuts: Cuts) -> int:
    """The length of the longest part."""
    return max(stop - start for start, stop in pairwise(cuts))


def choose_grid(grids: Iterable[Grid], height: int, width: int, seam_cost: float) -> Grid:
    """The grid whose busiest rank is done first, if a unit of seam costs ``seam_cost`` of area."""

    def cost(grid: Grid) -> float:
        rows, cols = -(-height // grid.rows), -(-width // grid.cols)
        seams = min(grid.rows - 1, 2) * cols + min(grid.cols - 1, 2) * rows
        return rows * cols + seam_cost * seams

    return min(grids, key=cost)
