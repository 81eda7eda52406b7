"""Finds attention in which each query sees a box of keys, and restates it as one op.

However the model has put it, the later stages then know only ``fxvae::local_attention``.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxvae.geometry.indices import Shape
from fxvae.geometry.reach import Reach
from fxvae.ir.local_attention import LOCAL_ATTENTION
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import ancestors, arguments, aten, calls_to
from fxvae.ir.program import Program
from fxvae.simplify.flex_attention import as_masked_attention
from fxvae.simplify.masks import reach_of
from fxvae.simplify.neighbourhood_ops import from_library
from fxvae.simplify.rewriter import Replacement, Rewriter
from fxvae.simplify.views import as_grid, as_sequence, merge_views_of, merged_dims, reshaped


def find_local_attention(program: Program) -> Program:
    """Runs straight after capture, as no subgraph or library's op can go to a worker."""
    Rewriter(program).apply(list(program.graph.nodes), _Finder().rewrite)
    merge_views_of(program, calls_to(program.graph, LOCAL_ATTENTION))
    program.graph.eliminate_dead_code()
    used = (str(node.target) for node in program.graph.find_nodes(op="get_attr"))
    return replace(program, constants={name: program.constants[name] for name in used})


class _Finder:
    def __init__(self) -> None:
        #: Many layers share one mask.
        self._known: dict[tuple[fx.Node, Shape, Shape], list[Reach] | None] = {}

    def rewrite(self, rewriter: Rewriter, node: fx.Node) -> Replacement | None:
        if named := _masked_arguments(node) or as_masked_attention(rewriter, node):
            result = self._masked(rewriter, node, named)
        else:
            result = from_library(rewriter, node)
        return (result, "sees only a window of keys, and needs no mask") if result else None

    def _masked(self, rewriter: Rewriter, node: fx.Node, named: dict[str, Any]) -> fx.Node | None:
        operands = query, key, _ = [named[name] for name in ("query", "key", "value")]
        if not all(type_of(x).numel and type_of(x).dtype == type_of(node).dtype for x in operands):
            return None
        for grids in _grids(query, type_of(key).shape[-2]):
            if (known := (named["attn_mask"], *grids)) not in self._known:
                self._known[known] = reach_of(known[0], rewriter.constants, *grids)
            if reach := self._known[known]:
                return _on_grids(rewriter, node, operands, grids, reach, named["scale"])
        return None


def _masked_arguments(node: fx.Node) -> dict[str, Any] | None:
    """Return the arguments of ATen's attention, if a mask alone says what it attends to."""
    if node.target is not aten.scaled_dot_product_attention.default:
        return None
    named = arguments(node)
    return None if named["dropout_p"] or named["is_causal"] or not named["attn_mask"] else named


def _on_grids(
    rewriter: Rewriter,
    node: fx.Node,
    operands: Sequence[fx.Node],
    grids: tuple[Shape, Shape],
    reach: Sequence[Reach],
    scale: float | None,
) -> fx.Node | None:
    """From ``[..., heads, tokens, channels]`` to the op's ``[batch, *grid, heads, channels]``."""
    *outer, _, _ = shape = type_of(node).shape
    batch_dims = tuple(outer[: max(len(outer) - 1, 1)])
    batch = math.prod(batch_dims)
    query, key, value = (type_of(x).shape for x in operands)
    if query[:-2] != tuple(outer) or key[:-1] != value[:-1] or len(key) != len(query):
        return None

    def on_grid(x: fx.Node, grid: Shape) -> fx.Node:
        own = (*batch_dims, *type_of(x).shape[len(batch_dims) :])
        if own != type_of(x).shape:
            x = rewriter.call(aten.expand.default, x, list(own))
        own_heads = math.prod(own[len(batch_dims) : -2])
        return as_grid(rewriter, reshaped(rewriter, x, [batch, own_heads, *own[-2:]]), grid)

    given = map(on_grid, operands, (grids[0], grids[1], grids[1]))
    result = rewriter.call(LOCAL_ATTENTION, *given, list(map(str, reach)), scale)
    return reshaped(rewriter, as_sequence(rewriter, result), shape)


def _grids(query: fx.Node, keys: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield grids that the queries and so many keys may lie on. The mask decides if one fits."""
    tokens = type_of(query).shape[-2]
    grid = _flattened_into(query, tokens)
    if grid and keys % (inner := math.prod(grid[1:])) == 0:
        yield grid, (keys // inner, *grid[1:])
    yield (tokens,), (keys,)


def _flattened_into(x: fx.Node, tokens: int) -> Shape | None:
    """Return the dims that the latest reshape before ``x`` has merged into so many tokens."""
    for node in sorted(ancestors([x]), reverse=True):
        if node.target is aten.reshape.default and tokens in (shape := type_of(node).shape):
            found = (merged_dims(node, dim) for dim, size in enumerate(shape) if size == tokens)
            if grid := next(filter(None, found), None):
                return grid
    return None
