"""Shards ops that slide a window, such as convolutions and pools.

This file chooses the cuts, and asks for the inputs under each rank's outputs. How far those reach,
and so the width of the halo, is decided in ``geometry/window.py``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap

from fxvae.geometry.grid import widest
from fxvae.geometry.indices import Indices, RankRegions, Shape
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.geometry.window import Window, per_dim
from fxvae.partition.context import RuleContext

#: A dim is resharded if its widest shard is this much wider than an even one. Slices, and
#: upsampling from a handful of rows, leave such shards.
_IMBALANCE = 1.25


@dataclass(frozen=True)
class Windowed:
    """The windows of an op, and the layout that was chosen for its result."""

    input_shape: Shape
    #: The window along each spatial dim.
    windows: Mapping[int, Window]
    out: Layout

    @property
    def sharded(self) -> dict[int, Window]:
        """The windows along the dims that are sharded."""
        return {dim: self.windows[dim] for dim in self.out.sharded_dims if dim in self.windows}

    def sources(
        self, outputs: RankRegions, under: Callable[[Window, Indices], Indices] = Window.sources
    ) -> RankRegions:
        """Return the input region that each rank needs for its ``outputs``, halo included."""

        def source(dim: int, indices: Indices) -> Indices:
            if dim not in self.out.sharded_dims:
                return Indices.span(0, self.input_shape[dim])
            return under(self.windows[dim], indices) if dim in self.windows else indices

        return tuple(tuple(starmap(source, enumerate(region))) for region in outputs)

    def inner_padding(self) -> list[int]:
        """Return the padding that is left to the op. Along a sharded dim, the fetch adds it."""
        return [0 if dim in self.sharded else w.padding for dim, w in self.windows.items()]

    def describe_halo(self) -> str:
        """Say why there is a halo, for reports. The text is empty if there is none."""
        spans = "×".join(str(w.reach + 1) for w in self.sharded.values() if w.reach)
        return f"its window reaches across the cuts, where it spans {spans}" if spans else ""


def shard_windowed(
    op: RuleContext, count: int, parameters: Sequence[int | Sequence[int]], batch: Sequence[int]
) -> Windowed:
    """Choose the layout of an op that slides windows along the last ``count`` dims of its input.

    ``parameters`` are the kernel size, stride, padding and dilation. Of the other dims, only those
    in ``batch`` may stay sharded.
    """
    rows = zip(*(per_dim(parameter, count) for parameter in parameters), strict=True)
    windows = {dim: Window(*row) for dim, row in enumerate(rows, op.input.ndim - count)}
    return shard_under(op, windows, batch, is_transposed=bool(op.args.get("transposed")))


def shard_under(
    op: RuleContext, windows: Mapping[int, Window], batch: Sequence[int], *, is_transposed: bool
) -> Windowed:
    """Like :func:`shard_windowed`, for windows along any dims."""
    x = op.input

    def through_window(sharding: DimSharding) -> DimSharding | None:
        window, size = windows.get(sharding.dim), op.shape[sharding.dim]
        if window is None or (window.is_pointwise and size == x.shape[sharding.dim]):
            return sharding
        if is_transposed:
            return sharding.moved(lambda cut: cut * window.stride, size)
        return sharding.moved(window.output_cut, size)

    out = _input_layout(op, windows, batch).mapped(op.shape, through_window)
    return Windowed(x.shape, windows, out)


def _input_layout(op: RuleContext, windows: Mapping[int, Window], batch: Sequence[int]) -> Layout:
    """Shard the input so that windows can slide over it, keeping its cuts where they will do.

    This is also where a tensor that had to be gathered is sharded again.
    """
    x = op.input

    def kept(axis: int, sharding: DimSharding) -> DimSharding | None:
        window = windows.get(sharding.dim)
        if window and x.layout.is_plain(sharding.dim):
            even = op.builder.even_sharding(axis, sharding.dim, x.shape[sharding.dim])
            return _balanced(sharding, even) if even else None
        return sharding if sharding.dim in batch or (window and window.is_pointwise) else None

    shardings = [kept(axis, s) if s else None for axis, s in enumerate(x.layout.shardings)]
    for axis in range(len(shardings)):
        if shardings[axis] or (len(windows) == 1 and x.layout.is_replicated):
            continue
        taken = {sharding.dim for sharding in shardings if sharding}
        preferred = (x.ndim - 2 + axis, x.ndim - 1 - axis, *windows)
        dim = next((dim for dim in preferred if dim in windows and dim not in taken), None)
        if dim is not None and (even := op.builder.even_sharding(axis, dim, x.shape[dim])):
            earlier = op.builder.earlier_sharding(axis, dim, x.shape[dim])
            is_usable = earlier and earlier.is_plain(x.shape[dim])
            shardings[axis] = _balanced(earlier, even) if earlier and is_usable else even
    return Layout(x.shape, op.builder.grid, tuple(shardings))


def _balanced(sharding: DimSharding, even: DimSharding) -> DimSharding:
    return sharding if widest(sharding.cuts) <= _IMBALANCE * widest(even.cuts) else even
