"""Makes views that merge with the view before them.

A model flattens its grid of tokens for attention, and local attention needs the grid back. Only if
the two cancel can bands follow a row of the picture through the layer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import fx

from fxvae.cost.memory import storages
from fxvae.geometry.indices import Shape
from fxvae.ir.builder import call_like
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten
from fxvae.ir.program import Program
from fxvae.simplify.rewriter import Replacement, Rewriter

_VIEWS = (aten.reshape.default, aten.permute.default)


def as_grid(rewriter: Rewriter, x: fx.Node, grid: Sequence[int]) -> fx.Node:
    """From ``[batch, heads, tokens, channels]`` to ``[batch, *grid, heads, channels]``."""
    batch, heads, _, channels = type_of(x).shape
    return reshaped(rewriter, _permuted(rewriter, x, (0, 2, 1, 3)), [batch, *grid, heads, channels])


def as_sequence(rewriter: Rewriter, x: fx.Node) -> fx.Node:
    """The reverse of :func:`as_grid`."""
    batch, *grid, heads, channels = type_of(x).shape
    flat = reshaped(rewriter, x, [batch, math.prod(grid), heads, channels])
    return _permuted(rewriter, flat, (0, 2, 1, 3))


def reshaped(rewriter: Rewriter, x: fx.Node, shape: Sequence[int]) -> fx.Node:
    while type_of(x).shape != tuple(shape) and _uncopied(x).target is aten.reshape.default:
        x = _uncopied(x).all_input_nodes[0]
    is_same = type_of(x).shape == tuple(shape)
    return x if is_same else rewriter.call(aten.reshape.default, x, list(shape))


def _permuted(rewriter: Rewriter, x: fx.Node, dims: Sequence[int]) -> fx.Node:
    while _uncopied(x).target is aten.permute.default:
        earlier: Any = _uncopied(x).args
        x, dims = earlier[0], [earlier[1][dim] for dim in dims]
    shape = type_of(x).shape
    moved = [dim for dim in dims if shape[dim] > 1]
    if moved == sorted(moved):
        return reshaped(rewriter, x, [shape[dim] for dim in dims])
    return rewriter.call(aten.permute.default, x, list(dims))


def merged_dims(node: fx.Node, dim: int) -> Shape | None:
    """If a node is a reshape that merges several dims into ``dim``: those longer than 1."""
    if node.target is not aten.reshape.default:
        return None
    before, after = type_of(node.all_input_nodes[0]).shape, type_of(node).shape
    edges = [math.prod(before[:count]) for count in range(len(before) + 1)]
    first, last = math.prod(after[:dim]), math.prod(after[: dim + 1])
    if first not in edges or last not in edges:
        return None
    merged = tuple(size for size in before[edges.index(first) : edges.index(last)] if size > 1)
    return merged if len(merged) > 1 else None


def merge_views_of(program: Program, sources: Sequence[fx.Node]) -> None:
    """Merge the views that follow each of ``sources``."""
    found, pending = set(), list(sources)
    while pending:
        users = [x for x in pending.pop().users if x.target in (*_VIEWS, aten.clone.default)]
        found.update(users)
        pending += users
    Rewriter(program).apply(sorted(x for x in found if x.target in _VIEWS), _merged)
    if sources:
        _keep_results_apart(program)


def _keep_results_apart(program: Program) -> None:
    """Copy a result that now views another, as a copy is gone or two calls have become one."""
    storage, output, taken = storages(program.graph), program.graph.output_node(), set()
    results = []
    for x in program.outputs:
        with program.graph.inserting_before(output):
            results.append(call_like(x, aten.clone.default, x) if storage[x] in taken else x)
        taken.add(storage[x])
    output.args = (tuple(results),)


def _merged(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
    args: Any = node.args
    if _uncopied(args[0]).target not in _VIEWS:
        return None
    view = reshaped if node.target is aten.reshape.default else _permuted
    return view(rewriter, *args), "merged with the view before it"


def _uncopied(x: fx.Node) -> fx.Node:
    """Look through a ``contiguous()``. In a program it changes no value."""
    return x.all_input_nodes[0] if x.target is aten.clone.default else x
