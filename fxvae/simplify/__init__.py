"""Rewrites that are exact in real arithmetic and save work on any device.

Folded weights are computed inside the graph, so that loading or merging other weights can never
leave them stale.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from fxvae.ir.program import Program
from fxvae.simplify.block_attention import attend_by_blocks
from fxvae.simplify.constants import fold_writes
from fxvae.simplify.padding import drop_idle_taps, flatten_single_frame
from fxvae.simplify.repetition import join_once, sum_replicated_taps
from fxvae.simplify.rewriter import Rewriter
from fxvae.simplify.upsampling import fold_upsampling

aten = torch.ops.aten

#: In order. Each is offered every call of its op, and returns what replaces it, or None.
_REWRITES = (
    (aten.cat.default, join_once),
    (aten.convolution.default, sum_replicated_taps),
    (aten.convolution.default, drop_idle_taps),
    (aten.convolution.default, flatten_single_frame),
    (aten.convolution.default, fold_upsampling),
    (aten.scaled_dot_product_attention.default, attend_by_blocks),
)


def simplify(program: Program) -> Program:
    """A copy of ``program`` with the rewrites applied.

    ``node.meta["captured"]`` names the node of the original that a node stands for, and
    ``node.meta["algebra"]`` says what was done to it, if anything was.
    """
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(program.graph, copies))
    for original, copy in copies.items():
        copy.meta["captured"] = original.name
    rewriter = Rewriter(graph, program.constants)
    for op, rewrite in _REWRITES:
        rewriter.apply(graph.find_nodes(op="call_function", target=op), rewrite)
    graph.eliminate_dead_code()
    # Last, as a mask that attention has taken in is gone by now.
    fold_writes(rewriter, graph)
    graph.eliminate_dead_code()
    return replace(program, graph=graph)
