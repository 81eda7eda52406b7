"""A tensor as the grid sees it: rows and columns, with all other dims looked through."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fxvae.geometry.grid import Cuts
from fxvae.geometry.indices import Indices, Region
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.geometry.routing import Route


class Axis(NamedTuple):
    """Index ``i`` of ``dim`` lies at place ``(i + phase) % period // unit``.

    This undoes a flattening: tokens that were H×W pixels get their rows and columns back.
    """

    #: None if the tensor has no dim left for this axis.
    dim: int | None
    cuts: Cuts = (0, 1)
    unit: int = 1
    phase: int = 0

    @property
    def size(self) -> int:
        return self.cuts[-1]

    def place(self, index: Any) -> Any:
        """Of one index, or of a tensor of them."""
        return (index + self.phase) % (self.size * self.unit) // self.unit

    def span(self, region: Region) -> tuple[int, int]:
        """The smallest interval of places that holds ``region``, which lies inside the tensor."""
        if self.dim is None:
            return 0, 1
        indices: Indices = region[self.dim]
        ends = [(self.place(run.start), self.place(run.stop - 1), run) for run in indices.runs]
        if any(first > last or len(run) >= self.size * self.unit for first, last, run in ends):
            return 0, self.size
        return min(end[0] for end in ends), max(end[1] for end in ends) + 1


class Plane(NamedTuple):
    rows: Axis
    columns: Axis

    @staticmethod
    def of(layout: Layout) -> Plane:
        """An axis of the grid that cuts nothing gets the dim beside the other one."""
        down, across = layout.shardings

        def uncut(dim: int) -> Axis:
            return Axis(dim, (0, layout.shape[dim])) if 0 <= dim < len(layout.shape) else Axis(None)

        columns = _axis(across, down) if across else None
        columns = columns or uncut(down.dim + 1 if down else len(layout.shape) - 1)
        return Plane(_axis(down, across) if down else uncut((columns.dim or 0) - 1), columns)

    def to_dict(self) -> dict[str, Any]:
        return {"dims": [axis.dim for axis in self], "cuts": [list(axis.cuts) for axis in self]}


def _axis(sharding: DimSharding, other: DimSharding | None) -> Axis:
    is_outer = other and other.dim == sharding.dim and other.period < sharding.period
    unit = other.period if other and is_outer else 1
    if any(cut % unit for cut in sharding.cuts):
        unit = 1
    return Axis(sharding.dim, tuple(cut // unit for cut in sharding.cuts), unit, sharding.phase)


@dataclass(frozen=True)
class ShardMap:
    """The tiles of a tensor, and what each rank takes from the tiles of others."""

    layout: Layout
    route: Route | None = None

    def to_dict(self) -> dict[str, Any]:
        """Boxes are ``[top, bottom, left, right]``, half-open; None for an empty tile."""
        plane = Plane.of(self.layout)
        ranks = range(self.layout.grid.size)
        arriving = (self.route.arriving(rank) if self.route else [] for rank in ranks)
        halos = [
            [{"from": p.source, "box": _box(plane, p.region)} for p in pieces if p.source != rank]
            for rank, pieces in enumerate(arriving)
        ]
        tiles = [_box(plane, tile) for tile in self.layout.shards]
        return {"shape": list(self.layout.shape), **plane.to_dict(), "tiles": tiles, "halos": halos}


@lru_cache(maxsize=4096)
def _box(plane: Plane, region: Region) -> tuple[int, ...] | None:
    return (*plane.rows.span(region), *plane.columns.span(region)) if all(region) else None
