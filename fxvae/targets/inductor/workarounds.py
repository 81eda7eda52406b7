"""Changes to a typed graph that alter no value, and lead Inductor to better code."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from fxvae.cost.memory import may_alias, size_of
from fxvae.ir.builder import call_like
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments, is_elementwise, is_random
from fxvae.ir.types import TensorType, body_format
from fxvae.support._torch.distributed import functional_collectives
from fxvae.targets.onednn import transpose_for_onednn

aten = torch.ops.aten

#: An operand is worth a buffer of its own if each of its elements is read this often.
_REUSE = 64
#: The most of a tile that is worth computing twice.
_THIN = 1 / 4


def apply_workarounds(module: fx.GraphModule) -> None:
    _compute_halos_apart(module.graph)
    _join_once(module.graph)
    _join_channels_last(module.graph)
    transpose_for_onednn(module.graph, torch.channels_last_3d)
    _lay_out_weights_while_waiting(module.graph)
    _store_broadcast_operands(module.graph)
    _keep_copies_of_slices(module.graph)
    module.recompile()


def _compute_halos_apart(graph: fx.Graph) -> None:
    """Inductor stores an activation that has two readers, and then copies it beside its halo.

    If the rim that is sent away is computed by itself, the rest is written straight there.
    """
    for halo in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        (x,) = halo.all_input_nodes
        is_joined = any(user.target is aten.cat.default for user in x.users)
        if is_joined and is_elementwise(x.target) and 0 < size_of(halo) <= size_of(x) * _THIN:
            with graph.inserting_before(halo):
                halo.replace_all_uses_with(_on_slices(x, halo))
            graph.erase_node(halo)


def _on_slices(node: fx.Node, halo: fx.Node) -> fx.Node:
    """The slice ``rim`` of an elementwise node, from that slice of its operands."""
    _, dim, *bounds = arguments(halo).values()
    dim = dim if dim < 0 else dim - type_of(halo).ndim  # From the end, as operands broadcast.

    def operand(x: fx.Node) -> fx.Node:
        if type_of(x).ndim < -dim or type_of(x).shape[dim] == 1:
            return x
        if is_elementwise(x.target) and len(x.users) == 1:
            return _on_slices(x, halo)
        return call_like(x, aten.slice.Tensor, x, dim, *bounds)

    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    return call_like(node, node.target, *args, **kwargs)


def _join_once(graph: fx.Graph) -> None:
    """Inductor stores every ``cat``, so a tile would be copied for each dim that is joined.

    It stores no scatter.
    """
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        if [user.target for user in cat.users] != [aten.cat.default]:
            continue
        type_, start = type_of(cat), 0
        parts, dim = arguments(cat)["tensors"], arguments(cat)["dim"]
        if any(type_of(part).dtype != type_.dtype for part in parts):
            continue
        with graph.inserting_before(cat):
            where = {"dtype": type_.dtype, "device": type_.device}
            joined = call_like(cat, aten.full.default, list(type_.shape), 0, **where)
            for part in parts:
                stop = start + type_of(part).shape[dim]
                if part.target is not aten.full.default or part.args[1] != 0:
                    joined = call_like(
                        cat, aten.slice_scatter.default, joined, part, dim, start, stop
                    )
                start = stop
        cat.replace_all_uses_with(joined)
        graph.erase_node(cat)


def _join_channels_last(graph: fx.Graph) -> None:
    """Convolutions run channels-last, but a ``cat`` takes the format in which it was traced.

    Without this, a tile would be transposed on its way to its halo, and then transposed back.
    """
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    pending = [node.all_input_nodes[0] for node in convolutions]
    while pending:
        cat = pending.pop()
        if cat.target is aten.reshape.default:  # One frame of a video, as a picture.
            cat = cat.all_input_nodes[0]
        if cat.target is not aten.cat.default or type_of(cat).ndim not in (4, 5):
            continue
        format_ = body_format(type_of(cat).ndim, channels_last=True)
        for part in cat.all_input_nodes:
            if part.target is aten.cat.default:
                pending.append(part)
            elif part.target is not aten.contiguous.default:
                _read_through(cat, part, aten.contiguous.default, memory_format=format_)


def _lay_out_weights_while_waiting(graph: fx.Graph) -> None:
    """Inductor would fold a kernel and make it channels-last only once the halo has come."""
    wait, since = None, set[fx.Node]()
    for node in list(graph.nodes):
        if node.target is functional_collectives.wait_tensor.default:
            wait, since = node, set()
        since.add(node)
        if wait is None or node.target is not aten.convolution.default:
            continue
        weight = arguments(node)["weight"]
        shape, steps = type_of(weight).shape, _steps_to(weight, since)
        if math.prod(shape[2:]) > 1 and wait not in steps and not any(map(is_random, steps)):
            for step in steps:
                wait.prepend(step)
            with graph.inserting_before(wait):
                moved = call_like(weight, aten.movedim.int, weight, 1, -1)
                laid_out = call_like(weight, aten.movedim.int, _stored(moved), -1, 1)
            node.update_arg(1, laid_out)
        wait = None


def _steps_to(node: fx.Node, among: set[fx.Node]) -> list[fx.Node]:
    """The node and what it is computed from, in order, as far as they are ``among`` these."""
    found = {node} & among
    for each in sorted(among, reverse=True):
        if each in found:
            found |= among.intersection(each.all_input_nodes)
    return sorted(found)


def _store_broadcast_operands(graph: fx.Graph) -> None:
    """Inductor would compute a norm's scale anew for each pixel, in a loop it cannot vectorise."""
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
                _hoist(node)


def _hoist(node: fx.Node) -> None:
    """Copy right away. After the convolution, the copy would be fused with the next layer's."""
    (x,) = node.all_input_nodes
    if may_alias(x) and len(x.all_input_nodes) == 1:
        _hoist(x)
    if x.op == "call_function":
        x.append(node)


def _read_through(reader: fx.Node, x: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with reader.graph.inserting_before(reader):
        between = call_like(x, op, x, *args, **kwargs)
    reader.replace_input_with(x, between)
    return between
