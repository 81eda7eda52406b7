"""How an op computes some rows of its result. A row is an index along whichever dim is banded."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import fx

from fxvae.chunking.attention import Attending
from fxvae.chunking.flows import as_splice
from fxvae.chunking.framewise import followed_dims
from fxvae.chunking.windows import Sliding, padding, upsampling, window_of
from fxvae.chunking.writer import PieceWriter, size_arguments
from fxvae.geometry.indices import along
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import TORCHS, arguments, aten, is_random, op_name
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import OpOverload
from fxvae.support.trees import leaves

#: How many inputs to either side of the nearest an interpolation reads.
_INTERPOLATIONS = {
    "aten.upsample_linear1d": 1,
    "aten.upsample_bilinear2d": 1,
    "aten.upsample_trilinear3d": 1,
    "aten.upsample_bicubic2d": 2,
}


class Read(NamedTuple):
    """An operand of which only some rows are needed."""

    operand: fx.Node
    dim: int
    #: Gives those rows, for some rows of the result. They may be none.
    rows: Callable[[range], range] = lambda rows: rows


class Rows(NamedTuple):
    reads: Sequence[Read]
    #: Writes some rows of the result, given a piece for each read that has any rows.
    make: Callable[[PieceWriter, Sequence[fx.Node], range], fx.Node]
    #: The operands that it needs all of.
    wholes: Sequence[fx.Node] = ()
    #: Equal for rows that ``make`` writes alike, given pieces of the same sizes.
    form: Callable[[range], Hashable] = len


def is_repeatable(node: fx.Node) -> bool:
    """Whether a node may be computed any number of times."""
    if not isinstance(node.target, OpOverload):
        return node.op != "call_function" or op_name(node) == "getitem"
    is_torchs = node.target.namespace in TORCHS and str(node.target) != "fxvae.on_caller.default"
    return is_torchs and not is_random(node)


def rows_of(node: fx.Node, dim: int) -> Rows | None:
    """Return how to compute rows along ``dim`` of a node's result. None if only all at once."""
    types = [info_of(x).type for x in (node, *node.all_input_nodes)]
    if not all(isinstance(type_, TensorType) and type_.numel for type_ in types):
        return None
    if not isinstance(node.target, OpOverload) or not is_repeatable(node):
        return None
    if node.target is aten.reshape.default:
        return _reshaped(node, dim)
    if attending := Attending.of(node, dim):
        return _attended(attending)
    return _aligned(node, dim) or _spliced(node, dim) or _windowed(node, dim)


def _aligned(node: fx.Node, dim: int) -> Rows | None:
    """Each row of the result follows the same row of some operands."""
    named, size = arguments(node), type_of(node).shape[dim]
    reads: dict[tuple[str, fx.Node], Read] = {}
    wholes = []
    for name, value in named.items():
        for x in leaves(value, fx.Node):
            dims = followed_dims(node, name, x)
            if dim in dims and type_of(x).shape[dims.index(dim)] == size:
                reads[name, x] = Read(x, dims.index(dim))
            elif dim not in dims or type_of(x).shape[dims.index(dim)] == 1:  # It is broadcast.
                wholes.append(x)
            else:
                return None

    def make(writer: PieceWriter, pieces: Sequence[fx.Node], rows: range) -> fx.Node:
        given = dict(zip(reads, pieces, strict=True))

        def argument(name: str) -> object:
            return fx.map_arg(named[name], lambda x: given.get((name, x)) or writer.whole(x))

        changed = {name: argument(name) for name, _ in reads}
        return writer.repeat(node, dim, len(rows), **changed | size_arguments(node, dim, len(rows)))

    return Rows(list(reads.values()), make, wholes) if reads else None


def _spliced(node: fx.Node, dim: int) -> Rows | None:
    """The result is stretches of its operands, side by side."""
    splice = as_splice(node, {})
    if splice is None or splice[0] != dim:
        return None

    def read(x: fx.Node, span: range, at: int) -> Read:
        return Read(x, dim, lambda rows: span[max(rows.start - at, 0) : max(rows.stop - at, 0)])

    reads, offset = [], 0
    for x, span, _ in splice[1]:
        reads.append(read(x, span, offset))
        offset += len(span)
    return Rows(reads, lambda writer, pieces, _: writer.joined(pieces, dim))


def _reshaped(node: fx.Node, dim: int) -> Rows | None:
    """Rows stay together if the dims outside them have as many elements before as after."""
    (x,) = node.all_input_nodes
    before, after = type_of(x).shape, type_of(node).shape
    alike = [d for d in range(len(before)) if math.prod(before[:d]) == math.prod(after[:dim])]
    if not alike:
        return None
    own = alike[-1]
    # Both tensors are this many blocks, and a piece is some whole blocks.
    blocks = math.gcd(before[own], after[dim])
    taken, made = before[own] // blocks, after[dim] // blocks
    if blocks == 1 and after[dim] > 1:
        return None

    def sources(rows: range) -> range:
        return range(rows.start // made * taken, -(-rows.stop // made) * taken)

    def make(writer: PieceWriter, pieces: Sequence[fx.Node], rows: range) -> fx.Node:
        size, start = len(sources(rows)) // taken * made, rows.start % made
        piece = writer.reshape(pieces[0], along(after, dim, size))
        return writer.narrow(piece, dim, range(start, start + len(rows)))

    return Rows([Read(x, own, sources)], make, form=lambda rows: (len(rows), rows.start % made))


def _attended(attending: Attending) -> Rows:
    """Each row of the result reads its own queries, and the rows of keys in their windows."""
    (query, *others), (_, dim, reach) = attending.operands, attending
    if not reach.sees_all(type_of(others[0]).shape[dim]):
        reads = [Read(query, dim), *(Read(x, dim, reach.span) for x in others)]
        return Rows(reads, attending.make, form=attending.form)

    def make(writer: PieceWriter, pieces: Sequence[fx.Node], rows: range) -> fx.Node:
        return attending.make(writer, [*pieces, *map(writer.whole, others)], rows)

    return Rows([Read(query, dim)], make, others)


def _windowed(node: fx.Node, dim: int) -> Rows | None:
    """Each row of the result reads a few neighbouring rows of the first operand."""
    x = node.args[0] if node.args else None
    if not isinstance(x, fx.Node) or type_of(x).ndim != type_of(node).ndim:
        return None
    is_mirror = node.target is aten.pad.default and arguments(node)["mode"] == "reflect"
    window = padding(node, dim) if is_mirror else window_of(node, dim) or _other_window(node, dim)
    if window is None or (node.target is aten.slice.Tensor and node.args[1] != dim):
        return None
    size = type_of(x).shape[dim]

    def given(rows: range) -> range:
        inside = window.inside(rows, size)
        if not is_mirror:
            return inside
        # Row -i mirrors row i, and row (size - 1) + i mirrors row (size - 1) - i.
        wanted = window.sources(rows)
        start, stop = (
            min(inside.start, 2 * size - 1 - wanted.stop),
            max(inside.stop, 1 - wanted.start),
        )
        return range(start, stop)

    def form(rows: range) -> Hashable:
        wanted, own = window.sources(rows), given(rows)
        return (
            len(rows),
            rows.start % window.period,
            wanted.start - own.start,
            wanted.stop - own.stop,
        )

    def make(writer: PieceWriter, pieces: Sequence[fx.Node], rows: range) -> fx.Node:
        return window.make(writer, pieces[0], rows, given(rows))

    return Rows([Read(x, dim, given)], make, leaves(node.args[1:], fx.Node), form)


def _other_window(node: fx.Node, dim: int) -> Sliding | None:
    """Return a window that only bands have a use for, as no causal model slides it along time."""
    if reach := _INTERPOLATIONS.get(op_name(node)):
        nearest = None if arguments(node)["align_corners"] else upsampling(node, dim)
        if nearest is None:
            return None

        def sources(rows: range) -> range:
            under = nearest.sources(rows)
            return range(under.start - reach, under.stop + reach)

        return nearest._replace(sources=sources)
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
