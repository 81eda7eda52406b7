"""Overlapped tiling: each rank runs the entire function on its tile and a margin around it.

This is ``strategy="overlap"``. The result is a program with one tile for each rank, like that of a
model which does its own tiling. It is approximate, as no rank sees beyond its margin.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise, product
from typing import Any

from torch import fx

from fxvae.errors import OptionError
from fxvae.geometry.indices import Shape
from fxvae.ir.builder import add_call
from fxvae.ir.metadata import NodeInfo, type_of
from fxvae.ir.ops import aten
from fxvae.ir.program import Program
from fxvae.partition.input_layouts import InputSharding
from fxvae.partition.tiling.model_tiles import with_owners

#: An interval along one axis, in fractions of the image, so that it holds at every resolution.
_Span = tuple[Fraction, Fraction]


def with_overlapped_tiles(
    program: Program,
    input_sharding: InputSharding,
    margin: int,
    capture: Callable[[Sequence[Shape]], Program],
) -> Program:
    """Rewrite ``program`` as one tile for each rank, with ``margin`` latent pixels around each.

    ``capture`` traces the same function at other input shapes.
    """
    if program.mutated or not input_sharding.activations:
        raise OptionError('strategy="overlap" needs a function of images that changes no input.')
    builder = _TiledProgram(program, input_sharding)
    axes = [_spans(cuts, margin * input_sharding.alignment) for cuts in input_sharding.cuts]
    at_shapes: dict[Sequence[Shape], Program] = {}
    # For each row of the grid, the cropped results of each of its tiles.
    rows: dict[int, list[list[fx.Node]]] = {}
    for rank, spans in enumerate(product(*axes)):
        tile, window = zip(*spans, strict=True)
        if all(start < stop for start, stop in tile):
            builder.rank = rank
            inputs = [builder.windowed(node, window) for node in program.inputs]
            shapes = tuple(type_of(x).shape for x in inputs)
            if shapes not in at_shapes:
                at_shapes[shapes] = capture(shapes)
            made = zip(builder.inline(at_shapes[shapes], inputs), program.outputs, strict=True)
            crops = [builder.cropped(*y, tile, window) for y in made]
            rows.setdefault(rank // input_sharding.grid.cols, []).append(crops)
    return builder.finish(list(rows.values()))


def _spans(cuts: Sequence[int], margin: int) -> list[tuple[_Span, _Span]]:
    """Return each tile along one axis, with the window that adds the margin to it."""

    def span(start: int, stop: int) -> _Span:
        return Fraction(max(start, 0), cuts[-1]), Fraction(min(stop, cuts[-1]), cuts[-1])

    return [(span(a, b), span(a - margin, b + margin)) for a, b in pairwise(cuts)]


class _TiledProgram:
    """Builds the new program: a copy of the function for each tile, and their concatenation."""

    def __init__(self, program: Program, input_sharding: InputSharding) -> None:
        #: The rank that owns the nodes being added, or None if all ranks run them.
        self.rank: int | None = None
        self._program, self._sharding = program, input_sharding
        self._graph = fx.Graph()
        self._inputs = {node: self._graph.node_copy(node) for node in program.inputs}
        self._constants: dict[str, Any] = {}
        self._owners: dict[fx.Node, int] = {}

    def windowed(self, node: fx.Node, window: Sequence[_Span]) -> fx.Node:
        """Slice a tile's window out of an input. Inputs that are not images pass unchanged."""
        x = self._inputs[node]
        if node in self._sharding.activations:
            for dim, (start, stop) in zip(self._sharding.dims, window, strict=True):
                if (size := type_of(node).shape[dim]) > 1:
                    x = self._slice(x, dim, start * size, stop * size)
        return x

    def inline(self, part: Program, inputs: Sequence[fx.Node]) -> list[fx.Node]:
        """Append the graph of ``part``, applied to ``inputs``, and return its outputs."""
        copies = dict(zip(part.inputs, inputs, strict=True))
        self._graph.graph_copy(part.graph, copies)
        for original, copy in copies.items():
            if original.op == "get_attr":
                copy.target = f"constant_{len(self._constants)}"
                self._constants[copy.target] = part.constants[str(original.target)]
            elif original.op == "call_function":
                self._own(copy)
        return [copies[node] for node in part.outputs]

    def cropped(
        self, y: fx.Node, untiled: fx.Node, tile: Sequence[_Span], window: Sequence[_Span]
    ) -> fx.Node:
        """Remove the margin from ``y``, the result on a window, which stands for ``untiled``."""
        shape = type_of(untiled).shape
        for dim, (start, stop), (first, last) in zip(
            self._sharding.dims, tile, window, strict=True
        ):
            if stop - start == 1:
                continue
            has_dim = -len(shape) <= dim < len(shape)
            if not has_dim or type_of(y).shape[dim] != (last - first) * shape[dim]:
                raise OptionError(
                    f'strategy="overlap" needs results that scale with the input, but a tile gives '
                    f'{type_of(y)} where the full input gives {type_of(untiled)}. Use "exact".'
                )
            y = self._slice(y, dim, (start - first) * shape[dim], (stop - first) * shape[dim])
        return y

    def finish(self, rows: list[list[list[fx.Node]]]) -> Program:
        """Concatenate the cropped results along the columns and then the rows of the grid."""
        self.rank = None
        down, across = self._sharding.dims
        outputs = (
            self._cat([self._cat([crop[i] for crop in row], across) for row in rows], down)
            for i in range(len(self._program.outputs))
        )
        self._graph.output(tuple(outputs))
        program = replace(self._program, graph=self._graph, constants=self._constants)
        return with_owners(program, self._owners)

    def _slice(self, x: fx.Node, dim: int, start: Fraction, stop: Fraction) -> fx.Node:
        if start.denominator != 1 or stop.denominator != 1:
            raise OptionError(
                f'strategy="overlap" would cut {type_of(x)} inside a pixel. Use a size that is a '
                'multiple of the model\'s stride, or "exact".'
            )
        return self._call(aten.slice.Tensor, x, dim % type_of(x).ndim, int(start), int(stop), 1)

    def _cat(self, parts: list[fx.Node], dim: int) -> fx.Node:
        return self._call(aten.cat.default, parts, dim % type_of(parts[0]).ndim)

    def _call(self, op: Any, *args: Any) -> fx.Node:
        return self._own(add_call(self._graph, NodeInfo(), op, *args))

    def _own(self, node: fx.Node) -> fx.Node:
        if self.rank is not None:
            self._owners[node] = self.rank
        return node
