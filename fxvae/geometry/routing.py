"""Works out who sends what to whom, so that every rank gets the region that it wants."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from fxvae.geometry.indices import (
    RankRegions,
    Region,
    Shape,
    bounds_within,
    converges,
    everything,
    overlap,
    volume,
)


class Piece(NamedTuple):
    """A region that rank ``target`` takes from the shard of rank ``source``, perhaps itself."""

    source: int
    target: int
    region: Region


@dataclass(frozen=True, eq=False)
class Route:
    """The pieces that turn the regions that ranks have into the regions that they want."""

    have: RankRegions
    want: RankRegions
    pieces: tuple[Piece, ...]

    def arriving(self, rank: int) -> list[Piece]:
        return self._by_target[rank]

    def is_slice(self, rank: int) -> bool:
        """Whether all that ``rank`` wants is a box within its own shard."""
        return bounds_within(self.want[rank], self.have[rank]) is not None

    @cached_property
    def is_local(self) -> bool:
        """Whether no piece changes rank, so that no collective is needed."""
        return all(piece.source == piece.target for piece in self.pieces)

    @cached_property
    def _by_target(self) -> list[list[Piece]]:
        groups: list[list[Piece]] = [[] for _ in self.want]
        for piece in self.pieces:
            groups[piece.target].append(piece)
        return groups


@lru_cache(maxsize=1024)
def route(have: RankRegions, want: RankRegions) -> Route:
    """Intersect what each rank wants with what each rank has.

    Any two regions of ``have`` must be equal or disjoint. Corners, and halos wider than a
    neighbour's shard, need no special case: they are pieces like any other. An index that no rank
    has is padding.
    """
    holders: dict[Region, list[int]] = {}
    for rank, region in enumerate(have):
        holders.setdefault(region, []).append(rank)
    pieces = []
    for target, wanted in enumerate(want):
        # The n-th replica of a shard serves the n-th replicas of the others, which keeps traffic
        # within a row or a column of the grid.
        turn = holders[have[target]].index(target)
        for region, ranks in holders.items():
            common = overlap(region, wanted)
            if volume(common):
                pieces.append(Piece(ranks[turn % len(ranks)], target, common))
    return Route(have, want, tuple(pieces))


@lru_cache(maxsize=1024)
def local_route(have: RankRegions, want: RankRegions, shape: Shape) -> Route | None:
    """Return the route on which each rank serves itself, if its region of ``shape`` allows that.

    Here the regions of ``have`` may overlap, as shards with their halos do.
    """
    needed = [overlap(region, everything(shape)) for region in want]
    pairs = zip(needed, have, strict=True)
    if converges(have, want) or any(volume(overlap(a, b)) < volume(a) for a, b in pairs):
        return None
    pieces = (Piece(rank, rank, region) for rank, region in enumerate(needed) if volume(region))
    return Route(have, want, tuple(pieces))
