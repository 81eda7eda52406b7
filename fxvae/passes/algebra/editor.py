"""Replaces convolutions in a program's graph, keeping types and origins up to date."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxvae.plan.steps import map_leaves
from fxvae.program import TensorType, arguments, type_of

aten = torch.ops.aten

#: The node that replaces a convolution, and what was done, for reports.
Replacement = tuple[fx.Node, str]

_PER_DIM = ("stride", "padding", "dilation", "output_padding")


class Editor:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._made: dict[Hashable, fx.Node] = {}
        self._types: dict[Hashable, TensorType] = {}
        self._new: list[fx.Node] = []

    def apply(self, rewrite: Callable[[Editor, fx.Node], Replacement | None]) -> None:
        self._made.clear()
        for node in self._graph.find_nodes(op="call_function", target=aten.convolution.default):
            self._new = []
            with self._graph.inserting_before(node):
                replacement = rewrite(self, node)
            if replacement:
                result, note = replacement
                notes = (*node.meta.get("algebra", ()), note)
                for new in self._new:
                    new.meta = node.meta | new.meta | {"algebra": notes}
                node.replace_all_uses_with(result)
                self._graph.erase_node(node)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert a call. One that is already there is reused, so frames share folded weights."""
        key = op, repr((args, kwargs))
        if key not in self._made:
            name = op.overloadpacket.__name__
            node = self._graph.create_node("call_function", op, args, kwargs, name)
            node.meta["type"] = self._infer(op, args, kwargs)
            self._made[key] = node
            self._new.append(node)
        return self._made[key]

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if type_of(x).dtype == dtype else self.call(aten._to_copy.default, x, dtype=dtype)

    def convolution(self, named: dict[str, Any], **changed: Any) -> fx.Node:
        return self.call(aten.convolution.default, *(named | changed).values())

    def _infer(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TensorType:
        types = map_leaves(lambda a: type_of(a) if isinstance(a, fx.Node) else a, args)
        key = op, repr((types, kwargs))
        if key not in self._types:
            out = op(*map_leaves(_on_meta, types), **kwargs)
            self._types[key] = replace(TensorType.of(out), device=types[0].device)
        return self._types[key]


def _on_meta(a: Any) -> Any:
    return torch.empty(a.shape, dtype=a.dtype, device="meta") if isinstance(a, TensorType) else a


def convolution_arguments(node: fx.Node) -> dict[str, Any]:
    """By name and in order, with a number for every spatial dim."""
    named, count = arguments(node), type_of(node).ndim - 2
    spread = {name: list(named[name]) * (count // len(named[name])) for name in _PER_DIM}
    return named | spread
