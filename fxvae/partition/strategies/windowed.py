"""What convolutions and pools share: the choice of cuts, and the halo under a rank's outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import starmap

from fxvae.geometry.grid import widest
from fxvae.geometry.indices import Indices, RankRegions, Shape
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.geometry.window import Window, per_dim
from fxvae.partition.context import RuleContext
from fxvae.partition.value import Value

#: Tiles this much wider than an even cut would make them are worth moving. Slices, and upsampling
#: from a handful of rows, leave such tiles.
_IMBALANCE = 1.25


def windows_over(x: Value, count: int, *parameters: int | Sequence[int]) -> dict[int, Window]:
    """A window for each of the last ``count`` dims, from kernel, stride, padding and dilation."""
    rows = zip(*(per_dim(parameter, count) for parameter in parameters), strict=True)
    return {dim: Window(*row) for dim, row in enumerate(rows, x.ndim - count)}


def spatial_layout(op: RuleContext, windows: Mapping[int, Window], batch: Sequence[int]) -> Layout:
    """Cut the input so that windows can slide over it. Its present cuts stay if they will do.

    This is also where a tensor that had to be gathered is cut again.
    """
    x = op.input
    shardings = [
        sharding and _kept(op, axis, sharding, windows, batch)
        for axis, sharding in enumerate(x.layout.shardings)
    ]
    for axis in range(len(shardings)):
        if shardings[axis] or (len(windows) == 1 and x.layout.is_replicated):
            continue
        taken = {sharding.dim for sharding in shardings if sharding}
        preferred = (x.ndim - 2 + axis, x.ndim - 1 - axis)
        dim = next((dim for dim in preferred if dim in windows and dim not in taken), None)
        if dim is not None and (even := op.builder.even_sharding(axis, dim, x.shape[dim])):
            earlier = op.builder.earlier_sharding(axis, dim, x.shape[dim])
            usable = earlier and earlier.is_plain(x.shape[dim])
            shardings[axis] = _balanced(earlier, even) if earlier and usable else even
    return Layout(x.shape, op.builder.grid, tuple(shardings))


def _kept(
    op: RuleContext,
    axis: int,
    sharding: DimSharding,
    windows: Mapping[int, Window],
    batch: Sequence[int],
) -> DimSharding | None:
    x, window = op.input, windows.get(sharding.dim)
    if window and x.layout.is_plain(sharding.dim):
        even = op.builder.even_sharding(axis, sharding.dim, x.shape[sharding.dim])
        return even and _balanced(sharding, even)
    return sharding if sharding.dim in batch or (window and window.is_pointwise) else None


def _balanced(sharding: DimSharding, even: DimSharding) -> DimSharding:
    return sharding if widest(sharding.cuts) <= _IMBALANCE * widest(even.cuts) else even


def output_layout(
    layout: Layout, shape: Shape, windows: Mapping[int, Window], cut: Callable[[Window, int], int]
) -> Layout:
    """Carry the cuts of the input through the windows."""

    def through(sharding: DimSharding) -> DimSharding | None:
        window = windows.get(sharding.dim)
        if window is None or (
            window.is_pointwise and shape[sharding.dim] == layout.shape[sharding.dim]
        ):
            return sharding
        return sharding.moved(lambda at: cut(window, at), shape[sharding.dim])

    return layout.mapped(shape, through)


def sources(
    x: Value,
    out: Layout,
    windows: Mapping[int, Window],
    under: Callable[[Window, Indices], Indices] = Window.sources,
    outputs: RankRegions | None = None,
) -> RankRegions:
    """The region of ``x`` under each rank's ``outputs``, which by default are its tile."""

    def source(dim: int, indices: Indices) -> Indices:
        if dim not in out.sharded_dims:
            return Indices.span(0, x.shape[dim])
        return under(windows[dim], indices) if dim in windows else indices

    return tuple(tuple(starmap(source, enumerate(region))) for region in outputs or out.shards)


def inner_padding(out: Layout, windows: Mapping[int, Window]) -> list[int]:
    """The padding left to the op. Along a cut dim, the fetch has brought it."""
    return [0 if dim in out.sharded_dims else window.padding for dim, window in windows.items()]


def describe_halo(out: Layout, windows: Mapping[int, Window]) -> str:
    cut = {
        dim: window for dim, window in windows.items() if dim in out.sharded_dims and window.reach
    }
    spans = "×".join(str(window.reach + 1) for window in cut.values())
    return spans and f"its window reaches across the cuts, where it spans {spans}"
