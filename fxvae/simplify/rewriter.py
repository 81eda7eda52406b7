"""Replaces nodes in a program's graph, keeping types and origins up to date."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxvae.ir.builder import add_call
from fxvae.ir.metadata import NodeInfo, annotate, info_of, set_info, type_of
from fxvae.ir.ops import arguments, aten, calls_to
from fxvae.ir.program import Program

#: The node that replaces another, and what was done, for reports.
Replacement = tuple[fx.Node, str]
#: Returns None if it does not apply to the node.
Rewrite = Callable[["Rewriter", fx.Node], Replacement | None]

_PER_DIM = ("stride", "padding", "dilation", "output_padding")


class Rewriter:
    """Inserts the nodes that a rewrite asks for, and puts its result in the old node's place."""

    def __init__(self, program: Program) -> None:
        self.constants = program.constants
        self._owner: int | None = None
        self._graph = program.graph
        self._made: dict[Hashable, fx.Node] = {}
        self._new: list[fx.Node] = []

    def apply(self, nodes: Iterable[fx.Node], rewrite: Rewrite) -> None:
        """Offer ``rewrite`` each of ``nodes``, which come in the order of the graph."""
        for node in nodes:
            self._new, self._owner = [], info_of(node).owner
            with self._graph.inserting_before(node):
                replacement = rewrite(self, node)
            if replacement:
                result, note = replacement
                info = info_of(node)
                notes = (*info.simplifications, note)
                for new in self._new:
                    own = info._replace(type=type_of(new), replicated=info_of(new).replicated)
                    set_info(new, own._replace(simplifications=notes))
                node.replace_all_uses_with(result)
                self._graph.erase_node(node)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert a call. One that is already there is reused, so frames share folded weights."""
        key = op, repr((args, kwargs)), self._owner
        if key not in self._made:
            self._made[key] = add_call(self._graph, NodeInfo(), op, *args, **kwargs)
            self._new.append(self._made[key])
        return self._made[key]

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if type_of(x).dtype == dtype else self.call(aten._to_copy.default, x, dtype=dtype)

    def convolution(self, named: dict[str, Any], **changed: Any) -> fx.Node:
        return self.call(aten.convolution.default, *(named | changed).values())


def rewrites(op: Any) -> Callable[[Rewrite], Callable[[Program], Program]]:
    """Make a rewrite of one node into a pass that offers it every call of ``op``, in place."""

    def as_pass(rewrite: Rewrite) -> Callable[[Program], Program]:
        def run(program: Program) -> Program:
            Rewriter(program).apply(calls_to(program.graph, op), rewrite)
            return program

        return run

    return as_pass


def copy_program(program: Program) -> Program:
    """A copy in which each node knows the name of its original."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(program.graph, copies))
    for original, copy in copies.items():
        annotate(copy, captured=original.name)
    return replace(program, graph=graph)


def remove_dead_code(program: Program) -> Program:
    program.graph.eliminate_dead_code()
    return program


def convolution_arguments(node: fx.Node) -> dict[str, Any]:
    """A convolution's arguments by name and in order, with one number for each spatial dim."""
    named, count = arguments(node), type_of(node).ndim - 2
    spread = {name: list(named[name]) * (count // len(named[name])) for name in _PER_DIM}
    return named | spread
