"""Finds the elements of an input that a program never reads, such as those it overwrites.

The input's elements are numbered from 1, and the ops that only move elements are run on those
numbers, with 0 for all other values. A number that reaches any other op has been read.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.ir.metadata import type_of
from fxvae.ir.ops import ancestors, arguments, aten, is_random
from fxvae.ir.program import Program

#: The ops that compute nothing, with the arguments whose elements they put in the result.
_MOVES: dict[Any, list[str]] = {
    getattr(aten, name): moved.split()
    for moved, names in {
        "self": "as_strided clone contiguous detach diagonal expand flip gather index index_select "
        "permute repeat reshape roll select slice unfold",
        "self src": "as_strided_scatter copy diagonal_scatter select_scatter slice_scatter",
        "self src value": "scatter",
        "self source": "index_copy put",
        "self value": "fill index_fill masked_fill pad",
        "self values": "index_put",
        "self other": "where",
        "tensors": "cat",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Unread:
    """The elements of one input that no computed value depends on. Its tensors are on the CPU."""

    #: Of the input's shape.
    mask: Tensor
    #: For each output with copies of such elements: a mask of them, and their flat input indices.
    copies: Mapping[int, tuple[Tensor, Tensor]]

    def blanked(self, x: Tensor) -> Tensor:
        """Return the input with zeros in place of these elements."""
        return torch.where(self.mask.to(x.device), x.new_zeros(()), x.detach())

    def copy_into(self, outputs: list[Tensor], x: Tensor, sharded: Collection[int]) -> None:
        """Replace the whole ``outputs`` by ones with their copies of these elements from ``x``."""
        for place in self.copies.keys() - sharded:
            mask, sources = self.copies[place]
            own = x.detach().reshape(-1)[sources.to(x.device)]
            outputs[place] = outputs[place].clone()
            outputs[place][mask.to(x.device)] = own


def find_unread(program: Program, place: int) -> Unread | None:
    """Return the unread elements of the input at ``place``. None if there are none."""
    source = program.inputs[place]
    if any(user.op != "output" and not _moved_arguments(user) for user in source.users):
        return None
    type_ = type_of(source)
    dtype = torch.int32 if type_.numel < 2**31 - 1 else torch.int64
    numbers = {
        source: torch.arange(1, type_.numel + 1, dtype=dtype, device="cpu").view(type_.shape)
    }
    is_read = torch.zeros(type_.numel + 1, dtype=torch.bool, device="cpu")
    last_user = {x: node for node in program.graph.nodes for x in node.all_input_nodes}
    for node in program.graph.nodes:
        carried = [x for x in node.all_input_nodes if x in numbers]
        if node.op == "output" or not carried:
            continue
        moved = _move(program, node, numbers, dtype)
        for x in carried:
            if moved is None or type_of(x).dtype != type_of(node).dtype:  # A cast computes.
                is_read[numbers[x]] = True
            if last_user[x] is node:
                del numbers[x]
        if moved is not None and moved.any():
            numbers[node] = moved
    is_read[0] = True
    if is_read.all():
        return None
    returned = {i: numbers[x] for i, x in enumerate(program.outputs) if x in numbers}
    masks = {i: ~is_read[each] for i, each in returned.items()}
    copies = {i: (mask, returned[i][mask] - 1) for i, mask in masks.items() if mask.any()}
    return Unread(~is_read[1:].view(type_.shape), copies)


def _moved_arguments(node: fx.Node) -> list[str]:
    """Return the arguments whose elements an op only moves. An op that computes has none."""
    moved = _MOVES.get(getattr(node.target, "overloadpacket", None), [])
    if moved and any(map(arguments(node).get, ("accumulate", "reduce"))):
        return []
    return moved


def _move(
    program: Program, node: fx.Node, numbers: Mapping[fx.Node, Tensor], dtype: torch.dtype
) -> Tensor | None:
    """Run an op on the numbers. Return None unless it moves elements to known places."""
    moved = _moved_arguments(node)
    if not moved:
        return None
    given = dict(zip(arguments(node), node.args, strict=False)) | dict(node.kwargs)
    indices: list[fx.Node] = []
    fx.map_arg([value for name, value in given.items() if name not in moved], indices.append)
    known = _evaluate(program, indices)
    if known is None:
        return None

    def numbered(x: Any) -> Any:
        if not isinstance(x, fx.Node):
            return None if x is None else 0
        if x not in numbers:
            return torch.zeros(type_of(x).shape, dtype=dtype, device="cpu")
        return numbers[x].clone(memory_format=torch.contiguous_format)  # For as_strided.

    operands = {
        name: fx.node.map_aggregate(value, numbered)
        if name in moved
        else fx.map_arg(value, lambda x: known[x].cpu())
        for name, value in given.items()
    }
    op: Any = node.target
    result: Tensor = op(**operands)
    return result.to(dtype)


def _evaluate(program: Program, nodes: list[fx.Node]) -> dict[fx.Node, Any] | None:
    """Return the values of ``nodes``. None unless they are the same in every call."""
    if any(node.op == "placeholder" or is_random(node) for node in ancestors(nodes)):
        return None
    values: dict[fx.Node, Any] = {}
    for node in sorted(ancestors(nodes)):
        if callable(node.target):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        else:
            values[node] = program.constants[node.target]
    return values
