"""Attention under a block mask, as one unmasked attention for each block of queries.

A frame-causal mask has tokens² elements, yet depends on no input. So it is computed when compiling,
as blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import fx

from fxvae.ir.metadata import annotate, type_of
from fxvae.ir.ops import arguments, aten, calls_to
from fxvae.ir.program import Program
from fxvae.simplify.blocks import Blocks
from fxvae.simplify.constants import evaluate
from fxvae.simplify.rewriter import Replacement, Rewriter

_ATTENTION = aten.scaled_dot_product_attention.default
#: More blocks than this would be many small kernels.
_MOST_BLOCKS = 256


def attend_by_blocks(program: Program, fewest_queries: int = 0) -> Program:
    """Run one unmasked attention for each block of queries, on only the keys that it may see.

    For a causal mask that also halves the work. Where a block has less than ``fewest_queries``,
    equal blocks share a call, under a mask that has one row for each of them.
    """
    calls = calls_to(program.graph, _ATTENTION)
    Rewriter(program).apply(calls, partial(_by_blocks, fewest_queries=fewest_queries))
    return program


def _by_blocks(rewriter: Rewriter, node: fx.Node, fewest_queries: int) -> Replacement | None:
    named = arguments(node)
    query, key, value, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
    if mask is None or named["dropout_p"] or named["is_causal"] or type_of(mask).ndim < 2:
        return None
    counts = type_of(query).shape[-2], type_of(key).shape[-2]
    if type_of(mask).shape[-2:] != counts:
        return None
    if not (blocks := _blocks_of(evaluate([mask], rewriter.constants).get(mask))):
        return None

    if len(groups := _groups(node, list(blocks), fewest_queries)) < len(blocks):
        parts = [_attend_together(rewriter, node, {b: blocks[b] for b in g}) for g in groups]
        return rewriter.call(aten.cat.default, parts, 2), "runs some blocks at a time"
    rest = {name: named[name] for name in ("scale", "enable_gqa")}
    part = partial(_tokens, rewriter)
    # The block that sees most comes first, so that one gather of its keys serves the others.
    results = {
        rows: rewriter.call(
            node.target, part(query, rows), part(key, seen), part(value, seen), **rest
        )
        for rows, seen in sorted(blocks.items(), key=lambda block: -len(block[1]))
    }
    parts = [results[rows] for rows in blocks]
    joined = rewriter.call(aten.cat.default, parts, type_of(node).ndim - 2)
    return joined, "runs block by block, with no mask"


def _tokens(rewriter: Rewriter, x: fx.Node, span: range) -> fx.Node:
    dim = type_of(x).ndim - 2
    is_all = len(span) == type_of(x).shape[dim]
    return x if is_all else rewriter.call(aten.slice.Tensor, x, dim, span.start, span.stop, 1)


def _groups(node: fx.Node, blocks: Sequence[range], fewest_queries: int) -> list[Sequence[range]]:
    """Divide the blocks evenly into groups of enough queries, or into groups of one."""
    outer = {type_of(arguments(node)[name]).shape[:-2] for name in ("query", "key", "value")}
    size = 1
    if type_of(node).ndim == 4 and len(outer) == len(set(map(len, blocks))) == 1:
        size = max(-(-fewest_queries // (math.prod(*outer) * len(blocks[0]))), 1)
    count = -(-len(blocks) // size)
    return [blocks[a:b] for a, b in pairwise(len(blocks) * i // count for i in range(count + 1))]


def _attend_together(rewriter: Rewriter, node: fx.Node, blocks: dict[range, range]) -> fx.Node:
    """Make each block a head. All of them share the keys that any sees, which are not copied."""
    named, call = arguments(node), rewriter.call
    batch, heads, _, width = type_of(node).shape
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
        where = {"dtype": torch.bool, "device": type_of(node).device}
        ones = call(aten.full.default, [1, 1, 1, len(own)], True, **where)
        return call(aten.pad.default, ones, [own.start - seen.start, seen.stop - own.stop])

    query = _tokens(rewriter, named["query"], rows)
    query = call(aten.reshape.default, query, [*outer, -1, type_of(query).shape[-1]])
    mask = call(aten.cat.default, list(map(mask_row, blocks.values())), 1)
    keys, values = shared(named["key"]), shared(named["value"])
    result = call(_ATTENTION, query, keys, values, mask, scale=named["scale"])
    return call(aten.reshape.default, result, [batch, heads, len(rows), width])


def _blocks_of(found: Blocks | None) -> dict[range, range] | None:
    """The keys that each run of queries sees, if that is an interval and all that the mask says."""
    if not found or len(found.cuts[-2]) > _MOST_BLOCKS:
        return None
    values = found.values.reshape(-1, *found.values.shape[-2:])
    sees = values if values.dtype == torch.bool else values == 0
    is_binary = values.dtype == torch.bool or (sees | (values == -math.inf)).all()
    if not is_binary or (sees != sees[0]).any():
        return None
    blocks = {}
    for rows, row in zip(pairwise(found.cuts[-2]), sees[0], strict=True):
        seen = row.nonzero()[:, 0].tolist()
        if not seen or len(seen) != seen[-1] - seen[0] + 1:
            return None
        blocks[range(*rows)] = range(found.cuts[-1][seen[0]], found.cuts[-1][seen[-1] + 1])
    return blocks
