"""Restates ops in terms of those that can be fused, or that only move data."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxvae.ir.builder import GraphBuilder, as_dtype, proxy_type
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments, aten, calls_to, is_elementwise
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, MOMENTS
from fxvae.optimize.halo_format import biased
from fxvae.partition.rules import norm
from fxvae.partition.strategies.formulas import accumulation_dtype
from fxvae.support.trees import map_leaves
from fxvae.targets.schedule.fusion import REDUCTIONS, reduced_dims
from fxvae.targets.schedule.views import RESHAPES

#: Takes the node, a builder, and the op's arguments by name, with proxies for tensors.
#: Returns the new result, or None to leave the op as it is.
Decomposition = Callable[[fx.Node, GraphBuilder, dict[str, Any]], fx.Proxy | None]


def decompose(graph: fx.Graph) -> None:
    builder = GraphBuilder(graph=graph)
    for node in list(graph.nodes):
        if decomposition := _DECOMPOSITIONS.get(node.target):
            builder.info = info_of(node)
            with graph.inserting_before(node):
                args = map_leaves(builder.proxy, arguments(node), fx.Node)
                new = decomposition(node, builder, args)
            if new is not None:
                node.replace_all_uses_with(new.node)
                graph.erase_node(node)
    for conv in calls_to(graph, CONVOLUTION):
        _take_moments(conv)


def _take_moments(conv: fx.Node) -> None:
    """Leave a group norm's moments to the Winograd kernel that makes its input."""
    ndim = type_of(conv).ndim
    for user in conv.users:
        if user.target is aten.var_mean.correction:
            args = arguments(user)
            is_per_channel = reduced_dims(user) == tuple(range(2 - ndim, 0))
            if is_per_channel and args["keepdim"] and args["correction"] == 0:
                user.target, user.args, user.kwargs = MOMENTS, (conv,), {}
                return


def _cast(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    is_idle = proxy_type(args["self"]) == type_of(node) and not args["copy"]
    return args["self"] if is_idle else None


def _copy(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    source, type_ = args["src"], type_of(node)
    if not isinstance(source, fx.Proxy) or proxy_type(source).device != type_.device:
        return None
    return aten.clone.default(aten.expand.default(as_dtype(source, type_.dtype), type_.shape))


def _scaling(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    """Many blocks divide their result by a factor that is 1."""
    x, factor = args["self"], args["other"]
    is_one = isinstance(factor, int | float) and factor == 1
    is_idle = is_one and isinstance(x, fx.Proxy) and proxy_type(x) == type_of(node)
    # The result must not come to share its memory with an input, or with another result.
    is_new = is_idle and (is_elementwise(x.node.target) or x.node.target is CONVOLUTION)
    return x if is_new and len(x.node.users) == 1 else None


def _reduction(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    """Keep the reduced dims, so that the result broadcasts against the operand."""
    if args["keepdim"] or not isinstance(info_of(node).type, TensorType) or not reduced_dims(node):
        return None
    x, *_ = args.values()
    others = {name: value for name, value in args.items() if name != "self"}
    kept = builder.call(node.target, x, **others | {"keepdim": True})
    return aten.reshape.default(kept, type_of(node).shape)


def _pad(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    x, amounts = args["self"], args["pad"]
    is_constant = args.get("mode", "constant") == "constant"
    if not is_constant or min(amounts, default=0) < 0 or not any(amounts):
        return None

    def padding(dim: int, width: int) -> list[fx.Proxy]:
        shape = list(proxy_type(x).shape)
        shape[dim] = width
        return [builder.full(shape, args["value"] or 0, proxy_type(x))] if width else []

    for later, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if before or after:
            x = aten.cat.default([*padding(-later, before), x, *padding(-later, after)], -later)
    return x


def _group_norm(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    """As its rule has it for a sharded input, so that one rank shares kernels with several."""
    x, type_, groups = args["input"], type_of(node), args["num_groups"]
    if type_.ndim < 3 or not type_.numel:
        return None
    batch, channels, *pixels = type_.shape
    moments = _moments(x, list(range(2, type_.ndim)))
    affine, shape = (args["weight"], args["bias"]), [batch, channels, *[1] * len(pixels)]
    wide = accumulation_dtype(type_.dtype)
    scale, shift = norm.scale_and_shift(moments, [1], affine, args["eps"], groups, shape, wide)
    return as_dtype(aten.addcmul.default(shift, x, scale), type_.dtype)


def _trailing_norm(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    x, dtype = args["input"], accumulation_dtype(type_of(node).dtype)
    dims = list(range(-len(args["normalized_shape"]), 0))
    if not dtype.is_floating_point:
        return None
    if node.target is aten.layer_norm.default:
        statistics = _moments(x, dims)
    else:
        statistics = aten.mean.dim(aten.square.default(_widened(x)), dims, True), None
    eps = torch.finfo(dtype).eps if args["eps"] is None else args["eps"]
    affine = args["weight"], args.get("bias")
    return norm.normalised(x, statistics, eps, affine, type_of(node).dtype)  # type: ignore[return-value]


def _widened(x: Any) -> Any:
    return as_dtype(x, accumulation_dtype(proxy_type(x).dtype))


def _moments(x: Any, dims: list[int]) -> tuple[Any, Any]:
    both = aten.var_mean.correction(_widened(x), dims, correction=0, keepdim=True)
    return both[0], both[1]


def _convolution(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    """Take out the bias, which cuDNN would add in a pass of its own. oneDNN adds it for free."""
    if args["bias"] is None or type_of(node).device.type == "cpu" or not node.users:
        return None
    conv = aten.convolution.default(*(args | {"bias": None}).values())
    return biased(conv, args["bias"], type_of(node).ndim)  # type: ignore[return-value]


def _residual(node: fx.Node, builder: GraphBuilder, args: dict[str, Any]) -> fx.Proxy | None:
    """Leave a sum to the Winograd kernel that makes one term, if the other is there by then."""
    terms = node.all_input_nodes
    if args["alpha"] != 1 or list(map(type_of, terms)) != [type_of(node)] * 2:
        return None
    other, result = sorted(terms)
    conv = result.all_input_nodes[0] if _only_adds_dims(result) else result
    if conv.target is not CONVOLUTION or conv.args[3] or not other < conv:
        return None
    if len(result.users) > 1 or len(conv.users) > 1:
        return None
    with node.graph.inserting_before(conv):
        conv.update_arg(3, aten.reshape.default(builder.proxy(other), type_of(conv).shape).node)
    return builder.proxy(result)


def _only_adds_dims(node: fx.Node) -> bool:
    """Whether a node is a reshape such as that from a picture to one frame of a video."""
    if node.target not in RESHAPES:
        return False
    before, after = (type_of(x).shape for x in (node.all_input_nodes[0], node))
    return [size for size in before if size != 1] == [size for size in after if size != 1]


_DECOMPOSITIONS: dict[Any, Decomposition] = {
    aten.to.dtype: _cast,
    aten.copy.default: _copy,
    **dict.fromkeys((aten.mul.Tensor, aten.div.Tensor), _scaling),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys((aten.pad.default, aten.constant_pad_nd.default), _pad),
    aten.group_norm.default: _group_norm,
    **dict.fromkeys((aten.layer_norm.default, aten.rms_norm.default), _trailing_norm),
    aten.convolution.default: _convolution,
    aten.add.Tensor: _residual,
}
