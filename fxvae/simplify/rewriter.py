"""Replaces nodes in a program's graph, keeping types and origins up to date."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments
from fxvae.ir.type_inference import result_type

aten = torch.ops.aten

#: The node that replaces another, and what was done, for reports.
Replacement = tuple[fx.Node, str]

_PER_DIM = ("stride", "padding", "dilation", "output_padding")


class Rewriter:
    def __init__(self, graph: fx.Graph, constants: Mapping[str, Any]) -> None:
        self.constants = constants
        self._owner: int | None = None
        self._graph = graph
        self._made: dict[Hashable, fx.Node] = {}
        self._new: list[fx.Node] = []

    def apply(
        self, nodes: Iterable[fx.Node], rewrite: Callable[[Rewriter, fx.Node], Replacement | None]
    ) -> None:
        """Offer ``rewrite`` each of ``nodes``, which come in the order of the graph."""
        self._made.clear()
        for node in nodes:
            self._new, self._owner = [], node.meta.get("owner")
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
        key = op, repr((args, kwargs)), self._owner
        if key not in self._made:
            name = op.overloadpacket.__name__
            node = self._graph.create_node("call_function", op, args, kwargs, name)
            node.meta["type"] = result_type(op, args, kwargs)
            self._made[key] = node
            self._new.append(node)
        return self._made[key]

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if type_of(x).dtype == dtype else self.call(aten._to_copy.default, x, dtype=dtype)

    def convolution(self, named: dict[str, Any], **changed: Any) -> fx.Node:
        return self.call(aten.convolution.default, *(named | changed).values())


def convolution_arguments(node: fx.Node) -> dict[str, Any]:
    """By name and in order, with a number for every spatial dim."""
    named, count = arguments(node), type_of(node).ndim - 2
    spread = {name: list(named[name]) * (count // len(named[name])) for name in _PER_DIM}
    return named | spread
