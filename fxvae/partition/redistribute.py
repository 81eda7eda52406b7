"""Turns the regions that ranks need into transfers between ranks and local calls.

All redistribution goes through here: halo exchanges, gathers and reshards. A request is served from
a buffer that already holds it, from the sources of a lazy value, or else by a transfer.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from fxvae.geometry.indices import RankRegions, bounds_within, converges, volume
from fxvae.geometry.routing import local_route, route
from fxvae.geometry.views import before_concat, before_reindex, before_squeeze, is_inside
from fxvae.ir.instructions import Buffer, Call, PerRank, Transfer, trim
from fxvae.ir.ops import aten
from fxvae.partition.value import Filled, Joined, RegionRequest, Reindexed, Squeezed, Value


class FetchBatch:
    """Collects the instructions that serve several requests, so that they can share a collective.

    The ``transfers`` must run first, and then the ``calls``. ``fetch_now`` serves a request ahead
    of this batch, and is used to materialize the source of a transfer.
    """

    def __init__(self, fetch_now: Callable[[RegionRequest], Sequence[Buffer]]) -> None:
        self.transfers: list[Transfer] = []
        self.calls: list[Call] = []
        self._fetch_now = fetch_now
        self._made: dict[RegionRequest, Buffer] = {}
        self._views: dict[RegionRequest, Buffer] = {}

    def serve(self, request: RegionRequest) -> Buffer:
        """Return the buffer that will hold the requested regions."""
        value, regions, fill = request = _canonical(request)
        if found := value.materialized.get((regions, fill)) or self._made.get(request):
            return found
        return self._serve_lazy(request) or self._transfer(request)

    def commit(self) -> None:
        """Record the new buffers on their values, so that later fetches reuse them."""
        for (value, regions, fill), buffer in self._made.items():
            value.materialized[regions, fill] = buffer
        for (value, regions, fill), buffer in self._views.items():
            value.views[regions, fill] = buffer

    def _serve_lazy(self, request: RegionRequest) -> Buffer | None:
        """Serve a lazy value from its sources. Return None if that cannot be done."""
        value, regions, fill = request
        match value.lazy:
            case Reindexed(source, indices, own) if None in (own, fill) or own == fill:
                sources = before_reindex(indices, source.shape, regions)
                return self.serve(RegionRequest(source, sources, own if fill is None else fill))
            case Filled(own) if fill in (None, own):
                return self._full(value, regions, own)
            case Squeezed(source) if found := before_squeeze(regions, value.shape, source.shape):
                result = Buffer.holding(regions, value.type)
                shapes = PerRank(map(list, result.shapes))
                served = self.serve(RegionRequest(source, found, fill))
                return self._call(aten.reshape.default, served, shapes, returns=result)
            case Joined() as joined if not value.shards:
                return self._slice_earlier(request) or self._join(request, joined)
        return None

    def _transfer(self, request: RegionRequest) -> Buffer:
        value, regions, fill = request
        have = value.layout.replicated().shards if value.gathered else value.regions
        local = value.arrival and local_route(value.arrival, regions, value.shape)
        way = local or route(have, regions)
        if not way.is_local and (found := self._slice_earlier(request)):
            return found
        (source,) = self._fetch_now(RegionRequest(value, way.have))
        self._made[request] = result = Buffer.holding(regions, value.type)
        self.transfers.append(Transfer(source, result, way, fill))
        return result

    def _slice_earlier(self, request: RegionRequest) -> Buffer | None:
        """Slice the request out of an earlier fetch's buffer, so that nothing is sent twice."""
        value, regions, fill = request
        for (held, its_fill), buffer in reversed((value.materialized | value.views).items()):
            if fill in (None, its_fill) and (bounds := _bounds(regions, held)):
                return self._call(trim, buffer, bounds, returns=Buffer.holding(regions, buffer))
        return None

    def _join(self, request: RegionRequest, joined: Joined) -> Buffer | None:
        """Serve a concatenation by fetching the needed share of each part, and joining those."""
        value, regions, fill = request
        dim = joined.dim
        shares = before_concat(regions, dim, tuple(part.shape[dim] for part in joined.parts))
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
            self.serve(RegionRequest(x, share, fill)) if x else self._full(value, share, fill or 0)
            for x, share in wanted
        ]
        if len(buffers) == 1:
            return buffers[0]
        by_rank = zip(*(share for _, share in wanted), strict=True)
        kept = PerRank([i for i, region in enumerate(own) if region[dim]] for own in by_rank)
        result = self._call(join, buffers, kept, dim, returns=Buffer.holding(regions, value.type))
        self._made[request] = result
        # Later fetches read each part as a view of the result. Its own buffer then has no other
        # reader, and a compiler may build it in place there.
        starts = [0] * len(regions)
        for (part, share), buffer in zip(wanted, buffers, strict=True):
            stops = [start + len(own[dim]) for start, own in zip(starts, share, strict=True)]
            served = part and _canonical(RegionRequest(part, share, fill))
            if served and self._made.pop(served, None):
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

    def _call(
        self, function: Callable[..., Any], *args: Any, returns: Buffer, **kwargs: Any
    ) -> Buffer:
        self.calls.append(Call.of(function, args, kwargs, returns))
        return returns


def join(shares: Sequence[Tensor], kept: Sequence[int], dim: int) -> Tensor:
    """Concatenate the shares numbered in ``kept``, which are those not empty on this rank."""
    return shares[kept[0]] if len(kept) == 1 else aten.cat.default([shares[i] for i in kept], dim)


def _canonical(request: RegionRequest) -> RegionRequest:
    """Drop a fill that no rank would use, so that equal requests compare equal."""
    unused = request.fill is not None and is_inside(request.regions, request.value.shape)
    return request._replace(fill=None) if unused else request


@lru_cache(maxsize=1024)
def _bounds(regions: RankRegions, held: RankRegions) -> PerRank | None:
    """Return the slices that take ``regions`` out of ``held`` on each rank, if there are any."""
    if converges(held, regions):  # Replicas would differ in their strides, and so in their sums.
        return None
    pairs = zip(regions, held, strict=True)
    found = [bounds_within(want, have) if volume(want) else [] for want, have in pairs]
    return None if None in found else PerRank(found)
