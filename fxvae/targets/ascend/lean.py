"""Removes the nodes of a legal graph that move or change nothing, and merges those that repeat.

GE runs nearly every node as a kernel of its own, and both torchair and CANN take time for each. A
rank's graph has many such nodes, as the compilers of other devices fuse them away.
"""

import operator
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from fxvae.ir.ops import aten, is_aliasing, is_random, outputs_of

_RESHAPE, _SLICE, _CAST = aten.reshape.default, aten.slice.Tensor, aten._to_copy.default
#: The second operand with which each of these ops returns its first.
_NEUTRAL = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}
#: So many slices of one tensor become one split.
_FEWEST_SLICES = 3


def make_lean(graph: fx.Graph) -> None:
    """Simplify a graph whose nodes have fake values. Call it under their fake mode."""
    seen: dict[Hashable, fx.Node] = {}
    for node in filter(_is_pure, list(graph.nodes)):
        simpler = next(filter(None, (rule(node) for rule in _RULES)), node)
        if _is_pure(simpler):
            call = simpler.target, repr((simpler.args, simpler.kwargs))
            simpler = seen.setdefault(call, simpler)
        if simpler is not node:
            node.replace_all_uses_with(simpler)
            graph.erase_node(node)
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        _split_once(node)
    _copy_shared_results(graph)


def _is_pure(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten" and not is_random(node)


def _reshape_once(node: fx.Node) -> fx.Node | None:
    if node.target is not _RESHAPE or (inner := _operand(node)).target is not _RESHAPE:
        return None
    source = _operand(inner)
    return source if _is_like(source, node) else _call(node, _RESHAPE, source, _shape(node))


def _skip_neutral(node: fx.Node) -> fx.Node | None:
    """Diffusers divides each block's result by 1, and adds 0 as the bias of a norm without one."""
    is_neutral = node.target in _NEUTRAL and node.args[1] == _NEUTRAL[node.target]
    return _operand(node) if is_neutral and _is_like(_operand(node), node) else None


def _broadcast_implicitly(node: fx.Node) -> fx.Node | None:
    """GE writes out an expanded tensor in full."""
    if node.target not in _NEUTRAL or len(node.all_input_nodes) != 2:
        return None
    x, other = node.all_input_nodes
    if other.target is not aten.expand.default or _shape(x) != _shape(node):
        return None
    source = _operand(other)  # With no dims, it would not take part in choosing the dtype.
    return _call(node, node.target, x, source, **node.kwargs) if _shape(source) else None


def _join_first(node: fx.Node) -> fx.Node | None:
    """Cast or reshape the result of a ``cat``, in place of each of its parts."""
    if node.target is not aten.cat.default:
        return None
    parts: Any = node.args[0]
    dim: Any = node.args[1] if len(node.args) > 1 else 0
    if all(part.target is _CAST and len(part.users) == 1 for part in parts):
        sources = list(map(_operand, parts))
        if len({_value(x).dtype for x in sources}) == 1:
            joined = _call(node, aten.cat.default, sources, dim)
            return _call(node, _CAST, joined, dtype=_value(node).dtype)
    if dim == 0 and len(_shape(node)) > 1 and sum(p.target is _RESHAPE for p in parts) > 2:
        joined = _call(node, aten.cat.default, [_flat(node, part) for part in parts])
        return _call(node, _RESHAPE, joined, _shape(node))
    return None


def _flat(before: fx.Node, x: fx.Node) -> fx.Node:
    source = _operand(x) if x.target is _RESHAPE else x
    return source if len(_shape(source)) == 1 else _call(before, _RESHAPE, source, [-1])


def _fuse_norm_and_silu(node: fx.Node) -> fx.Node | None:
    """A group norm is still one op only where no cut crosses it, so the fused kernel is exact."""
    if node.target is not aten.silu.default or _value(node).device.type != "npu":
        return None
    path = [_operand(node)]
    while path[-1].target in (_RESHAPE, operator.getitem):
        path.append(_operand(path[-1]))
    *steps, norm = path
    if norm.target is not aten.native_group_norm.default or any(len(x.users) > 1 for x in steps):
        return None
    x, weight, bias, *_, groups, eps = norm.args
    if steps[-1].args[1] != 0 or weight is None or bias is None:
        return None
    if len({_value(each).dtype for each in norm.all_input_nodes}) > 1:
        return None
    fused = _call(node, torch.ops.npu.npu_group_norm_silu.default, x, weight, bias, groups, eps)
    result = _call(node, operator.getitem, fused, 0)
    return result if _is_like(result, node) else _call(node, _RESHAPE, result, _shape(node))


_RULES: tuple[Callable[[fx.Node], fx.Node | None], ...] = (
    _reshape_once,
    _skip_neutral,
    _broadcast_implicitly,
    _join_first,
    _fuse_norm_and_silu,
)


def _split_once(buffer: fx.Node) -> None:
    """Take a flat tensor apart with one op, as after each collective."""
    slices: list[Any] = [x for x in buffer.users if x.target is _SLICE and len(_shape(x)) == 1]
    if len(slices) < _FEWEST_SLICES or any(x.args[4:] not in ((), (1,)) for x in slices):
        return
    spans = {x: x.args[2:4] for x in slices}
    cuts = sorted({0, *_shape(buffer), *(cut for span in spans.values() for cut in span)})
    pieces = {span: number for number, span in enumerate(pairwise(cuts))}
    if not pieces.keys() >= set(spans.values()):  # Some overlap, or are empty.
        return
    sizes = [stop - start for start, stop in pieces]
    split = _call(min(slices), aten.split_with_sizes.default, buffer, sizes)
    for x, span in spans.items():
        x.target, x.args = operator.getitem, (split, pieces[span])


def _copy_shared_results(graph: fx.Graph) -> None:
    """With no copies left, torchair would return a view of an input, or one tensor twice."""
    output, results = graph.output_node(), outputs_of(graph)
    for place, result in enumerate(results):
        base = result
        while base.target is operator.getitem or is_aliasing(base.target):
            base = _operand(base)
        if base.op == "placeholder" or result in results[:place]:
            results[place] = _call(output, _CAST, result)
    output.args = (tuple(results),)


def _call(before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call that comes from the same line of the model as the node ``before``."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    values, keywords = fx.map_arg((args, kwargs), _value)
    node.meta = before.meta | {"val": op(*values, **keywords)}
    return node


def _operand(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def _value(node: fx.Node) -> torch.Tensor:
    value: torch.Tensor = node.meta["val"]
    return value


def _shape(node: fx.Node) -> list[int]:
    return list(_value(node).shape)


def _is_like(x: fx.Node, y: fx.Node) -> bool:
    return _shape(x) == _shape(y) and _value(x).dtype == _value(y).dtype
