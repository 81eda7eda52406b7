"""Makes Inductor store the small tensors that it would compute late, again, or not at all."""

from __future__ import annotations

import torch
from torch import fx

from fxvae.cost.memory import may_alias
from fxvae.ir.builder import call_like
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import aten, is_elementwise
from fxvae.ir.types import TensorType

#: An operand is worth a buffer of its own if each of its elements is read this often.
_REUSE = 64


def store_broadcast_operands(graph: fx.Graph) -> None:
    """Store a small operand that an elementwise op broadcasts, such as a norm's scale.

    Inductor would compute it anew for each pixel, in a loop that it cannot vectorise.
    """
    for node in list(graph.nodes):
        if not is_elementwise(node.target) or not isinstance(info_of(node).type, TensorType):
            continue
        for x in node.all_input_nodes:
            is_reused = 1 < type_of(x).numel <= type_of(node).numel // _REUSE
            if is_reused and x.target is aten.reshape.default:
                with graph.inserting_before(node):
                    node.replace_input_with(x, _stored(x))


def _stored(x: fx.Node) -> fx.Node:
    """A dense copy that Inductor has to make, as it stores what ``as_strided`` looks at."""
    shape = type_of(x).shape
    dense = call_like(x, aten.clone.default, x, memory_format=torch.contiguous_format)
    strides = torch.empty(shape, device="meta").stride()
    return call_like(x, aten.as_strided.default, dense, shape, strides)


def keep_copies_of_slices(graph: fx.Graph) -> None:
    """Disguise each returned ``clone`` of a view as ``maximum(x, x)``, which Inductor keeps.

    It drops a plain ``clone``, so a returned cache would keep alive the whole activation that it
    was sliced from.
    """
    for node in graph.output_node().all_input_nodes:
        if node.target is aten.contiguous.default:
            node = node.all_input_nodes[0]
        if node.target is aten.clone.default and not node.kwargs:
            (x,) = node.all_input_nodes
            if may_alias(x) and not type_of(x).dtype.is_complex:
                node.target, node.args = aten.maximum.default, (x, x)
                _hoist(node)


def _hoist(node: fx.Node) -> None:
    """Move a copy up to its operand. Any later, it would be fused with the next layer's ops."""
    (x,) = node.all_input_nodes
    if may_alias(x) and len(x.all_input_nodes) == 1:
        _hoist(x)
    if x.op == "call_function":
        x.append(node)
