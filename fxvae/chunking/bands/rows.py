"""How an op computes some rows of its result. A row is an index along whichever dim is banded."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

from torch import fx

from fxvae.chunking.attention import Attending
from fxvae.chunking.bands.sliding import INTERPOLATIONS, band_window
from fxvae.chunking.flows import as_splice
from fxvae.chunking.framewise import followed_dims
from fxvae.chunking.windows import padding, pool_window, window_of
from fxvae.chunking.writer import PieceWriter, size_arguments
from fxvae.geometry.indices import Indices, along
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import TORCHS, arguments, aten, is_random, op_name
from fxvae.ir.types import TensorType
from fxvae.partition.rules.interpolation import resize_of
from fxvae.partition.strategies.taps import taps_along
from fxvae.support._torch.dispatch import OpOverload
from fxvae.support.trees import leaves


class Read(NamedTuple):
    """An operand of which only some rows are needed."""

    operand: fx.Node
    dim: int
    #: Gives those rows, for some rows of the result. They may be none.
    rows: Callable[[range], range] = lambda rows: rows
    #: If it wraps around to the other end of the operand, all the rows that it takes there. A
    #: sweep cannot make those when they are read, so they are made and kept before it starts.
    wrapped: range | None = None


class Rows(NamedTuple):
    reads: Sequence[Read]
    #: Writes some rows of the result, given a piece for each read that has any rows.
    make: Callable[[PieceWriter, Sequence[fx.Node], range], fx.Node]
    #: The operands that it needs all of.
    wholes: Sequence[fx.Node] = ()
    #: Equal for rows that ``make`` writes alike, given pieces of the same sizes.
    form: Callable[[range], Hashable] = len
    #: Whether each band has a form of its own.
    is_irregular: bool = False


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
    kinds = _aligned, _spliced, _wrapping, _windowed, _pooled, _resampled
    return next(filter(None, (kind(node, dim) for kind in kinds)), None)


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
    reads = _side_by_side([(x, span) for x, span, _ in splice[1]], dim)
    return Rows(reads, lambda writer, pieces, _: writer.joined(pieces, dim))


def _side_by_side(stretches: Sequence[tuple[fx.Node, range]], dim: int) -> list[Read]:
    def read(x: fx.Node, span: range, at: int) -> Read:
        return Read(x, dim, lambda rows: span[max(rows.start - at, 0) : max(rows.stop - at, 0)])

    starts = accumulate((len(span) for _, span in stretches), initial=0)
    return [read(x, span, at) for (x, span), at in zip(stretches, starts, strict=False)]


def _wrapping(node: fx.Node, dim: int) -> Rows | None:
    """A circular pad or a roll puts its operand's last rows before it, or its first after it."""
    if node.target not in (aten.pad.default, aten.roll.default):
        return None
    named = arguments(node)
    x, size = named["self"], type_of(named["self"]).shape[dim]
    if node.target is aten.pad.default:
        name, amounts, place = "pad", list(named["pad"]), 2 * (type_of(x).ndim - 1 - dim)
        before, after = amounts[place : place + 2] or (0, 0)
        if named["mode"] != "circular" or min(before, after) < 0:
            return None
        body, amounts[place : place + 2] = range(size), (0, 0)
    else:
        if not named["dims"]:
            return None
        name, dims = "shifts", [each % type_of(x).ndim for each in named["dims"]]
        shifts = list(zip(named["shifts"], dims, strict=True))
        amounts = [0 if own == dim else shift for shift, own in shifts]
        shift = (sum(named["shifts"]) - sum(amounts)) % size
        # Of the two stretches that change places, the shorter is the one that wraps.
        before, after = (shift, 0) if 2 * shift <= size else (0, size - shift)
        body = range(after, size - before)
    last, first = range(size - before, size), range(after)
    head, middle, tail = _side_by_side([(x, last), (x, body), (x, first)], dim)
    reads = [head._replace(wrapped=last), middle, tail._replace(wrapped=first)]

    def make(writer: PieceWriter, pieces: Sequence[fx.Node], rows: range) -> fx.Node:
        joined = writer.joined(pieces, dim)
        if not any(amounts):
            return joined
        return writer.repeat(node, dim, len(rows), self=joined, **{name: amounts})

    return Rows([read for read in reads if read is middle or read.wrapped], make)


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
    is_framing = node.target in (aten.unfold.default, aten.unfold_backward.default)
    if not isinstance(x, fx.Node) or (type_of(x).ndim != type_of(node).ndim and not is_framing):
        return None
    is_mirror = node.target is aten.pad.default and arguments(node)["mode"] == "reflect"
    window = padding(node, dim) if is_mirror else window_of(node, dim) or band_window(node, dim)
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


def _pooled(node: fx.Node, dim: int) -> Rows | None:
    """A pool that meets padding runs as it is on a piece, and the outputs at a cut are dropped.

    So the op itself decides what its padding counts for, and where its last window ends.
    """
    if (window := pool_window(node, dim)) is None:
        return None
    named, kernel, stride, pad = arguments(node), window.kernel, window.stride, window.padding
    x, size = named["self"], type_of(named["self"]).shape[dim]

    def given(rows: range) -> range:
        # The piece starts on a multiple of the stride, so that its windows are those of the whole.
        # Some kernels refuse one that is shorter than a window.
        wanted = window.sources(Indices.join([rows]))
        start = max(min(wanted.start, size - kernel), 0) // stride * stride
        return range(start, min(max(wanted.stop, start + kernel), size))

    def first(rows: range) -> int:
        return rows.start - given(rows).start // stride

    def make(writer: PieceWriter, pieces: Sequence[fx.Node], rows: range) -> fx.Node:
        length = len(given(rows))
        travel = length + 2 * pad - window.reach - 1
        if named["ceil_mode"]:  # It adds a window, unless that would start past the input.
            travel = min(travel + stride - 1, length + pad - 1)
        made = writer.repeat(node, dim, travel // stride + 1, self=pieces[0])
        return writer.narrow(made, dim, range(first(rows), first(rows) + len(rows)))

    return Rows([Read(x, dim, given)], make, form=lambda rows: (len(rows), first(rows)))


def _resampled(node: fx.Node, dim: int) -> Rows | None:
    """With its corners aligned, an interpolation has other weights for each row.

    So the rows are weighted sums, as on a shard, and the op itself resizes only the other dims.
    """
    if op_name(node) not in INTERPOLATIONS or dim < 2 or not arguments(node)["align_corners"]:
        return None
    named, type_ = arguments(node), type_of(node)
    if not type_.dtype.is_floating_point:
        return None
    taps = taps_along(resize_of(node), dim - 2)

    def make(writer: PieceWriter, pieces: Sequence[fx.Node], rows: range) -> fx.Node:
        own, shape = taps.local(Indices.join([rows])), along([1] * type_.ndim, dim, len(rows))
        terms = []
        for indices, weights in zip(own.indices, own.weights, strict=True):
            index, weight = (
                writer.constant(t, type_.device) for t in (indices, weights.view(shape))
            )
            picked = writer.infer(aten.index_select.default, pieces[0], dim, index)
            terms.append(writer.infer(aten.mul.Tensor, picked, weight))
        total = writer.cast(reduce(partial(writer.infer, aten.add.Tensor), terms), type_.dtype)
        changed: dict[str, object] = dict(size_arguments(node, dim, len(rows)))
        if scales := named["scale_factors"]:
            changed["scale_factors"] = list(along(scales, dim - 2, 1.0))
        return writer.repeat(node, dim, len(rows), input=total, **changed)

    read = Read(named["input"], dim, lambda rows: taps.sources(Indices.join([rows])).runs[0])
    return Rows([read], make, form=lambda rows: rows, is_irregular=True)
