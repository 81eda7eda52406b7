"""Local attention whose windows are whole frames, as one unmasked attention for each frame.

Under a frame-causal mask every rank needs all earlier keys, so there is no halo to gain. Slices of
one gather then serve better than the copies that tiles take.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import fx

from fxvae.ir.local_attention import LOCAL_ATTENTION, reach_by_dim
from fxvae.ir.metadata import annotate, type_of
from fxvae.ir.ops import arguments, aten, calls_to
from fxvae.ir.program import Program
from fxvae.simplify.rewriter import Replacement, Rewriter
from fxvae.simplify.views import as_grid, as_sequence, merge_views_of

_ATTENTION = aten.scaled_dot_product_attention.default
#: More blocks than this would be many small kernels.
_MOST_BLOCKS = 256


class _Call(NamedTuple):
    """Attention on ``[batch, heads, tokens, channels]``."""

    query: fx.Node
    key: fx.Node
    value: fx.Node
    scale: float | None

    @property
    def shares_keys(self) -> bool:
        return type_of(self.query).shape[1] != type_of(self.key).shape[1]


def attend_by_blocks(program: Program, fewest_queries: int = 0) -> Program:
    """Run one unmasked attention for each block of queries, on only the keys that it may see.

    Where a block has less than ``fewest_queries``, equal blocks share a call, under a mask that has
    one row for each of them.
    """
    results = []

    def by_blocks(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
        if not (blocks := _blocks_of(node)):
            return None
        operands = (as_sequence(rewriter, arguments(node)[name]) for name in _Call._fields[:3])
        call = _Call._make((*operands, arguments(node)["scale"]))
        if len(groups := _groups(call, list(blocks), fewest_queries)) < len(blocks):
            parts = [_attend_together(rewriter, call, {b: blocks[b] for b in g}) for g in groups]
            note = "runs some blocks at a time"
        else:
            parts, note = _attend_apart(rewriter, call, blocks), "runs block by block, with no mask"
        results.append(rewriter.call(aten.cat.default, parts, 2))
        return as_grid(rewriter, results[-1], type_of(node).shape[1:-2]), note

    Rewriter(program).apply(calls_to(program.graph, LOCAL_ATTENTION), by_blocks)
    merge_views_of(program, results)
    return program


def _blocks_of(node: fx.Node) -> dict[range, range] | None:
    """Return the tokens that each run of queries sees, if no rank could do with a halo of them.

    That is so where the windows are whole frames of a video, or some query sees every key.
    """
    named = arguments(node)
    queries, keys = (type_of(named[name]).shape[1:-2] for name in ("query", "key"))
    outer, *inner = reach_by_dim(named["reach"]).values()
    if not all(each.sees_all(size) for each, size in zip(inner, keys[1:], strict=True)):
        return None
    is_global = len(keys) >= 3 or range(keys[0]) in outer.blocks.values()
    if not is_global or outer.step > 1 or len(outer.blocks) > _MOST_BLOCKS:
        return None

    def tokens(span: range, grid: Sequence[int]) -> range:
        return range(span.start * math.prod(grid[1:]), span.stop * math.prod(grid[1:]))

    return {tokens(rows, queries): tokens(seen, keys) for rows, seen in outer.blocks.items()}


def _attend_apart(rewriter: Rewriter, call: _Call, blocks: dict[range, range]) -> list[fx.Node]:
    query, key, value, scale = call
    rest, part = {"scale": scale, "enable_gqa": call.shares_keys}, partial(_tokens, rewriter)
    # The block that sees most comes first, so that one gather of its keys serves the others.
    results = {
        rows: rewriter.call(
            _ATTENTION, part(query, rows), part(key, seen), part(value, seen), **rest
        )
        for rows, seen in sorted(blocks.items(), key=lambda block: -len(block[1]))
    }
    return [results[rows] for rows in blocks]


def _tokens(rewriter: Rewriter, x: fx.Node, span: range) -> fx.Node:
    dim = type_of(x).ndim - 2
    is_all = len(span) == type_of(x).shape[dim]
    return x if is_all else rewriter.call(aten.slice.Tensor, x, dim, span.start, span.stop, 1)


def _groups(call: _Call, blocks: Sequence[range], fewest_queries: int) -> list[Sequence[range]]:
    """Divide the blocks evenly into groups of enough queries, or into groups of one."""
    size = 1
    if not call.shares_keys and len(set(map(len, blocks))) == 1:
        queries = math.prod(type_of(call.query).shape[:2]) * len(blocks[0])
        size = max(-(-fewest_queries // queries), 1)
    count = -(-len(blocks) // size)
    return [blocks[a:b] for a, b in pairwise(len(blocks) * i // count for i in range(count + 1))]


def _attend_together(rewriter: Rewriter, given: _Call, blocks: dict[range, range]) -> fx.Node:
    """Make each block a head. All of them share the keys that any sees, which are not copied."""
    call, (batch, heads, _, width) = rewriter.call, type_of(given.value).shape
    rows, seen = (
        range(min(each.start for each in spans), max(each.stop for each in spans))
        for spans in (blocks, blocks.values())
    )
    outer = batch * heads, len(blocks)

    def shared(x: fx.Node) -> fx.Node:
        whole = call(aten.reshape.default, x, [batch * heads, 1, *type_of(x).shape[2:]])
        annotate(whole, replicated=True)  # So that it is gathered before it is expanded.
        return call(aten.expand.default, _tokens(rewriter, whole, seen), [*outer, -1, -1])

    def mask_row(own: range) -> fx.Node:
        where = {"dtype": torch.bool, "device": type_of(given.query).device}
        ones = call(aten.full.default, [1, 1, 1, len(own)], True, **where)
        return call(aten.pad.default, ones, [own.start - seen.start, seen.stop - own.stop])

    query = _tokens(rewriter, given.query, rows)
    query = call(aten.reshape.default, query, [*outer, -1, type_of(query).shape[-1]])
    mask = call(aten.cat.default, list(map(mask_row, blocks.values())), 1)
    keys, values = shared(given.key), shared(given.value)
    result = call(_ATTENTION, query, keys, values, mask, scale=given.scale)
    return call(aten.reshape.default, result, [batch, heads, len(rows), width])
