"""Projects a tensor onto the rows and columns of the rank grid, to draw shards and errors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fxvae.geometry.grid import Cuts
from fxvae.geometry.indices import Region
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.geometry.routing import Route


class PlaneAxis(NamedTuple):
    """Maps one dim of a tensor to the rows or the columns of the plane.

    Index ``i`` of ``dim`` lies at position ``(i + phase) % (size * unit) // unit``. This undoes a
    flattening: tokens that were H×W pixels get their rows and columns back.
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
        """Return the position of one index, or of each in a tensor of indices."""
        return (index + self.phase) % (self.size * self.unit) // self.unit

    def span(self, region: Region) -> tuple[int, int]:
        """Return the smallest interval of positions that covers an in-bounds ``region``."""
        if self.dim is None:
            return 0, 1
        ends = [(self.place(r.start), self.place(r.stop - 1), r) for r in region[self.dim].runs]
        if any(first > last or len(run) >= self.size * self.unit for first, last, run in ends):
            return 0, self.size
        return min(end[0] for end in ends), max(end[1] for end in ends) + 1


class Plane(NamedTuple):
    """The two axes along which a tensor is drawn."""

    rows: PlaneAxis
    columns: PlaneAxis

    @staticmethod
    def of(layout: Layout) -> Plane:
        """Use the sharded dims. An axis that shards nothing gets the dim next to the other's."""
        down, across = layout.shardings

        def unsharded(dim: int) -> PlaneAxis:
            return (
                PlaneAxis(dim, (0, layout.shape[dim]))
                if 0 <= dim < len(layout.shape)
                else PlaneAxis(None)
            )

        beside_rows = down.dim + 1 if down else len(layout.shape) - 1
        cols = _axis(across, down) if across else unsharded(beside_rows)
        return Plane(_axis(down, across) if down else unsharded((cols.dim or 0) - 1), cols)

    def to_dict(self) -> dict[str, Any]:
        return {"dims": [axis.dim for axis in self], "cuts": [list(axis.cuts) for axis in self]}


def _axis(sharding: DimSharding, other: DimSharding | None) -> PlaneAxis:
    is_outer = other and other.dim == sharding.dim and other.period < sharding.period
    unit = other.period if other and is_outer else 1
    if any(cut % unit for cut in sharding.cuts):
        unit = 1
    return PlaneAxis(
        sharding.dim, tuple(cut // unit for cut in sharding.cuts), unit, sharding.phase
    )


@dataclass(frozen=True)
class ShardMap:
    """The shards of a tensor, and the halos that each rank takes from the shards of others."""

    layout: Layout
    route: Route | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data. A box is ``[top, bottom, left, right]``, half-open; None if empty."""
        plane = Plane.of(self.layout)
        ranks = range(self.layout.grid.size)
        arriving = (self.route.arriving(rank) if self.route else [] for rank in ranks)
        halos = [
            [{"from": p.source, "box": _box(plane, p.region)} for p in pieces if p.source != rank]
            for rank, pieces in enumerate(arriving)
        ]
        boxes = [_box(plane, shard) for shard in self.layout.shards]
        return {"shape": list(self.layout.shape), **plane.to_dict(), "tiles": boxes, "halos": halos}


@lru_cache(maxsize=4096)
def _box(plane: Plane, region: Region) -> tuple[int, ...] | None:
    return (*plane.rows.span(region), *plane.columns.span(region)) if all(region) else None
