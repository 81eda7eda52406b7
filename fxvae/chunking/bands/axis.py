"""Follows one dim of a program's inputs through its ops, and cuts it into bands."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

from torch import fx

from fxvae.chunking.bands.norms import needs_moments, normalised_rows
from fxvae.chunking.bands.rows import Read, Rows, is_repeatable, rows_of
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import aten
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.lower.oversize import oversize

#: The fewest rows of a band at the highest resolution. In thinner ones, halos take what is saved.
_THINNEST = 8
#: The most bands. With more, a call's time goes into launches.
_MOST_BANDS = 128


class Axis:
    """The dim ``axis`` of the inputs that have ``ndim`` dims or more, in each tensor of a program.

    *Data* is what depends on those inputs, or must be computed only once. All else, such as a
    folded weight, is computed again by each step that reads it.
    """

    def __init__(self, program: Program, axis: int, ndim: int) -> None:
        self.program, self.axis, self._ndim = program, axis, ndim
        #: The data that the program computes, in order.
        self.nodes: list[fx.Node] = []
        #: The data among its inputs and nodes, each with its banded dim if it has one.
        self.dims: dict[fx.Node, int | None] = {}
        #: The nodes that can be computed in bands.
        self.rows: dict[fx.Node, Rows] = {}
        #: Those among them that need the moments of all their input.
        self.norms: set[fx.Node] = set()
        self.places = {x: place for place, x in enumerate(program.inputs)}
        self.order = {x: place for place, x in enumerate(program.graph.nodes)}
        for x, is_data in zip(program.inputs, program.activations, strict=True):
            if is_data and (self._seed(x) is not None or self.places[x] in program.donated):
                self.dims[x] = self._seed(x)
        for node in program.graph.nodes:
            follows_data = any(x in self.dims for x in node.all_input_nodes)
            if node.op == "call_function" and (follows_data or not is_repeatable(node)):
                self.nodes.append(node)
                self._follow(node)

    def size(self, x: fx.Node) -> int:
        dim = self.dims[x]
        assert dim is not None
        return type_of(x).shape[dim]

    def is_given(self, x: fx.Node) -> bool:
        """Whether every rank is handed all of a tensor, so that a step can take any part of it."""
        place, program = self.places.get(x), self.program
        return not (place is None or place in program.donated or place in program.sharded_inputs)

    def is_stored(self, x: fx.Node) -> bool:
        """Whether a step that does not compute a tensor finds it in the table."""
        return x in self.dims and (x not in self.places or self.places[x] in self.program.donated)

    def wraps(self, node: fx.Node) -> list[Read]:
        """Return those reads of a node that need rows of the table before a sweep comes to them."""
        reads = self.rows[node].reads if node in self.rows else ()
        return [read for read in reads if read.wrapped and self.is_stored(read.operand)]

    @cached_property
    def _sizes(self) -> list[int]:
        """The numbers of rows that the convolutions have, or else all ops."""
        layers = [x for x in self.rows if x.target is aten.convolution.default]
        return [size for size in map(self.size, layers or self.rows) if size > 1] or [1]

    @cached_property
    def length(self) -> int:
        """The rows at the lowest resolution. The height of a band is counted in those."""
        return max(min(self._sizes), max(self._sizes) // 64, 1)

    def heights(self) -> Iterator[int]:
        """Yield the heights of bands that are worth trying, from the greatest."""
        rows = 1 if any(map(oversize, self.rows)) else _THINNEST
        thinnest = round(rows * self.length / max(self._sizes))
        thinnest = min(max(thinnest, -(-self.length // _MOST_BANDS)), -(-self.length // 2))
        height = self.length
        while height > thinnest:
            yield (height := max(-(-height // 2), thinnest))

    def count(self, height: int) -> int:
        return -(-self.length // height)

    def cuts(self, x: fx.Node, height: int) -> list[range]:
        """Return the rows of a tensor in each band. They advance in step at all resolutions."""
        size, length = self.size(x), self.length
        if size % length and length > 1 and size > 1 and (size - 1) % (length - 1) == 0:
            step = height * (size - 1) // (length - 1)  # As a causal model keeps its first frame.
        elif size >= length:
            step = height * round(size / length)
        else:
            step = -(-height * size // length)
        edges = [min(band * step, size) for band in range(self.count(height))]
        return [range(*ends) for ends in pairwise([*edges, size])]

    def _seed(self, x: fx.Node) -> int | None:
        type_ = info_of(x).type
        if not isinstance(type_, TensorType) or type_.ndim < self._ndim or not type_.numel:
            return None
        return self.axis % type_.ndim if type_.shape[self.axis] > 1 else None

    def _follow(self, node: fx.Node) -> None:
        """Find the dim of a node in which it follows the rows of its operands, or else guess it."""
        self.dims[node], type_ = self._seed(node), info_of(node).type
        known = [(x, dim) for x in node.all_input_nodes if (dim := self.dims.get(x)) is not None]
        if not known or not isinstance(type_, TensorType):
            return
        first, own = known[0]
        if needs_moments(node, own) and first is node.args[0]:
            if not any(x in self.dims for x in node.all_input_nodes[1:]):
                self.dims[node], self.rows[node] = own, normalised_rows(node, own)
                self.norms.add(node)
            return
        likeliest = own + type_.ndim - type_of(first).ndim
        for dim in sorted(range(type_.ndim), key=lambda d: (type_.shape[d] == 1, d != likeliest)):
            rows = rows_of(node, dim)
            if rows and any(read[:2] in known for read in rows.reads):
                if all(map(self._can_serve, rows.reads)):
                    self.dims[node], self.rows[node] = dim, rows
                return

    def _can_serve(self, read: Read) -> bool:
        return not self.is_stored(read.operand) or self.dims[read.operand] == read.dim
