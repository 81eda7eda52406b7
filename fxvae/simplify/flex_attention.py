"""Reads a call of ``flex_attention`` as plain attention under a dense mask.

As in eager, the mask function alone says what a query sees. The lists of blocks beside it only let
a kernel skip what that function hides.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.direct import record
from fxvae.capture.flex import dense_mask, is_flex_attention
from fxvae.errors import CaptureError
from fxvae.ir.metadata import type_of
from fxvae.simplify.rewriter import Rewriter
from fxvae.support.trees import map_leaves


def as_masked_attention(rewriter: Rewriter, node: fx.Node) -> dict[str, Any] | None:
    """If ``node`` is all that is used of such a call, and no score is modified: its arguments.

    The nodes of the mask are inserted. They are dead unless the caller uses them.
    """
    call: Any = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else None
    if call is None or not is_flex_attention(call.target) or len(call.users) > 1:
        return None
    query, key, value, score_mod, block_mask, scale, _, _, captured = call.args
    if not _is_identity(rewriter.constants[score_mod.target]):
        return None
    sizes = *type_of(query).shape[:3], type_of(key).shape[2]
    mask = _mask(rewriter, rewriter.constants[block_mask[-1].target], sizes, captured)
    if mask is None:
        return None
    return {"query": query, "key": key, "value": value, "attn_mask": mask, "scale": scale}


def _is_identity(score_mod: fx.GraphModule) -> bool:
    return score_mod.graph.output_node().all_input_nodes == list(score_mod.graph.nodes)[:1]


def _mask(
    rewriter: Rewriter, mask_mod: fx.GraphModule, sizes: tuple[int, ...], captured: Any
) -> fx.Node | None:
    """Record the mask function on the values that it has ``captured``, and insert its nodes."""

    def traced(*given: Any) -> Tensor:
        return dense_mask(fx.Interpreter(mask_mod).run, sizes, torch.device("meta"), *given)

    blanks = map_leaves(lambda x: type_of(x).on("meta").empty(), list(captured), fx.Node)
    try:
        program = record(traced, blanks, {}, lambda _: False, []).program
    except CaptureError:
        return None
    tensors = [x for x in captured if isinstance(x, fx.Node)]
    if program.constants or len(program.inputs) != len(tensors):
        return None
    copies = dict(zip(program.inputs, tensors, strict=True))
    for node in program.graph.nodes:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = rewriter.call(node.target, *args, **kwargs)
    return copies[program.outputs[0]]
