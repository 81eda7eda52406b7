"""Which rank owns which elements of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import starmap

from fxvae.geometry.grid import Cuts, Grid
from fxvae.geometry.indices import Indices, Placement, Shape, along, everything, volume


@dataclass(frozen=True)
class Split:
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

    def moved(self, to: Callable[[int], int], size: int) -> Split | None:
        """Move the cuts of a plain split onto a dim of ``size``. Cuts at an end stay there."""
        if size <= 1:
            return None
        ends = {0: 0, self.period: size}
        return Split(self.dim, tuple(ends.get(c, min(max(to(c), 0), size)) for c in self.cuts))

    def shifted(self, offset: int, before: int, after: int) -> Split | None:
        """Keep the owners while indices move by ``offset`` and the size goes from ``before``.

        New indices go to the outermost owners of a plain split, and continue a periodic one.
        """
        if self.is_plain(before):
            return self.moved(lambda cut: cut + offset, after)
        phase = (self.phase - offset) % self.period
        if phase + after <= self.period:
            return self.moved(lambda cut: cut - phase, after)
        return replace(self, phase=phase)

    def thinned(self, kept: range, before: int) -> Split | None:
        """Keep the owners of the indices ``kept`` of ``before``; None if no split can say that."""
        if self.is_plain(before):
            return self.moved(lambda cut: -((kept.start - cut) // kept.step), len(kept))
        if self.period % kept.step or len(kept) <= 1:
            return None
        # Within a period, the kept indices are those at offset + k * step.
        phase, offset = divmod((kept.start + self.phase) % self.period, kept.step)
        return Split(self.dim, tuple(-((offset - cut) // kept.step) for cut in self.cuts), phase)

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
    splits: tuple[Split | None, ...] = (None, None)

    @property
    def is_whole(self) -> bool:
        return not any(self.splits)

    @property
    def cut_dims(self) -> tuple[int, ...]:
        return tuple(sorted({split.dim for split in self.splits if split}))

    @property
    def tiles(self) -> Placement:
        return _tiles(self)

    @property
    def largest_tile(self) -> int:
        return max(map(volume, self.tiles))

    def each_dim(self, change: Callable[[int, Indices], Indices]) -> Placement:
        """Each rank's tile, with ``change(dim, indices)`` along every dim."""
        return tuple(tuple(starmap(change, enumerate(tile))) for tile in self.tiles)

    def whole(self) -> Layout:
        return Layout(self.shape, self.grid)

    def only_on(self, owner: int) -> Placement:
        """All of the tensor on one rank, and none of it on the others."""
        all_ = everything(self.shape)
        return tuple(
            all_ if rank == owner else along(all_, 0, Indices()) for rank in range(self.grid.size)
        )

    def is_plain(self, dim: int) -> bool:
        """Whether one axis cuts ``dim``, into intervals."""
        splits = [split for split in self.splits if split and split.dim == dim]
        return len(splits) == 1 and splits[0].is_plain(self.shape[dim])

    def mapped(self, shape: Shape, change: Callable[[Split], Split | None]) -> Layout:
        """The layout of ``shape`` that has ``change`` of each split."""
        return Layout(shape, self.grid, tuple(split and change(split) for split in self.splits))

    def carried(self, shape: Shape, dims: Mapping[int, int] | None = None) -> Layout:
        """The layout of ``shape`` in which ``dims[d]``, by default ``d``, is cut as ``d`` is here.

        A split is dropped if its dim has no counterpart, or one of another size.
        """

        def carry(split: Split) -> Split | None:
            dim = split.dim if dims is None else dims.get(split.dim)
            if dim is None or shape[dim] != self.shape[split.dim]:
                return None
            return replace(split, dim=dim)

        return self.mapped(shape, carry)

    def __str__(self) -> str:
        cuts = [
            f"{name} cut dim {split.dim} at {split}"
            for name, split in zip(("rows", "columns"), self.splits, strict=True)
            if split
        ]
        return ", ".join(cuts) or "whole"


@lru_cache(maxsize=4096)
def _tiles(layout: Layout) -> Placement:
    tiles = [everything(layout.shape)]
    for split, parts in zip(layout.splits, layout.grid, strict=True):
        if split is None:
            tiles = [tile for tile in tiles for _ in range(parts)]
            continue
        owned = [split.owned(part, layout.shape[split.dim]) for part in range(parts)]
        tiles = [along(t, split.dim, t[split.dim] & own) for t in tiles for own in owned]
    return tuple(tiles)
