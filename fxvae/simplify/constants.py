"""Computes tensors that depend on no input, such as masks, at compile time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import ancestors, aten, is_random
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.simplify.blocks import Blocks, on_blocks
from fxvae.simplify.rewriter import Replacement, Rewriter
from fxvae.support.trees import leaves, map_leaves

_WRITES = (aten.slice_scatter.default, aten.select_scatter.default)
#: The most elements of a tensor that is computed in full.
_SMALL = 2**22
#: The most values that are computed in all, and how many more for each node. So time stays linear
#: in the size of the graph, even if each write adds blocks.
_BUDGET, _BUDGET_PER_NODE = 2**29, 2**14
#: The most blocks that are written out in a graph.
_MOST_FILLS = 2**11


def evaluate(results: Collection[fx.Node], constants: Mapping[str, Any]) -> dict[fx.Node, Blocks]:
    """The values of ``results``, or none if one depends on an input.

    In place of a result that would cost too much, it gives the last values on the way there.
    """
    if not all(map(is_computable, ancestors(results))):
        return {}
    needed = sorted(ancestors(results))
    readers = Counter(x for node in needed for x in node.all_input_nodes) + Counter(results)
    budget = _BUDGET + _BUDGET_PER_NODE * len(needed)
    values: dict[fx.Node, Tensor | Blocks] = {}
    for node in needed:
        is_ready = budget > 0 and all(x in values for x in node.all_input_nodes)
        if not is_ready or (value := _compute(node, values, constants)) is None:
            continue
        values[node] = value
        budget -= (value.values if isinstance(value, Blocks) else value).numel()
        for x in node.all_input_nodes:
            readers[x] -= 1
            if not readers[x]:
                del values[x]
    return {node: _as_blocks(value).merged() for node, value in values.items()}


def evaluate_in_full(result: fx.Node, constants: Mapping[str, Any]) -> Tensor | None:
    """The value of a node that is computed from no input, however large. None if it has none."""
    needed = sorted(ancestors([result]))
    last_readers = {x: node for node in needed for x in node.all_input_nodes}
    values: dict[fx.Node, Any] = {}
    for node in needed:
        if node.op == "get_attr":
            values[node] = _compute(node, values, constants)
        else:
            args, kwargs = operands_on_cpu(node, values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        if values[node] is None:
            return None
        values = {x: value for x, value in values.items() if last_readers.get(x) is not node}
    found: Tensor = values[result]
    return found


def is_computable(node: fx.Node) -> bool:
    """Whether the value of a node follows from those of its operands."""
    is_op = getattr(node.target, "namespace", None) == "aten" and not is_random(node)
    return (is_op or node.op == "get_attr") and isinstance(info_of(node).type, TensorType)


def _compute(
    node: fx.Node, values: Mapping[fx.Node, Tensor | Blocks], constants: Mapping[str, Any]
) -> Tensor | Blocks | None:
    if node.op == "get_attr":
        constant = constants[str(node.target)]
        return constant.cpu() if type(constant) is Tensor and not constant.is_meta else None
    op: Any = node.target
    args, kwargs = call = operands_on_cpu(node, values.__getitem__)
    is_small = all(type_of(x).numel <= _SMALL for x in (node, *node.all_input_nodes))
    if not is_small or leaves(call, Blocks) or op in (aten.full.default, *_WRITES):
        found = on_blocks(op, type_of(node), *map_leaves(_as_blocks, call))
        if found or not is_small:
            return found
        args, kwargs = map_leaves(Blocks.dense, call, Blocks)
    result: Tensor = op(*args, **kwargs)
    return result


def operands_on_cpu(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    """The arguments and keywords of a call, for computing it here."""

    def argument(given: Any) -> Any:
        if isinstance(given, torch.device):
            return torch.device("cpu")
        return value_of(given) if isinstance(given, fx.Node) else given

    return map_leaves(argument, (node.args, dict(node.kwargs)))


def _as_blocks(x: Any) -> Any:
    return Blocks.of(x) if isinstance(x, Tensor) else x


def fold_writes(program: Program) -> Program:
    """Replace a constant that is written piece by piece with a ``cat`` of its blocks.

    A thousand writes become a few fills, and a rank makes only the rows of them that it reads.
    """
    #: For each node that depends on no input, whether a write went into it.
    constant: dict[fx.Node, bool] = {}
    for node in filter(is_computable, program.graph.nodes):
        if all(x in constant for x in node.all_input_nodes):
            constant[node] = node.target in _WRITES or any(map(constant.get, node.all_input_nodes))
    written = (node for node, is_written in constant.items() if is_written)
    ends = [node for node in written if any(user not in constant for user in node.users)]
    found = evaluate(ends, program.constants)

    def fold(rewriter: Rewriter, node: fx.Node) -> Replacement | None:
        # Equal constants become one node, which two results must not.
        is_result = any(user.op == "output" for user in node.users)
        if is_result or not type_of(node).numel or _count_fills(found[node]) > _MOST_FILLS:
            return None
        return _filled(rewriter, found[node], type_of(node)), "took in the writes before it"

    Rewriter(program).apply([node for node in found if constant[node]], fold)
    return program


def _slabs(x: Blocks) -> tuple[int, list[Blocks]]:
    """The first dim along which ``x`` varies, and its parts along that dim."""
    dim = next(dim for dim, cuts in enumerate(x.cuts) if len(cuts) > 2)
    spans = enumerate(pairwise(x.cuts[dim]))
    return dim, [x.picked(dim, [i], (0, stop - start)).merged() for i, (start, stop) in spans]


def _count_fills(x: Blocks) -> int:
    """How many fills :func:`_filled` makes, or a bound that is over the limit too."""
    if x.values.squeeze().ndim <= 1 or max(x.values.shape) > _MOST_FILLS:
        return x.values.numel()
    return sum(map(_count_fills, _slabs(x)[1]))


def _filled(rewriter: Rewriter, x: Blocks, like: TensorType) -> fx.Node:
    if x.values.numel() == 1:
        where = {"dtype": like.dtype, "device": like.device}
        return rewriter.call(aten.full.default, list(x.shape), x.values.item(), **where)
    dim, slabs = _slabs(x)
    return rewriter.call(aten.cat.default, [_filled(rewriter, slab, like) for slab in slabs], dim)
