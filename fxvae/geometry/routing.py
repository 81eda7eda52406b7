"""Who sends what to whom, so that every rank gets the region that it wants."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from fxvae.geometry.indices import RankRegions, Region, bounds_within, overlap, volume


class Piece(NamedTuple):
    """Elements that rank ``target`` takes from the tile of rank ``source``, which may be itself."""

    source: int
    target: int
    region: Region


@dataclass(frozen=True, eq=False)
class Route:
    """The pieces that turn one placement of a tensor into another."""

    have: RankRegions
    want: RankRegions
    pieces: tuple[Piece, ...]

    def arriving(self, rank: int) -> list[Piece]:
        return self._by_target[rank]

    def is_slice(self, rank: int) -> bool:
        """Whether all that ``rank`` wants is a box within its own tile."""
        return bounds_within(self.want[rank], self.have[rank]) is not None

    @cached_property
    def is_local(self) -> bool:
        return all(piece.source == piece.target for piece in self.pieces)

    @cached_property
    def _by_target(self) -> list[list[Piece]]:
        groups: list[list[Piece]] = [[] for _ in self.want]
        for piece in self.pieces:
            groups[piece.target].append(piece)
        return groups


@lru_cache(maxsize=4096)
def route(have: RankRegions, want: RankRegions) -> Route:
    """Route between two placements. Any two regions of ``have`` are equal or disjoint.

    Corners, and halos wider than a neighbour's tile, are pieces like any other. What no rank has
    is padding.
    """
    holders: dict[Region, list[int]] = {}
    for rank, region in enumerate(have):
        holders.setdefault(region, []).append(rank)
    pieces = []
    for target, wanted in enumerate(want):
        # Copies of a tile take turns, so that a replica serves its own row or column of the grid.
        turn = holders[have[target]].index(target)
        for region, ranks in holders.items():
            common = overlap(region, wanted)
            if volume(common):
                pieces.append(Piece(ranks[turn % len(ranks)], target, common))
    return Route(have, want, tuple(pieces))


@lru_cache(maxsize=4096)
def route_in_place(have: RankRegions, want: RankRegions) -> Route:
    """Nothing moves: each rank has only its own tile, amid padding. Of copies, the first has."""
    firsts = (have.index(region) for region in dict.fromkeys(have) if volume(region))
    return Route(have, want, tuple(Piece(rank, rank, have[rank]) for rank in firsts))
