"""Runs a rank's graph op by op, without the copies that only its functional form calls for."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.cost.memory import storages
from fxvae.errors import OptionError
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten, calls_to
from fxvae.support._torch.distributed import functional_collectives
from fxvae.support._torch.graph_module import with_code
from fxvae.targets.donation import take_donations
from fxvae.targets.onednn import transpose_for_onednn
from fxvae.targets.target import Code, Runner, Target


@dataclass(frozen=True)
class EagerTarget(Target):
    """Compiles nothing, and calls each op."""

    name: str
    settings: Mapping[str, Any]
    prepares_weights = frees_donations = True

    def compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        if self.settings:
            raise OptionError(
                f'compiler="eager" takes no compiler_options, but got {self.settings}.'
            )
        transpose_for_onednn(module.graph, torch.contiguous_format)
        return in_place(module).forward

    compile_body = compile

    def describe(self, module: fx.GraphModule, device: torch.device) -> Code:
        return Code({}, Counter())


def in_place(module: fx.GraphModule) -> fx.GraphModule:
    """Change a typed graph so that it writes each tensor once."""
    _flatten_cats(module.graph)
    _scatter_in_place(module.graph)
    take_donations(module.graph)
    module.recompile()
    return with_code(module)


def _flatten_cats(graph: fx.Graph) -> None:
    """Replace nested ``cat`` calls with one ``assemble``.

    Cache, padding and halo are joined one dim at a time, which would copy the shard for each.
    """
    for node in reversed(calls_to(graph, aten.cat.default)):
        inner: list[fx.Node] = []
        parts = list(_parts(node, (0,) * type_of(node).ndim, inner)) if node.users else []
        if inner and all(type_of(part).dtype == type_of(node).dtype for part, _ in parts):
            node.target, node.args, node.kwargs = assemble, (type_of(node).shape, parts), {}
            for each in inner:
                graph.erase_node(each)


def _parts(
    cat: fx.Node, corner: tuple[int, ...], inner: list[fx.Node]
) -> Iterator[tuple[fx.Node, tuple[int, ...]]]:
    tensors, dim = arguments(cat)["tensors"], arguments(cat)["dim"] % len(corner)
    for part in tensors:
        is_own = len(part.users) == 1 and tensors.count(part) == 1
        if part.target is aten.cat.default and is_own:
            inner.append(part)
            yield from _parts(part, corner, inner)
        else:
            yield part, corner
        corner = (*corner[:dim], corner[dim] + type_of(part).shape[dim], *corner[dim + 1 :])


def assemble(shape: Sequence[int], parts: Sequence[tuple[Tensor, Sequence[int]]]) -> Tensor:
    """Make a tensor with each part at its corner, in the memory format of the largest part."""
    like = max((part for part, _ in parts), key=Tensor.numel)
    is_channels_last = like.ndim > 3 and like.shape[1] > 1 and like.stride(1) == 1
    order = [0, *range(2, like.ndim), 1] if is_channels_last else list(range(like.ndim))
    out = torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)
    for part, corner in parts:
        out[tuple(slice(at, at + n) for at, n in zip(corner, part.shape, strict=True))] = part
    return out


def _scatter_in_place(graph: fx.Graph) -> None:
    """Let a scatter or an all-reduce write into its operand, if nothing reads that later."""
    storage = storages(graph)
    last_use = {storage[x]: node for node in graph.nodes for x in node.all_input_nodes}
    for node in graph.nodes:
        if node.target in _WRITES and not node.kwargs:
            base, source = node.args[:2]
            is_fresh = base.op == "call_function" and base.target is not operator.getitem
            is_alone = storage[base] is base and storage.get(source) is not base
            if is_fresh and is_alone and last_use[base] is node:
                node.target = _WRITES[node.target]


def write_slice(base: Tensor, source: Tensor, *where: Any) -> Tensor:
    aten.slice.Tensor(base, *where).copy_(source)
    return base


def write_row(base: Tensor, source: Tensor, *where: Any) -> Tensor:
    aten.select.int(base, *where).copy_(source)
    return base


_WRITES = {
    aten.slice_scatter.default: write_slice,
    aten.select_scatter.default: write_row,
    functional_collectives.all_reduce.default: functional_collectives.all_reduce_.default,
}
