"""Divides the queries of local attention into tiles, each of which attends to one box of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

from fxvae.geometry.indices import Shape
from fxvae.geometry.reach import Reach

#: Copying a key and its value into a tile takes about as long as this many queries take to see it.
_COPY_COST = 128
#: Bounds on the elements that the tiles of one call may take. Some kernels count only to 2³¹.
_LEAST_ROOM, _MOST_ROOM = 2**20, 2**31 - 1


@dataclass(frozen=True)
class QueryTiles:
    """Along one dim, tiles of ``length`` queries, whose windows lie within ``width`` keys."""

    reach: Reach
    length: int

    @cached_property
    def queries(self) -> list[range]:
        """The last tile may be short."""
        all_ = range(len(self.reach))
        return [all_[start : start + self.length] for start in all_[:: self.length]]

    @cached_property
    def spans(self) -> list[range]:
        return list(map(self.reach.span, self.queries))

    @property
    def count(self) -> int:
        return len(self.queries)

    @cached_property
    def width(self) -> int:
        return max(map(len, self.spans))

    @cached_property
    def first_keys(self) -> list[int]:
        """Where each tile's keys start. Near the end they move back, so none is padding."""
        last = max(span.stop for span in self.spans) - self.width
        return [min(span.start, last) for span in self.spans]

    @property
    def needs_mask(self) -> bool:
        return not self.reach.sees_all(self.width)


@lru_cache(maxsize=64)
def tile_lengths(reach: tuple[Reach, ...]) -> list[int]:
    """Return the sides of the tile that is predicted to be fastest.

    A larger tile has more keys that most of its queries do not see. A smaller one has each key
    copied more often.
    """

    def choices(own: Reach) -> list[tuple[int, int]]:
        """Some lengths, each with the keys of all its tiles. One fits windows that do not slide."""
        halves = {-(-len(own) // 2**n) for n in range(len(own).bit_length() + 1)}
        lengths = sorted({*halves, max(map(len, own.blocks))})
        return [(n, sum(map(len, QueryTiles(own, n).spans))) for n in lengths]

    def cost(sides: Sequence[tuple[int, int]]) -> int:
        queries, keys = map(math.prod, zip(*sides, strict=True))
        return keys * (queries + _COPY_COST)

    return [length for length, _ in min(product(*map(choices, reach)), key=cost)]


def elements_of(tiles: Sequence[QueryTiles], key: Shape, value: Shape) -> int:
    """Count the elements of all tiles' copies of keys and values, and of their masks."""
    batch, *_, heads, channels = key
    is_masked = any(each.needs_mask for each in tiles)
    queries = math.prod(each.length for each in tiles) if is_masked else 0
    keys = math.prod(each.count * each.width for each in tiles)
    return keys * (batch * heads * (channels + value[-1]) + queries)


def room_for_tiles(*operands: Shape) -> int:
    """The tiles of one call may take as many elements as the operands have."""
    return min(max(sum(map(math.prod, operands)), _LEAST_ROOM), _MOST_ROOM)
