"""The windows that only bands have a use for, as no causal model slides them along time."""

from __future__ import annotations

from torch import fx

from fxvae.chunking.windows import Sliding, upsampling
from fxvae.chunking.writer import PieceWriter
from fxvae.geometry.indices import Indices, along
from fxvae.geometry.window import Window
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten, op_name

#: How many inputs to either side of the nearest an interpolation reads.
INTERPOLATIONS = {
    "aten.upsample_linear1d": 1,
    "aten.upsample_bilinear2d": 1,
    "aten.upsample_trilinear3d": 1,
    "aten.upsample_bicubic2d": 2,
}


def band_window(node: fx.Node, dim: int) -> Sliding | None:
    """Return the window that an op slides along ``dim`` of its first operand, if it has one."""
    if reach := INTERPOLATIONS.get(op_name(node)):
        nearest = None if arguments(node)["align_corners"] else upsampling(node, dim)
        if nearest is None:
            return None

        def sources(rows: range) -> range:
            under = nearest.sources(rows)
            return range(under.start - reach, under.stop + reach)

        return nearest._replace(sources=sources)
    if node.target is aten.unfold.default:
        return _frames(node, dim)
    if node.target is aten.unfold_backward.default:
        return _overlap_add(node, dim)
    is_shuffle = node.target in (aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
    return _shuffle(node, dim) if is_shuffle and dim >= type_of(node).ndim - 2 else None


def _shuffle(node: fx.Node, dim: int) -> Sliding:
    before, after = type_of(node.all_input_nodes[0]).shape[dim], type_of(node).shape[dim]
    taken, made = max(before // after, 1), max(after // before, 1)

    def sources(rows: range) -> range:
        return range(rows.start // made * taken, -(-rows.stop // made) * taken)

    def make(writer: PieceWriter, x: fx.Node, rows: range, given: range) -> fx.Node:
        piece, start = (
            writer.repeat(node, dim, len(given) // taken * made, self=x),
            rows.start % made,
        )
        return writer.narrow(piece, dim, range(start, start + len(rows)))

    return Sliding(sources, make, period=made)


def _frames(node: fx.Node, dim: int) -> Sliding | None:
    named = arguments(node)
    if dim != named["dimension"] % max(type_of(node).ndim - 1, 1) or type_of(node).ndim < 2:
        return None
    window = Window(named["size"], named["step"])
    return Sliding(
        lambda rows: window.sources(Indices.join([rows])).runs[0],
        lambda writer, x, rows, _: writer.repeat(node, dim, len(rows), self=x),
    )


def _overlap_add(node: fx.Node, dim: int) -> Sliding | None:
    named, shape = arguments(node), type_of(node).shape
    window = Window(named["size"], named["step"])
    if dim != named["dim"] % len(shape):
        return None

    def make(writer: PieceWriter, x: fx.Node, rows: range, given: range) -> fx.Node:
        # Rows past the last frame are zeros, which the op adds if it is asked for that many.
        start = given.start * window.stride
        size = max(len(window.sources(Indices.join([given]))), rows.stop - start)
        made = writer.repeat(node, dim, size, grad_in=x, input_sizes=list(along(shape, dim, size)))
        return writer.narrow(made, dim, range(rows.start - start, rows.stop - start))

    def sources(rows: range) -> range:
        return window.transposed_sources(Indices.join([rows])).runs[0]

    return Sliding(sources, make, period=window.stride)
