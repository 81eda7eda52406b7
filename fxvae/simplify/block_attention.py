"""Attention under a block mask, as one unmasked attention for each block of queries.

A frame-causal mask has tokens² elements, yet depends on no input. So it is computed when compiling,
as blocks.
"""

from __future__ import annotations

import math
from itertools import pairwise

import torch
from torch import fx

from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments
from fxvae.simplify.blocks import Blocks
from fxvae.simplify.constants import evaluate
from fxvae.simplify.rewriter import Replacement, Rewriter, rewrites

aten = torch.ops.aten

#: More blocks than this would be many small kernels.
_MOST_BLOCKS = 256


@rewrites(aten.scaled_dot_product_attention.default)
def attend_by_blocks(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
    """Run one unmasked attention for each block of queries, on only the keys that it may see.

    For a causal mask that also halves the work.
    """
    named = arguments(node)
    query, key, value, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
    if mask is None or named["dropout_p"] or named["is_causal"] or type_of(mask).ndim < 2:
        return None
    counts = type_of(query).shape[-2], type_of(key).shape[-2]
    if type_of(mask).shape[-2:] != counts or not (
        blocks := _blocks_of(evaluate([mask], rewriter.constants).get(mask))
    ):
        return None

    def part(x: fx.Node, span: range) -> fx.Node:
        dim = type_of(x).ndim - 2
        is_all = len(span) == type_of(x).shape[dim]
        return x if is_all else rewriter.call(aten.slice.Tensor, x, dim, span.start, span.stop, 1)

    rest = {name: named[name] for name in ("scale", "enable_gqa")}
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
