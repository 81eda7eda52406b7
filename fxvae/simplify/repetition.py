"""Removes needless copies of frames: in a clip that grows, and in a frame that pads itself."""

from __future__ import annotations

from torch import fx

from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten
from fxvae.ir.types import TensorType
from fxvae.simplify.rewriter import Replacement, Rewriter, convolution_arguments, rewrites

_TIME = 2
#: Ops that pick or repeat frames, when they change nothing else.
_COPIES = (aten.slice.Tensor, aten.clone.default, aten.repeat.default, aten.reshape.default)


@rewrites(aten.cat.default)
def join_once(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
    """Replace a chain of growing ``cat`` calls with one.

    The chain would copy the first frame once for every later one.
    """
    if _is_link(node):
        return None
    parts, pending = [], [node]
    while pending:
        x = pending.pop()
        if x is node or _is_link(x):
            pending += reversed(arguments(x)["tensors"])
        else:
            parts.append(x)
    if parts == list(arguments(node)["tensors"]):
        return None
    return rewriter.call(aten.cat.default, parts, node.args[1]), "took in the cats before it"


def _is_link(node: fx.Node) -> bool:
    """Whether a ``cat`` only serves another along the same dim."""
    if node.target is not aten.cat.default or len(node.users) != 1:
        return False
    (user,) = node.users
    is_alike = user.target is aten.cat.default and user.args[1] == node.args[1]
    return is_alike and type_of(user).dtype == type_of(node).dtype


@rewrites(aten.convolution.default)
def sum_replicated_taps(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
    """Where all taps along time read copies of one frame, use one tap with their summed weights."""
    conv = convolution_arguments(node)
    x, weight = conv["input"], conv["weight"]
    if type_of(x).ndim != 5 or conv["transposed"] or conv["padding"][0]:
        return None
    if type_of(node).shape[_TIME] != 1 or type_of(weight).shape[_TIME] == 1:
        return None
    pad = arguments(x) if x.target is aten.pad.default else None
    if pad and (len(pad["pad"]) > 6 or (any(pad["pad"][4:]) and pad["mode"] != "replicate")):
        return None
    if not (frame := _only_frame(pad["self"] if pad else x)):
        return None
    if pad and any(amounts := list(pad["pad"][:4])):
        frame = rewriter.call(aten.pad.default, frame, [*amounts, 0, 0], pad["mode"], pad["value"])
    weight = rewriter.call(aten.sum.dim_IntList, weight, [_TIME], True)
    return rewriter.convolution(conv, input=frame, weight=weight), "summed taps on equal frames"


def _only_frame(x: fx.Node) -> fx.Node | None:
    """The single frame of which ``x`` is one or more copies."""
    joins = x.target is aten.cat.default and x.args[1] == _TIME
    if joins or x.target in _COPIES:
        sources = [type_of(each) for each in x.all_input_nodes]
        if all(_frame_type(each) == _frame_type(type_of(x)) for each in sources):
            frames = set(map(_only_frame, x.all_input_nodes))
            if len(frames) == 1 and None not in frames:
                return frames.pop()
    return x if type_of(x).shape[_TIME] == 1 else None


def _frame_type(type_: TensorType) -> tuple[object, ...]:
    return type_.dtype, type_.ndim, type_.shape[:_TIME], type_.shape[_TIME + 1 :]
