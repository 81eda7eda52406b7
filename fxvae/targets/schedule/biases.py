"""Moves each convolution's bias into the kernels that read its result, on an accelerator.

cuDNN adds no bias, so eager gives it a pass of its own. A norm or a sum that reads the result
anyway can add it on the way. Where several do, each adds it again, and the sum is never stored.
"""

from __future__ import annotations

from torch import fx

from fxvae.ir.builder import call_like
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten, calls_to
from fxvae.targets.schedule.fusion import is_fusible
from fxvae.targets.schedule.views import REARRANGEMENTS, RESHAPES, View, row_major


def sink_biases(graph: fx.Graph) -> None:
    for node in filter(_is_lone_bias, calls_to(graph, aten.add.Tensor)):
        (x, bias), shape = node.all_input_nodes, type_of(node).shape
        view = View.dense(type_of(bias), row_major(type_of(bias).ndim)).broadcast_to(shape)
        with graph.inserting_before(node):
            bias = call_like(node, aten.expand.default, bias, shape)
        _sink(node, x, bias, view)


def _is_lone_bias(node: fx.Node) -> bool:
    """Whether a sum adds a number to each channel of a tensor that is in memory anyway."""
    terms, type_ = node.all_input_nodes, type_of(node)
    if type_.device.type == "cpu" or len(terms) != 2 or node.kwargs or type_.ndim < 3:
        return False
    x, bias = terms
    is_bias = type_of(bias).shape == (type_.shape[1], *[1] * (type_.ndim - 2))
    is_stored = not all(map(is_fusible, (x, *x.users)))
    return is_bias and type_of(x) == type_ and is_fusible(node) and is_stored


def _sink(node: fx.Node, x: fx.Node, bias: fx.Node, view: View) -> None:
    """Replace ``node``, which equals ``x + bias``, by sums further on. ``view`` is the bias's."""

    def added_before(place: fx.Node) -> fx.Node:
        with node.graph.inserting_before(place):
            return call_like(node, aten.add.Tensor, x, bias)

    users = list(node.users)
    if _is_absorbed(node, view) or (len(users) == 1 and _viewed_by(users[0], view)):
        for user in users:
            if viewed := _viewed_by(user, view):
                with node.graph.inserting_before(user):
                    terms = [
                        call_like(user, user.target, t, *user.args[1:], **user.kwargs)
                        for t in (x, bias)
                    ]
                _sink(user, terms[0], terms[1], viewed)
            else:
                user.replace_input_with(node, added_before(user))
    else:
        node.replace_all_uses_with(added_before(node))
    node.graph.erase_node(node)


def _is_absorbed(node: fx.Node, view: View) -> bool:
    """Whether all that reads a node, through any views, makes a pass over it anyway."""
    return all(
        _is_absorbed(user, viewed)
        if (viewed := _viewed_by(user, view))
        else is_fusible(user) or user.target is aten.cat.default
        for user in node.users
    )


def _viewed_by(user: fx.Node, bias: View) -> View | None:
    """A broadcast bias under the view ``user``. None if that is no view, or would copy the bias."""
    if user.target not in RESHAPES | REARRANGEMENTS or user.target is aten.expand.default:
        return None
    if not type_of(user).numel or not type_of(user).ndim:
        return None
    if user.target in RESHAPES:
        return bias.reshaped(type_of(user).shape)
    return bias.through(user.target, *user.args[1:], **user.kwargs)
