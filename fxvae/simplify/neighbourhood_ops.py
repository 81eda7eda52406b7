"""Reads the neighbourhood attention of NATTEN and of comfy-kitchen, by the names of their ops.

Their operands are ``[batch, *grid, heads, channels]`` already, and their arguments give the reach.
"""

from __future__ import annotations

import operator
import re
from typing import Any

from torch import fx

from fxvae.ir.local_attention import LOCAL_ATTENTION, LibraryCall
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, op_name
from fxvae.simplify.rewriter import Rewriter

_NATTEN = r"natten\.na[123]d_forward"
#: These take and give tokens in the order of the kernel's tiles, which two more ops make and undo.
_NATTEN_ON_TILES = r"natten\.(hopper|blackwell)_na[123]d_forward"
_TO_TILES, _FROM_TILES = r"natten\.token_permute_[123]d", r"natten\.token_unpermute_[123]d"


def from_library(rewriter: Rewriter, node: fx.Node) -> fx.Node | None:
    """Return ``fxvae::local_attention`` for a node that is the result of such an op."""
    if _calls(node, r"comfy_kitchen\.na3d"):
        return _attention(rewriter, node, _operands(node))
    if call := _sole_result_of(node, _NATTEN):
        return _attention(rewriter, call, _operands(call))
    if _calls(node, _FROM_TILES) and (call := _sole_result_of(node.args[0], _NATTEN_ON_TILES)):
        tiled = _operands(call)
        if all(_calls(x, _TO_TILES) for x in tiled):
            return _attention(rewriter, call, [x.all_input_nodes[0] for x in tiled])
    return None


def _operands(call: fx.Node) -> list[fx.Node]:
    return list(arguments(call).values())[:3]


def _calls(node: fx.Node, pattern: str) -> bool:
    return node.op == "call_function" and bool(re.fullmatch(pattern, op_name(node)))


def _sole_result_of(node: Any, pattern: str) -> fx.Node | None:
    """Return the call whose first result ``node`` is, unless its log-sum-exp is read too."""
    if node.target is not operator.getitem or node.args[1] != 0:
        return None
    call: fx.Node = node.args[0]
    return call if _calls(call, pattern) and len(call.users) == 1 else None


def _attention(rewriter: Rewriter, node: fx.Node, operands: list[fx.Node]) -> fx.Node | None:
    query, key, _ = types = list(map(type_of, operands))
    is_plain = all(x.numel and x.dtype == query.dtype for x in types)
    if not is_plain or query.shape[:-2] != key.shape[:-2]:
        return None
    library, op = op_name(node).split(".")
    call = LibraryCall(library, op, dict(list(arguments(node).items())[3:]))
    reach = list(map(str, call.reach(query.shape[1:-2])))
    return rewriter.call(LOCAL_ATTENTION, *operands, reach, call.arguments["scale"], str(call))
