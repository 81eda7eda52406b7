"""Maps regions of a view, such as a pad or a concatenation, back to regions of its sources."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, groupby, pairwise, starmap

from fxvae.geometry.indices import Indices, RankRegions, Region, Shape, along, locate


@lru_cache(maxsize=1024)
def is_inside(regions: RankRegions, shape: Shape) -> bool:
    """Whether no region reaches into the padding around a tensor of ``shape``."""
    return all(i.within(size) for region in regions for i, size in zip(region, shape, strict=True))


@lru_cache(maxsize=1024)
def before_reindex(indices: Region, shape: Shape, regions: RankRegions) -> RankRegions:
    """Map regions of ``x[indices]`` to regions of ``x``, which has ``shape``."""
    unchanged = [each == Indices.span(0, size) for each, size in zip(indices, shape, strict=True)]

    def source(dim: int, wanted: Indices) -> Indices:
        return wanted if unchanged[dim] else indices[dim].at(wanted)

    return tuple(tuple(starmap(source, enumerate(region))) for region in regions)


@lru_cache(maxsize=1024)
def before_squeeze(regions: RankRegions, shape: Shape, source: Shape) -> RankRegions | None:
    """Map regions of ``shape`` to regions of ``source``, which differs only by dims of size 1.

    The result is None if a region pads or omits a dim of size 1.
    """
    one, found = Indices.span(0, 1), []
    for region in regions:
        pairs = list(zip(region, shape, strict=True))
        if any(size == 1 and indices != one for indices, size in pairs):
            return None
        longer = (indices for indices, size in pairs if size != 1)
        found.append(tuple(one if size == 1 else next(longer) for size in source))
    return tuple(found)


@lru_cache(maxsize=1024)
def before_concat(regions: RankRegions, dim: int, sizes: Shape) -> list[RankRegions] | None:
    """Map regions of a concatenation along ``dim`` to regions of its parts, of these ``sizes``.

    The list has the padding before, each part in turn, and the padding after. The result is None if
    a region does not visit them in that order.
    """
    spans = [Indices.span(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    found: list[list[Region]] = []
    for region in regions:
        shares, reached = [Indices()] * (len(sizes) + 2), -1
        for block, segments in groupby(locate(region[dim], spans), key=lambda each: each.block):
            slot = block + 1 if block is not None else 0 if reached < 0 else len(sizes) + 1
            if slot <= reached:
                return None
            shares[slot], reached = Indices.join(each.positions for each in segments), slot
        found.append([along(region, dim, share) for share in shares])
    return list(zip(*found, strict=True))
