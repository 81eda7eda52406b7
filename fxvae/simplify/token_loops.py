"""Restates a loop over runs of flattened tokens as a few steps along their grid.

To save memory, a model may flatten a clip and send 16,384 tokens at a time through its MLP. Those
runs start in the middle of a row, so no band could follow them, and a clip has thousands. The MLP
treats each token by itself, so any other division gives the same.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from torch import fx

from fxvae.geometry.indices import Shape
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten, is_elementwise
from fxvae.ir.program import Program
from fxvae.simplify.rewriter import Replacement, Rewriter
from fxvae.simplify.views import merge_views_of, merged_dims, reshaped
from fxvae.support.trees import leaves

#: An MLP's three hidden tensors, four times as wide, then take 1.5 times the memory of its input.
_MOST_STEPS = 8


def step_along_grids(program: Program) -> Program:
    results = []

    def regrouped(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
        bodies = [_Body.of(*each) for each in _passes(node)]
        if len(bodies) < 2 or not (body := bodies[0]):
            return None
        if not all(each and each.key == body.key for each in bodies):
            return None
        if not (grid := body.grid(type_of(node).shape[-2])):
            return None
        # Steps follow the outermost dim of the grid. None is so thin that it could not be sharded.
        count = min(len(bodies), _MOST_STEPS, grid[0] // 2)
        edges = (grid[0] * step // count for step in range(count + 1))
        parts = [body.on(rewriter, grid, range(*ends)) for ends in pairwise(edges)]
        results.append(rewriter.call(aten.cat.default, parts, type_of(node).ndim - 2))
        return reshaped(rewriter, results[-1], type_of(node).shape), "steps along the grid"

    joins = (aten.cat.default, aten.slice_scatter.default)
    Rewriter(program).apply([x for x in program.graph.nodes if x.target in joins], regrouped)
    merge_views_of(program, results)
    return program


def _passes(node: fx.Node) -> list[tuple[range, fx.Node]]:
    """If a node joins runs of tokens, or writes the last of them: each run, and its values."""
    dim, dtype = type_of(node).ndim - 2, type_of(node).dtype
    args: Any = node.args
    if node.target is aten.cat.default:
        if args[1] != dim or any(type_of(x).dtype != dtype for x in args[0]):
            return []
        edges = accumulate((type_of(x).shape[dim] for x in args[0]), initial=0)
        return [(range(*ends), x) for ends, x in zip(pairwise(edges), args[0], strict=True)]
    if dim < 0:
        return []
    found, unwritten = [], type_of(node).shape[dim]
    while unwritten and node.target is aten.slice_scatter.default:
        named = arguments(node)
        run = range(type_of(node).shape[dim])[named["start"] : named["end"] : named["step"]]
        if (named["dim"], run.stop, run.step) != (dim, unwritten, 1):
            break
        if type_of(named["src"]).dtype != dtype:
            break
        found.append((run, _unmoved(named["src"])))
        node, unwritten = _unmoved(named["self"]), run.start
    return [] if unwritten else found[::-1]


def _unmoved(x: fx.Node) -> fx.Node:
    """Look through the views and copies that an assignment leaves, which change nothing."""
    while x.target in (aten.reshape.default, aten.copy.default):
        source: Any = x.args[x.target is aten.copy.default]
        if type_of(source) != type_of(x):
            break
        x = source
    return x


@dataclass(frozen=True)
class _Body:
    """What one pass does with its run of tokens."""

    #: The slices that take the run, and then the ops on those, in the order of the graph.
    reads: list[fx.Node]
    ops: list[fx.Node]

    @staticmethod
    def of(run: range, result: fx.Node) -> _Body | None:
        """None unless ``result`` is made of just those tokens, each by itself."""
        reads, ops, pending = set(), set(), [result]
        while pending:
            node = pending.pop()
            bounds = type_of(result).ndim - 2, run.start, run.stop, 1
            if type_of(node).shape[:-1] != type_of(result).shape[:-1]:
                return None
            if node.target is aten.slice.Tensor and node.args[1:] == bounds:
                reads.add(node)
            elif node not in ops:
                if not (operands := _tokenwise_operands(node)):
                    return None
                ops.add(node)
                pending += operands
        weights = {
            x for op in ops if not is_elementwise(op.target) for x in leaves(op.args[1:], fx.Node)
        }
        is_tokenwise = ops and weights.isdisjoint(reads | ops)
        return _Body(sorted(reads), sorted(ops)) if is_tokenwise else None

    @property
    def key(self) -> str:
        """Equal for two passes that do the same to the same tensors."""
        names = {x: f"a run of {x.args[0]}" for x in self.reads}
        names |= {x: str(number) for number, x in enumerate(self.ops)}

        def name(x: fx.Node) -> Any:
            if (
                x not in names and x.target is aten._to_copy.default
            ):  # As autocast has each pass do.
                return name(x.all_input_nodes[0]), x.kwargs
            return names.get(x, x)

        return repr([(x.target, fx.map_arg((x.args, x.kwargs), name)) for x in self.ops])

    def grid(self, tokens: int) -> Shape | None:
        """Return the dims that were flattened into the tokens, if the loop has read all of them."""
        sources = [x.all_input_nodes[0] for x in self.reads]
        is_all = all(type_of(x).shape[-2] == tokens for x in sources)
        return merged_dims(sources[0], type_of(sources[0]).ndim - 2) if is_all else None

    def on(self, rewriter: Rewriter, grid: Shape, rows: range) -> fx.Node:
        """Insert the body once more, for some indices of the grid's first dim."""
        copies = {}
        for node in self.reads:
            *outer, _, channels = type_of(source := node.all_input_nodes[0]).shape
            x = reshaped(rewriter, source, [*outer, *grid, channels])
            copies[node] = rewriter.call(aten.slice.Tensor, x, len(outer), rows.start, rows.stop, 1)
        for node in self.ops:
            args: Any
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
            if node.target is aten.slice.Tensor:
                args = args[0], type_of(args[0]).ndim - 1, *args[2:]
            copies[node] = rewriter.call(node.target, *args, **kwargs)
        return copies[self.ops[-1]]


def _tokenwise_operands(node: fx.Node) -> list[fx.Node]:
    """Return the operands that hold tokens, if the op treats each token by itself."""
    if is_elementwise(node.target):
        return [x for x in node.all_input_nodes if type_of(x).ndim > 1]
    if node.target in (aten.layer_norm.default, aten.rms_norm.default):
        is_tokenwise = len(arguments(node)["normalized_shape"]) == 1
    elif node.target is aten.slice.Tensor:
        is_tokenwise = arguments(node)["dim"] == type_of(node).ndim - 1
    else:
        is_tokenwise = node.target is aten.linear.default
    return node.all_input_nodes[:1] if is_tokenwise else []
