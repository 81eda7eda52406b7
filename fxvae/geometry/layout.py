"""Which rank owns which elements of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import starmap

from fxvae.geometry.grid import Cuts, Grid
from fxvae.geometry.indices import Indices, RankRegions, Shape, along, everything, volume


@dataclass(frozen=True)
class DimSharding:
    """How one axis of the grid cuts one dim.

    Coordinate ``r`` owns index ``i`` when ``cuts[r] <= (i + phase) % period < cuts[r + 1]``. The
    period is shorter than the dim once outer dims have been merged into it, and the phase is
    nonzero once such a dim has been sliced, or has had tokens put before it.
    """

    dim: int
    cuts: Cuts
    phase: int = 0

    @property
    def period(self) -> int:
        return self.cuts[-1]

    def is_plain(self, size: int) -> bool:
        """Whether each coordinate owns one interval, in order."""
        return self.period == size and not self.phase

    def owned(self, coordinate: int, size: int) -> Indices:
        start, stop = self.cuts[coordinate : coordinate + 2]
        return Indices.join(
            range(max(base + start, 0), min(base + stop, size))
            for base in range(-self.phase, size, self.period)
        )

    def moved(self, to: Callable[[int], int], size: int) -> DimSharding | None:
        """Move the cuts of a plain split onto a dim of ``size``. Cuts at an end stay there."""
        if size <= 1:
            return None
        ends = {0: 0, self.period: size}
        return DimSharding(
            self.dim, tuple(ends.get(c, min(max(to(c), 0), size)) for c in self.cuts)
        )

    def shifted(self, offset: int, before: int, after: int) -> DimSharding | None:
        """Keep the owners while indices move by ``offset`` and the size goes from ``before``.

        New indices go to the outermost owners of a plain split, and continue a periodic one.
        """
        if self.is_plain(before):
            return self.moved(lambda cut: cut + offset, after)
        phase = (self.phase - offset) % self.period
        if phase + after <= self.period:
            return self.moved(lambda cut: cut - phase, after)
        return replace(self, phase=phase)

    def thinned(self, kept: range, before: int) -> DimSharding | None:
        """Keep the owners of the indices ``kept`` of ``before``; None if no split can say that."""
        if self.is_plain(before):
            return self.moved(lambda cut: -((kept.start - cut) // kept.step), len(kept))
        if self.period % kept.step or len(kept) <= 1:
            return None
        # Within a period, the kept indices are those at offset + k * step.
        phase, offset = divmod((kept.start + self.phase) % self.period, kept.step)
        return DimSharding(
            self.dim, tuple(-((offset - cut) // kept.step) for cut in self.cuts), phase
        )

    def __str__(self) -> str:
        return "|".join(map(str, self.cuts))


@dataclass(frozen=True)
class Layout:
    """A tensor's shape, and its split along each axis of the grid.

    A rank's tile is the elements that it owns, in global order. Along an axis with no split, all
    coordinates hold the same elements. A dim of size 1 is never split.
    """

    shape: Shape
    grid: Grid
    shardings: tuple[DimSharding | None, ...] = (None, None)

    @property
    def is_replicated(self) -> bool:
        return not any(self.shardings)

    @property
    def sharded_dims(self) -> tuple[int, ...]:
        return tuple(sorted({sharding.dim for sharding in self.shardings if sharding}))

    @property
    def shards(self) -> RankRegions:
        return _shards(self)

    @property
    def largest_shard(self) -> int:
        return max(map(volume, self.shards))

    def each_dim(self, change: Callable[[int, Indices], Indices]) -> RankRegions:
        """Each rank's tile, with ``change(dim, indices)`` along every dim."""
        return tuple(tuple(starmap(change, enumerate(shard))) for shard in self.shards)

    def replicated(self) -> Layout:
        return Layout(self.shape, self.grid)

    def only_on(self, owner: int) -> RankRegions:
        """All of the tensor on one rank, and none of it on the others."""
        all_ = everything(self.shape)
        return tuple(
            all_ if rank == owner else along(all_, 0, Indices()) for rank in range(self.grid.size)
        )

    def is_plain(self, dim: int) -> bool:
        """Whether one axis cuts ``dim``, into intervals."""
        shardings = [sharding for sharding in self.shardings if sharding and sharding.dim == dim]
        return len(shardings) == 1 and shardings[0].is_plain(self.shape[dim])

    def mapped(self, shape: Shape, change: Callable[[DimSharding], DimSharding | None]) -> Layout:
        """The layout of ``shape`` that has ``change`` of each split."""
        return Layout(
            shape, self.grid, tuple(sharding and change(sharding) for sharding in self.shardings)
        )

    def carried(self, shape: Shape, dims: Mapping[int, int] | None = None) -> Layout:
        """The layout of ``shape`` in which ``dims[d]``, by default ``d``, is cut as ``d`` is here.

        A split is dropped if its dim has no counterpart, or one of another size.
        """

        def carry(sharding: DimSharding) -> DimSharding | None:
            dim = sharding.dim if dims is None else dims.get(sharding.dim)
            if dim is None or shape[dim] != self.shape[sharding.dim]:
                return None
            return replace(sharding, dim=dim)

        return self.mapped(shape, carry)

    def __str__(self) -> str:
        cuts = [
            f"{name} cut dim {sharding.dim} at {sharding}"
            for name, sharding in zip(("rows", "columns"), self.shardings, strict=True)
            if sharding
        ]
        return ", ".join(cuts) or "whole"


@lru_cache(maxsize=4096)
def _shards(layout: Layout) -> RankRegions:
    shards = [everything(layout.shape)]
    for sharding, parts in zip(layout.shardings, layout.grid, strict=True):
        if sharding is None:
            shards = [shard for shard in shards for _ in range(parts)]
            continue
        owned = [sharding.owned(part, layout.shape[sharding.dim]) for part in range(parts)]
        shards = [along(t, sharding.dim, t[sharding.dim] & own) for t in shards for own in owned]
    return tuple(shards)
