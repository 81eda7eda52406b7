"""Attention under a block mask, as one unmasked attention for each block of queries.

A frame-causal mask has tokens² elements, yet depends on no input. So it is computed here, with each
run of equal rows or columns held once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.passes.algebra.editor import Editor, Replacement
from fxvae.plan.steps import leaves, map_leaves
from fxvae.program import TensorType, arguments, is_elementwise, is_random, type_of

aten = torch.ops.aten

#: More blocks than this would be many small kernels.
_MOST_BLOCKS = 256
#: The most elements of a tensor that is computed in full, and of all such tensors together.
_SMALL, _BUDGET = 2**22, 2**31


@dataclass(frozen=True)
class _Blocks:
    """A tensor that has ``values[i, j, …]`` from ``cuts[0][i]`` and ``cuts[1][j]`` on."""

    values: Tensor
    cuts: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(x: Tensor) -> _Blocks:
        cuts = []
        for dim, size in enumerate(x.shape):
            rows = x.movedim(dim, 0).reshape(size, -1)
            starts = [0, *((rows[1:] != rows[:-1]).any(1).nonzero()[:, 0] + 1).tolist()]
            x = x.index_select(dim, torch.tensor(starts, device="cpu"))
            cuts.append((*starts, size))
        return _Blocks(x, tuple(cuts))

    def at(self, cuts: tuple[tuple[int, ...], ...]) -> Tensor:
        """The values under finer cuts. A dim of size 1 is broadcast."""
        x = self.values
        for dim, (own, finer) in enumerate(zip(self.cuts, cuts[len(cuts) - x.ndim :], strict=True)):
            if len(own) > 2:
                where = torch.tensor(own, device="cpu"), torch.tensor(finer[:-1], device="cpu")
                x = x.index_select(dim, torch.searchsorted(*where, right=True) - 1)
        return x


def attend_by_blocks(editor: Editor, node: fx.Node) -> Replacement | None:
    """It also skips the keys that a block may not see, which for a causal mask is half."""
    named = arguments(node)
    query, key, value, mask = (named[name] for name in ("query", "key", "value", "attn_mask"))
    if mask is None or named["dropout_p"] or named["is_causal"] or type_of(mask).ndim < 2:
        return None
    counts = type_of(query).shape[-2], type_of(key).shape[-2]
    if type_of(mask).shape[-2:] != counts or not (
        blocks := _blocks_of(_evaluate(mask, editor.constants))
    ):
        return None

    def part(x: fx.Node, span: range) -> fx.Node:
        dim = type_of(x).ndim - 2
        is_all = len(span) == type_of(x).shape[dim]
        return x if is_all else editor.call(aten.slice.Tensor, x, dim, span.start, span.stop, 1)

    rest = {name: named[name] for name in ("scale", "enable_gqa")}
    # The block that sees most comes first, so that one gather of its keys serves the others.
    results = {
        rows: editor.call(
            node.target, part(query, rows), part(key, seen), part(value, seen), **rest
        )
        for rows, seen in sorted(blocks.items(), key=lambda block: -len(block[1]))
    }
    joined = editor.call(
        aten.cat.default, [results[rows] for rows in blocks], type_of(node).ndim - 2
    )
    return joined, "runs block by block, with no mask"


def _blocks_of(found: _Blocks | None) -> dict[range, range] | None:
    """The keys that each run of queries sees, if that is an interval and all that the mask says."""
    if not found or len(found.cuts[-2]) > _MOST_BLOCKS:
        return None
    values = found.values.reshape(-1, *found.values.shape[-2:])
    sees = values if values.dtype == torch.bool else values == 0
    is_binary = values.dtype == torch.bool or (sees | (values == -math.inf)).all()
    if not is_binary or (sees != sees[0]).any():
        return None
    blocks = {}
    for rows, row in zip(pairwise(found.cuts[-2]), sees[0], strict=True):
        seen = row.nonzero()[:, 0].tolist()
        if not seen or len(seen) != seen[-1] - seen[0] + 1:
            return None
        blocks[range(*rows)] = range(found.cuts[-1][seen[0]], found.cuts[-1][seen[-1] + 1])
    return blocks


def _evaluate(result: fx.Node, constants: Mapping[str, Any]) -> _Blocks | None:
    """None if the mask depends on an input, or on an op that is not known to keep blocks."""
    needed, stack = {result}, [result]
    while stack:
        node = stack.pop()
        is_op = getattr(node.target, "namespace", None) == "aten" and not is_random(node)
        if not (is_op or node.op == "get_attr") or not isinstance(node.meta["type"], TensorType):
            return None
        stack += (x for x in node.all_input_nodes if x not in needed)
        needed.update(node.all_input_nodes)
    if sum(min(type_of(node).numel, _SMALL) for node in needed) > _BUDGET:
        return None
    values: dict[fx.Node, Any] = {}
    for node in sorted(needed):
        args, kwargs = map_leaves(lambda a: _argument(a, values), (node.args, dict(node.kwargs)))
        if node.op == "get_attr":
            if (constant := constants[str(node.target)]).is_meta or type(constant) is not Tensor:
                return None
            values[node] = constant.cpu()
        elif type_of(node).numel <= _SMALL and not leaves((args, kwargs), _Blocks):
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        elif found := _by_blocks(node, *map_leaves(_compressed, (args, kwargs))):
            values[node] = found
        else:
            return None
        for x in node.all_input_nodes:
            if max(user for user in x.users if user in needed) is node:
                del values[x]
    return _compressed(values[result])  # type: ignore[no-any-return]


def _argument(argument: Any, values: dict[fx.Node, Any]) -> Any:
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    return values[argument] if isinstance(argument, fx.Node) else argument


def _compressed(x: Any) -> Any:
    return _Blocks.of(x) if isinstance(x, Tensor) else x


def _by_blocks(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Blocks | None:
    op: Any = node.target
    shape, operands = type_of(node).shape, leaves((args, kwargs), _Blocks)
    if op is aten.permute.default:
        return _Blocks(args[0].values.permute(args[1]), tuple(args[0].cuts[dim] for dim in args[1]))
    if op is aten.reshape.default:
        return _reshaped(args[0], shape)
    if op is not aten.expand.default and not is_elementwise(op):
        return None
    edges = [{0, size} for size in shape]
    for x in operands:
        for dim, own in enumerate(x.cuts, len(shape) - len(x.cuts)):
            edges[dim].update(own[:-1])
    cuts = tuple(tuple(sorted(each)) for each in edges)
    counts = [len(each) - 1 for each in cuts]
    if math.prod(counts) > _SMALL:
        return None
    args, kwargs = map_leaves(lambda x: x.at(cuts) if isinstance(x, _Blocks) else x, (args, kwargs))
    values = args[0] if op is aten.expand.default else op(*args, **kwargs)
    return _Blocks(values.expand(counts), cuts)


def _reshaped(x: _Blocks, shape: tuple[int, ...]) -> _Blocks | None:
    """Only batch dims may change, along which the mask is the same."""
    if tuple(cuts[-1] for cuts in x.cuts[-2:]) != shape[-2:] or math.prod(x.values.shape[:-2]) > 1:
        return None
    values = x.values.reshape(*[1] * len(shape[:-2]), *x.values.shape[-2:])
    return _Blocks(values, (*((0, size) for size in shape[:-2]), *x.cuts[-2:]))
