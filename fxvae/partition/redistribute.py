"""One fetch: from what each rank needs to the transfers and local calls that serve it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch

from fxvae.geometry.indices import (
    Indices,
    RankRegions,
    Region,
    Shape,
    along,
    bounds_within,
    converges,
    locate,
    volume,
)
from fxvae.geometry.routing import route
from fxvae.ir.instructions import Buffer, Call, PerRank, Transfer, trim
from fxvae.partition.value import Filled, Joined, RegionRequest, Reindexed, Squeezed, Value

aten = torch.ops.aten


class FetchBatch:
    """Collects what serves some needs: ``transfers`` first, and then ``calls``.

    ``fetch_now`` serves a need ahead of this order.
    """

    def __init__(self, fetch_now: Callable[[RegionRequest], Sequence[Buffer]]) -> None:
        self.transfers: list[Transfer] = []
        self.calls: list[Call] = []
        self._fetch_now = fetch_now
        self._made: dict[RegionRequest, Buffer] = {}
        self._views: dict[RegionRequest, Buffer] = {}

    def serve(self, request: RegionRequest) -> Buffer:
        value, regions, fill = request = _plain(request)
        if found := value.materialized.get((regions, fill)) or self._made.get(request):
            return found
        return self._expand(request) or self._transfer(request)

    def close(self) -> None:
        """Let later fetches find what this one made."""
        for (value, regions, fill), buffer in self._made.items():
            value.materialized[regions, fill] = buffer
        for (value, regions, fill), buffer in self._views.items():
            value.views[regions, fill] = buffer

    def _expand(self, request: RegionRequest) -> Buffer | None:
        """Serve a deferred value from what it consists of, if that can be done."""
        value, regions, fill = request
        match value.lazy:
            case Reindexed(source, indices, own) if None in (own, fill) or own == fill:
                sources = _through(indices, source.shape, regions)
                return self.serve(RegionRequest(source, sources, own if fill is None else fill))
            case Filled(own) if fill in (None, own):
                return self._full(value, regions, own)
            case Squeezed(source) if found := _unsqueezed(regions, value.shape, source.shape):
                result = Buffer.holding(regions, value.type)
                shapes = PerRank(map(list, result.shapes))
                served = self.serve(RegionRequest(source, found, fill))
                return self._call(aten.reshape.default, served, shapes, returns=result)
            case Joined() as joined if not value.shards:
                return self._recall(request) or self._join(request, joined)
        return None

    def _transfer(self, request: RegionRequest) -> Buffer:
        value, regions, fill = request
        have = value.layout.replicated().shards if value.gathered else value.regions
        way = route(have, regions)
        if not way.is_local and (found := self._recall(request)):
            return found
        (source,) = self._fetch_now(RegionRequest(value, have))
        self._made[request] = result = Buffer.holding(regions, value.type)
        self.transfers.append(Transfer(source, result, way, fill))
        return result

    def _recall(self, request: RegionRequest) -> Buffer | None:
        """Slice what an earlier fetch made, so that nothing is sent twice."""
        value, regions, fill = request
        for (held, its_fill), buffer in reversed((value.materialized | value.views).items()):
            if fill in (None, its_fill) and (bounds := _bounds(regions, held)):
                return self._call(trim, buffer, bounds, returns=Buffer.holding(regions, buffer))
        return None

    def _join(self, request: RegionRequest, joined: Joined) -> Buffer | None:
        value, regions, fill = request
        dim = joined.dim
        shares = _shares(regions, dim, tuple(part.shape[dim] for part in joined.parts))
        if shares is None:
            return None
        wanted = [
            (part, share)
            for part, share in zip((None, *joined.parts, None), shares, strict=True)
            if any(map(volume, share))
        ]
        if not wanted:
            return self._full(value, regions, 0)
        buffers = [
            self.serve(RegionRequest(part, share, fill))
            if part
            else self._full(value, share, fill or 0)
            for part, share in wanted
        ]
        if len(buffers) == 1:
            return buffers[0]
        kept = PerRank(
            [i for i, (_, share) in enumerate(wanted) if share[rank][dim]]
            for rank in range(len(regions))
        )
        result = self._call(join, buffers, kept, dim, returns=Buffer.holding(regions, value.type))
        self._made[request] = result
        # From now on a part is read out of the whole, so a compiler may build it in place there.
        starts = [0] * len(regions)
        for (part, share), buffer in zip(wanted, buffers, strict=True):
            stops = [start + len(own[dim]) for start, own in zip(starts, share, strict=True)]
            if part and self._made.pop(served := _plain(RegionRequest(part, share, fill)), None):
                bounds = PerRank([(dim, *ends)] for ends in zip(starts, stops, strict=True))
                view = Buffer.holding(share, buffer)
                self._views[served] = self._call(trim, result, bounds, returns=view)
            starts = stops
        return result

    def _full(self, value: Value, regions: RankRegions, fill: float) -> Buffer:
        result = Buffer.holding(regions, value.type)
        where = {"dtype": result.dtype, "device": result.device}
        shapes = PerRank(map(list, result.shapes))
        return self._call(aten.full.default, shapes, fill, returns=result, **where)

    def _call(self, function: Any, *args: Any, returns: Buffer, **kwargs: Any) -> Buffer:
        self.calls.append(Call.of(function, args, kwargs, returns))
        return returns


def join(shares: Sequence[Any], kept: Sequence[int], dim: int) -> Any:
    return shares[kept[0]] if len(kept) == 1 else aten.cat.default([shares[i] for i in kept], dim)


def _plain(request: RegionRequest) -> RegionRequest:
    """Without a fill that no rank would use."""
    unused = request.fill is not None and _is_inside(request.regions, request.value.shape)
    return request._replace(fill=None) if unused else request


@lru_cache(maxsize=4096)
def _is_inside(regions: RankRegions, shape: Shape) -> bool:
    return all(i.within(size) for region in regions for i, size in zip(region, shape, strict=True))


@lru_cache(maxsize=4096)
def _through(indices: Region, shape: Shape, regions: RankRegions) -> RankRegions:
    """The regions of a tensor of ``shape`` that are ``regions`` of it at ``indices``."""
    unchanged = [each == Indices.span(0, size) for each, size in zip(indices, shape, strict=True)]
    return tuple(
        tuple(
            wanted if same else mapping.at(wanted)
            for mapping, same, wanted in zip(indices, unchanged, region, strict=True)
        )
        for region in regions
    )


@lru_cache(maxsize=4096)
def _unsqueezed(regions: RankRegions, shape: Shape, source: Shape) -> RankRegions | None:
    """The same regions in the dims of ``source``; None if one pads or omits a dim of size 1."""
    one, found = Indices.span(0, 1), []
    for region in regions:
        pairs = list(zip(region, shape, strict=True))
        if any(size == 1 and indices != one for indices, size in pairs):
            return None
        longer = (indices for indices, size in pairs if size != 1)
        found.append(tuple(one if size == 1 else next(longer) for size in source))
    return tuple(found)


@lru_cache(maxsize=4096)
def _bounds(regions: RankRegions, held: RankRegions) -> PerRank | None:
    if converges(held, regions):  # Replicas would differ in their strides, and so in their sums.
        return None
    found = [
        bounds_within(*pair) if volume(pair[0]) else [] for pair in zip(regions, held, strict=True)
    ]
    return None if None in found else PerRank(found)


@lru_cache(maxsize=4096)
def _shares(regions: RankRegions, dim: int, sizes: Shape) -> list[RankRegions] | None:
    """Split the regions into padding, a share of each part in turn, and padding, if they allow."""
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
