"""Changes to a typed graph that alter no value, and lead Inductor to better code."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxvae.plan.memory import may_alias
from fxvae.program import TensorType, is_elementwise, type_of
from fxvae.targets import body_format

aten = torch.ops.aten

#: An operand is worth a buffer of its own if each of its elements is read this often.
_REUSE = 64
_DENSE = {"memory_format": torch.contiguous_format}


def add_hints(module: fx.GraphModule) -> None:
    _join_channels_last(module.graph)
    _store_broadcast_operands(module.graph)
    _keep_copies_of_slices(module.graph)
    module.recompile()


def _join_channels_last(graph: fx.Graph) -> None:
    """Convolutions run channels-last, but a ``cat`` takes the format in which it was traced.

    Without this, a tile would be transposed on its way to its halo, and then transposed back.
    """
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    pending = [node.all_input_nodes[0] for node in convolutions]
    while pending:
        cat = pending.pop()
        if cat.target is not aten.cat.default or type_of(cat).ndim not in (4, 5):
            continue
        format_ = body_format(type_of(cat).ndim, channels_last=True)
        for part in cat.all_input_nodes:
            if part.target is aten.cat.default:
                pending.append(part)
            elif part.target is not aten.contiguous.default:
                _read_through(cat, part, aten.contiguous.default, memory_format=format_)


def _store_broadcast_operands(graph: fx.Graph) -> None:
    """Inductor would compute a norm's scale anew for each pixel, in a loop it cannot vectorise.

    It has to store what ``as_strided`` looks at.
    """
    for node in list(graph.nodes):
        if not is_elementwise(node.target) or not isinstance(node.meta["type"], TensorType):
            continue
        for x in node.all_input_nodes:
            own = type_of(x)
            is_reused = 1 < own.numel <= type_of(node).numel // _REUSE
            if is_reused and x.target is aten.reshape.default:
                strides = torch.empty(own.shape, device="meta").stride()
                dense = _read_through(node, x, aten.clone.default, **_DENSE)
                _read_through(node, dense, aten.as_strided.default, own.shape, strides)


def _keep_copies_of_slices(graph: fx.Graph) -> None:
    """Inductor drops a ``clone``, so a returned cache would keep all that it was cut from alive.

    It does not see through the maximum of a tensor and itself.
    """
    for node in graph.output_node().all_input_nodes:
        if node.target is aten.contiguous.default:
            node = node.all_input_nodes[0]
        if node.target is aten.clone.default and not node.kwargs:
            (x,) = node.all_input_nodes
            if may_alias(x) and not type_of(x).dtype.is_complex:
                node.target, node.args = aten.maximum.default, (x, x)


def _read_through(reader: fx.Node, x: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with reader.graph.inserting_before(reader):
        between = reader.graph.call_function(op, (x, *args), kwargs)
    between.meta.update(x.meta)
    reader.replace_input_with(x, between)
    return between
