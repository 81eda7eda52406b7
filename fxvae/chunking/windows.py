"""Ops that slide a window along a dim: which inputs some outputs read, and how to make those."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from fxvae.chunking.writer import PieceWriter, size_arguments
from fxvae.geometry.indices import Indices
from fxvae.geometry.window import Window, per_dim
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten, op_name

_POOLS = ("avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d")


class Sliding(NamedTuple):
    #: The inputs that an interval of outputs reads. They may lie in the padding.
    sources: Callable[[range], range]
    #: Makes those outputs of a piece that has the inputs in the second range.
    make: Callable[[PieceWriter, fx.Node, range, range], fx.Node]
    is_lazy: bool = False
    #: Outputs that lie this far apart are made in the same way.
    period: int = 1

    def inside(self, outputs: range, size: int) -> range:
        """Return the sources in an input of this size. Padding counts as the index beside it."""
        wanted = self.sources(outputs)
        return range(min(max(wanted.start, 0), size - 1), max(min(wanted.stop, size), 1))


def window_of(node: fx.Node, dim: int) -> Sliding | None:
    """Return the window that an op slides along ``dim`` of its first operand, if it has one."""
    slides = _WINDOWS.get(op_name(node).removeprefix("aten."))
    return slides(node, dim) if slides else None


def _pad(node: fx.Node, dim: int) -> Sliding | None:
    named, place = arguments(node), 2 * (type_of(node).ndim - 1 - dim)
    is_local = named["mode"] in ("constant", "replicate") or not any(
        named["pad"][place : place + 2]
    )
    return padding(node, dim) if is_local else None


def padding(node: fx.Node, dim: int) -> Sliding:
    """Return the window of a pad. The piece must also hold all that the padding is a copy of."""
    named, place = arguments(node), 2 * (type_of(node).ndim - 1 - dim)
    ends = named["pad"][place : place + 2] or [0, 0]
    low = ends[0]

    def sources(outputs: range) -> range:
        return range(outputs.start - low, outputs.stop - low)

    def make(cut: PieceWriter, x: fx.Node, outputs: range, given: range) -> fx.Node:
        wanted, amounts = sources(outputs), list(named["pad"])
        before, after = max(given.start - wanted.start, 0), max(wanted.stop - given.stop, 0)
        if any(ends):
            amounts[place : place + 2] = before, after
        if any(amounts):
            x = cut.repeat(node, dim, before + len(given) + after, self=x, pad=amounts)
        start = wanted.start - given.start + before
        return cut.narrow(x, dim, range(start, start + len(outputs)))

    return Sliding(sources, make, is_lazy=True)


def _convolution(node: fx.Node, dim: int) -> Sliding | None:
    named, count, axis = arguments(node), type_of(node).ndim - 2, dim - 2
    if axis < 0:
        return None
    names = "stride", "padding", "dilation", "output_padding"
    lists = {name: per_dim(named[name], count) for name in names}
    *parameters, extra = (each[axis] for each in lists.values())
    window = Window(type_of(named["weight"]).shape[dim], *parameters)
    lists["padding"][axis] = lists["output_padding"][axis] = 0
    is_transposed = named["transposed"]
    # Some outputs would read no input at all.
    if is_transposed and (extra > window.padding or window.reach + 1 < window.stride):
        return None
    if not is_transposed and window.padding > window.reach:
        return None

    def sources(outputs: range) -> range:
        under = window.transposed_sources if is_transposed else window.sources
        return under(Indices.join([outputs])).runs[0]

    def make(cut: PieceWriter, x: fx.Node, outputs: range, given: range) -> fx.Node:
        if is_transposed:
            size = (len(given) - 1) * window.stride + window.reach + 1
            start = outputs.start + window.padding - given.start * window.stride
            made = cut.repeat(node, dim, size, input=x, **lists)
            return cut.narrow(made, dim, range(start, start + len(outputs)))
        wanted = sources(outputs)
        if wanted != given:
            ends = given.start - wanted.start, wanted.stop - given.stop
            amounts = [*[0, 0] * (count - 1 - axis), *ends]
            how = {"like": x, "dim": dim, "size": len(wanted)}
            x = cut.call(aten.pad.default, x, amounts, "constant", None, **how)  # type: ignore[arg-type]
        return cut.repeat(node, dim, len(outputs), input=x, **lists)

    return Sliding(sources, make, period=window.stride if is_transposed else 1)


def pool_window(node: fx.Node, dim: int) -> Window | None:
    """Return the window of a pool along ``dim``. None if it has none there, or is no pool."""
    if op_name(node).removeprefix("aten.") not in _POOLS:
        return None
    named, axis = arguments(node), dim - type_of(node).ndim
    parameters = named["kernel_size"], named["stride"] or named["kernel_size"], named["padding"]
    if -axis > (count := int(op_name(node)[-2])):
        return None
    dilation = named.get("dilation", 1)
    return Window(*(per_dim(each, count)[axis] for each in (*parameters, dilation)))


def _pool(node: fx.Node, dim: int) -> Sliding | None:
    window = pool_window(node, dim)
    if window is None or window.padding or arguments(node)["ceil_mode"]:
        return None
    return Sliding(
        lambda outputs: window.sources(Indices.join([outputs])).runs[0],
        lambda cut, x, outputs, _: cut.repeat(node, dim, len(outputs), self=x),
    )


def upsampling(node: fx.Node, dim: int) -> Sliding | None:
    """Return the window of an upsampling by a whole factor that repeats each input."""
    before, scales = type_of(node.all_input_nodes[0]).shape[dim], arguments(node)["scale_factors"]
    factor, rest = divmod(type_of(node).shape[dim], before)
    if rest or dim < 2 or (scales and scales[dim - 2] != factor):
        return None

    def make(cut: PieceWriter, x: fx.Node, outputs: range, given: range) -> fx.Node:
        size, start = len(given) * factor, outputs.start - given.start * factor
        made = cut.repeat(node, dim, size, input=x, **size_arguments(node, dim, size))
        return cut.narrow(made, dim, range(start, start + len(outputs)))

    def sources(outputs: range) -> range:
        return range(outputs.start // factor, (outputs.stop - 1) // factor + 1)

    return Sliding(sources, make, period=factor)


def _strided_slice(node: fx.Node, dim: int) -> Sliding:
    named = arguments(node)
    kept = range(named["start"], named["end"], named["step"])
    return Sliding(
        lambda outputs: range(kept[outputs.start], kept[outputs.stop - 1] + 1),
        lambda cut, x, run, given: cut.repeat(node, dim, len(run), self=x, start=0, end=len(given)),
    )


def _select(node: fx.Node, dim: int) -> Sliding:
    index = arguments(node)["index"]
    return Sliding(
        lambda _: range(index, index + 1), lambda cut, x, *_: cut.reshape(x, type_of(node).shape)
    )


_WINDOWS: dict[str, Callable[[fx.Node, int], Sliding | None]] = {
    "pad": _pad,
    "convolution": _convolution,
    "slice": _strided_slice,
    "select": _select,
    **dict.fromkeys(_POOLS, _pool),
    **{f"upsample_nearest{n}d": upsampling for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": upsampling for n in (1, 2, 3)},
}
