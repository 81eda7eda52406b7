"""The grid of ranks, and the choice of one for an input."""

from __future__ import annotations

from itertools import pairwise, product
from typing import NamedTuple

Cuts = tuple[int, ...]

#: Grids whose largest tiles differ by less than this count as equally balanced.
_BALANCE_TOLERANCE = 1.02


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

    def __str__(self) -> str:
        return f"{self.rows}×{self.cols}"

    @staticmethod
    def every(ranks: int) -> list[Grid]:
        """All grids of this many ranks, those with more rows first."""
        return [Grid(rows, ranks // rows) for rows in range(ranks, 0, -1) if ranks % rows == 0]


def even_cuts(size: int, parts: int) -> Cuts:
    """Cut ``[0, size)`` into parts that differ by at most one, the longer ones first."""
    base, extra = divmod(size, parts)
    return tuple(i * base + min(i, extra) for i in range(parts + 1))


def widest(cuts: Cuts) -> int:
    """The length of the longest part."""
    return max(stop - start for start, stop in pairwise(cuts))


def choose_grid(ranks: int, height: int, width: int) -> Grid:
    """Among the best balanced grids, the one whose busiest rank has the shortest seams."""

    def tile(grid: Grid) -> tuple[int, int]:
        return -(-height // grid.rows), -(-width // grid.cols)

    def area(grid: Grid) -> int:
        rows, cols = tile(grid)
        return rows * cols

    def seams(grid: Grid) -> int:
        rows, cols = tile(grid)
        return min(grid.rows - 1, 2) * cols + min(grid.cols - 1, 2) * rows

    grids = Grid.every(ranks)
    smallest = min(map(area, grids))
    return min((grid for grid in grids if area(grid) <= smallest * _BALANCE_TOLERANCE), key=seams)
