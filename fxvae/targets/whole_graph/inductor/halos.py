"""Restates how a shard is joined with its halo, so that Inductor writes it only once."""

from __future__ import annotations

from torch import fx

from fxvae.cost.memory import size_of
from fxvae.ir.builder import call_like
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten, calls_to, is_elementwise
from fxvae.ir.types import body_format
from fxvae.ir.winograd import CONVOLUTION

#: The largest share of a shard that is worth computing twice.
_THIN = 1 / 4


def compute_halos_apart(graph: fx.Graph) -> None:
    """Compute the rows that are sent to other ranks separately from the rest of an activation.

    Inductor stores an activation that has two readers, and then copies it beside its halo. With one
    reader left, it is written straight there.
    """
    for halo in calls_to(graph, aten.slice.Tensor):
        (x,) = halo.all_input_nodes
        is_joined = any(user.target is aten.cat.default for user in x.users)
        if is_joined and is_elementwise(x.target) and 0 < size_of(halo) <= size_of(x) * _THIN:
            with graph.inserting_before(halo):
                halo.replace_all_uses_with(_on_slices(x, halo))
            graph.erase_node(halo)


def _on_slices(node: fx.Node, halo: fx.Node) -> fx.Node:
    """Compute the slice ``halo`` of an elementwise node from the same slice of its operands."""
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


def scatter_inner_cats(graph: fx.Graph) -> None:
    """Turn a ``cat`` that only feeds another into scatters.

    Inductor stores every ``cat`` but no scatter, so a shard would be copied once for each dim that
    is joined.
    """
    for cat in calls_to(graph, aten.cat.default):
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
                    place = dim, start, stop
                    joined = call_like(cat, aten.slice_scatter.default, joined, part, *place)
                start = stop
        cat.replace_all_uses_with(joined)
        graph.erase_node(cat)


def join_channels_last(graph: fx.Graph) -> None:
    """Make the parts of a convolution's input channels-last before they are joined.

    Convolutions run channels-last, but a ``cat`` takes the format in which it was traced. So a
    shard would be transposed on its way to its halo, and then transposed back.
    """
    convolutions = calls_to(graph, aten.convolution.default)
    on_kernel = calls_to(graph, CONVOLUTION)
    pending = [node.all_input_nodes[0] for node in (*convolutions, *on_kernel)]
    for node in on_kernel:  # Inductor gives an op that it does not know the strides of the trace.
        x = node.all_input_nodes[0]
        format_ = body_format(type_of(x).ndim, channels_last=True)
        with graph.inserting_before(node):
            node.update_arg(0, call_like(x, aten.contiguous.default, x, memory_format=format_))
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
                with graph.inserting_before(cat):
                    laid_out = call_like(part, aten.contiguous.default, part, memory_format=format_)
                cat.replace_input_with(part, laid_out)
