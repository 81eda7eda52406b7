"""Layouts, which say which rank owns which elements of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import starmap

from fxvae.geometry.grid import Cuts, Grid
from fxvae.geometry.indices import Indices, RankRegions, Shape, along, everything, volume


@dataclass(frozen=True)
class DimSharding:
    """How one axis of the rank grid shards one dim of a tensor.

    Coordinate ``r`` owns index ``i`` when ``cuts[r] <= (i + phase) % period < cuts[r + 1]``. A
    sharding is *plain* if it has one period and no phase, so that each coordinate owns one
    interval. It becomes *periodic* when outer dims are merged into its dim, as when H and W are
    flattened to tokens. It gets a phase when such a dim is sliced, or has tokens put before it.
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
        """Return the indices that one coordinate of the grid axis owns, in a dim of ``size``."""
        start, stop = self.cuts[coordinate : coordinate + 2]
        return Indices.join(
            range(max(base + start, 0), min(base + stop, size))
            for base in range(-self.phase, size, self.period)
        )

    def moved(self, to: Callable[[int], int], size: int) -> DimSharding | None:
        """Map each cut of a plain sharding through ``to``, onto a dim of ``size``.

        Cuts at either end stay at that end. The result is None if the new dim is too short to
        shard.
        """
        if size <= 1:
            return None
        ends = {0: 0, self.period: size}
        cuts = tuple(ends.get(cut, min(max(to(cut), 0), size)) for cut in self.cuts)
        return DimSharding(self.dim, cuts)

    def shifted(self, offset: int, before: int, after: int) -> DimSharding | None:
        """Move each index by ``offset`` and keep its owner, as a pad or a slice does.

        The size of the dim goes from ``before`` to ``after``. New indices go to the outermost
        owners of a plain sharding, and continue the pattern of a periodic one.
        """
        if self.is_plain(before):
            return self.moved(lambda cut: cut + offset, after)
        phase = (self.phase - offset) % self.period
        if phase + after <= self.period:
            return self.moved(lambda cut: cut - phase, after)
        return replace(self, phase=phase)

    def thinned(self, kept: range, before: int) -> DimSharding | None:
        """Keep the indices ``kept`` of a dim of size ``before``, as a strided slice does.

        Each index keeps its owner. The result is None if no sharding can express that.
        """
        if self.is_plain(before):
            # The first kept index at or past a cut is number ceil((cut - start) / step).
            return self.moved(lambda cut: -((kept.start - cut) // kept.step), len(kept))
        if self.period % kept.step or len(kept) <= 1:
            return None
        # Within a period, the kept indices are those at offset + k * step.
        phase, offset = divmod((kept.start + self.phase) % self.period, kept.step)
        cuts = tuple(-((offset - cut) // kept.step) for cut in self.cuts)
        return DimSharding(self.dim, cuts, phase)

    def __str__(self) -> str:
        return "|".join(map(str, self.cuts))


@dataclass(frozen=True)
class Layout:
    """A tensor's global shape, and its sharding along each axis of the rank grid.

    A rank's shard is the elements that it owns, in global order. Along a grid axis with no sharding
    the tensor is replicated. A dim of size 1 is never sharded.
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
        """The region that each rank owns."""
        return _shards(self)

    @property
    def largest_shard(self) -> int:
        """The number of elements in the largest shard."""
        return max(map(volume, self.shards))

    def each_dim(self, change: Callable[[int, Indices], Indices]) -> RankRegions:
        """Return each rank's shard, with ``change(dim, indices)`` applied along every dim."""
        return tuple(tuple(starmap(change, enumerate(shard))) for shard in self.shards)

    def replicated(self) -> Layout:
        return Layout(self.shape, self.grid)

    def only_on(self, owner: int) -> RankRegions:
        """Return the regions that give one rank the entire tensor, and the others nothing."""
        full = everything(self.shape)
        ranks = range(self.grid.size)
        return tuple(full if rank == owner else along(full, 0, Indices()) for rank in ranks)

    def shards_any(self, dims: Iterable[int]) -> bool:
        """Whether at least one of ``dims`` is sharded."""
        return not set(dims).isdisjoint(self.sharded_dims)

    def is_plain(self, dim: int) -> bool:
        """Whether exactly one grid axis shards ``dim``, and does so into intervals."""
        shardings = [sharding for sharding in self.shardings if sharding and sharding.dim == dim]
        return len(shardings) == 1 and shardings[0].is_plain(self.shape[dim])

    def mapped(self, shape: Shape, change: Callable[[DimSharding], DimSharding | None]) -> Layout:
        """Return the layout of ``shape`` whose shardings are ``change`` of each one here."""
        return Layout(shape, self.grid, tuple(change(s) if s else None for s in self.shardings))

    def filled_from(self, other: Layout) -> Layout:
        """Take the sharding of ``other`` along each grid axis that has none here."""
        pairs = zip(self.shardings, other.shardings, strict=True)
        return replace(self, shardings=tuple(own or fallback for own, fallback in pairs))

    def carried(self, shape: Shape, dims: Mapping[int, int] | None = None) -> Layout:
        """Carry the shardings over to ``shape``, where dim ``d`` becomes ``dims[d]`` or stays
        ``d``.

        A sharding is dropped if its dim has no counterpart, or one of another size.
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


@dataclass(frozen=True)
class ShardSpec:
    """What the ranks hold of a tensor between two graphs."""

    layout: Layout
    #: Each rank's shard, with any halo that it has received.
    regions: RankRegions


@lru_cache(maxsize=1024)
def _shards(layout: Layout) -> RankRegions:
    shards = [everything(layout.shape)]
    for sharding, parts in zip(layout.shardings, layout.grid, strict=True):
        if sharding is None:
            shards = [shard for shard in shards for _ in range(parts)]
            continue
        owned = [sharding.owned(part, layout.shape[sharding.dim]) for part in range(parts)]
        shards = [along(s, sharding.dim, s[sharding.dim] & own) for s in shards for own in owned]
    return tuple(shards)
