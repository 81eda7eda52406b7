"""What convolutions and pools share: the choice of cuts, and the halo under a rank's outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import starmap

from fxvae.geometry.grid import widest
from fxvae.geometry.indices import Indices, Placement, Shape
from fxvae.geometry.layout import Layout, Split
from fxvae.geometry.window import Window, per_dim
from fxvae.partition.context import Op
from fxvae.partition.value import Value

#: Tiles this much wider than an even cut would make them are worth moving. Slices, and upsampling
#: from a handful of rows, leave such tiles.
_IMBALANCE = 1.25


def windows_over(x: Value, count: int, *parameters: int | Sequence[int]) -> dict[int, Window]:
    """A window for each of the last ``count`` dims, from kernel, stride, padding and dilation."""
    rows = zip(*(per_dim(parameter, count) for parameter in parameters), strict=True)
    return {dim: Window(*row) for dim, row in enumerate(rows, x.ndim - count)}


def spatial_layout(op: Op, windows: Mapping[int, Window], batch: Sequence[int]) -> Layout:
    """Cut the input so that windows can slide over it. Its present cuts stay if they will do.

    This is also where a tensor that had to be gathered is cut again.
    """
    x = op.input
    splits = [
        split and _kept(op, axis, split, windows, batch)
        for axis, split in enumerate(x.layout.splits)
    ]
    for axis in range(len(splits)):
        if splits[axis] or (len(windows) == 1 and x.layout.is_whole):
            continue
        taken = {split.dim for split in splits if split}
        preferred = (x.ndim - 2 + axis, x.ndim - 1 - axis)
        dim = next((dim for dim in preferred if dim in windows and dim not in taken), None)
        if dim is not None and (even := op.draft.even_split(axis, dim, x.shape[dim])):
            earlier = op.draft.earlier_split(axis, dim, x.shape[dim])
            usable = earlier and earlier.is_plain(x.shape[dim])
            splits[axis] = _balanced(earlier, even) if earlier and usable else even
    return Layout(x.shape, op.draft.grid, tuple(splits))


def _kept(
    op: Op, axis: int, split: Split, windows: Mapping[int, Window], batch: Sequence[int]
) -> Split | None:
    x, window = op.input, windows.get(split.dim)
    if window and x.layout.is_plain(split.dim):
        even = op.draft.even_split(axis, split.dim, x.shape[split.dim])
        return even and _balanced(split, even)
    return split if split.dim in batch or (window and window.is_pointwise) else None


def _balanced(split: Split, even: Split) -> Split:
    return split if widest(split.cuts) <= _IMBALANCE * widest(even.cuts) else even


def output_layout(
    layout: Layout, shape: Shape, windows: Mapping[int, Window], cut: Callable[[Window, int], int]
) -> Layout:
    """Carry the cuts of the input through the windows."""

    def through(split: Split) -> Split | None:
        window = windows.get(split.dim)
        if window is None or (window.is_pointwise and shape[split.dim] == layout.shape[split.dim]):
            return split
        return split.moved(lambda at: cut(window, at), shape[split.dim])

    return layout.mapped(shape, through)


def sources(
    x: Value,
    out: Layout,
    windows: Mapping[int, Window],
    under: Callable[[Window, Indices], Indices] = Window.sources,
    outputs: Placement | None = None,
) -> Placement:
    """The region of ``x`` under each rank's ``outputs``, which by default are its tile."""

    def source(dim: int, indices: Indices) -> Indices:
        if dim not in out.cut_dims:
            return Indices.span(0, x.shape[dim])
        return under(windows[dim], indices) if dim in windows else indices

    return tuple(tuple(starmap(source, enumerate(region))) for region in outputs or out.tiles)


def inner_padding(out: Layout, windows: Mapping[int, Window]) -> list[int]:
    """The padding left to the op. Along a cut dim, the fetch has brought it."""
    return [0 if dim in out.cut_dims else window.padding for dim, window in windows.items()]


def describe_halo(out: Layout, windows: Mapping[int, Window]) -> str:
    cut = {dim: window for dim, window in windows.items() if dim in out.cut_dims and window.reach}
    spans = "×".join(str(window.reach + 1) for window in cut.values())
    return spans and f"its window reaches across the cuts, where it spans {spans}"
