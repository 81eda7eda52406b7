"""Views and writes through them, expressed as pure graph nodes.

A write to a view is scattered back into its base. Other views of that base are then stale, and
are taken again when they are next read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fxvae.program import TensorType, type_of

aten = torch.ops.aten

#: Appends a call with a result of the given type to the graph.
Append = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], fx.Node]


@dataclass(eq=False)
class Alias:
    """The node that holds a tensor's present value. A view has the alias that it was taken of."""

    node: fx.Node
    base: Alias | None = None

    def read(self, append: Append) -> fx.Node:
        if self.base and (source := self.base.read(append)) is not self.node.args[0]:
            self.node = self._view(append, source, type_of(self.node))
        return self.node

    def write(self, append: Append, value: fx.Node) -> None:
        if self.base:
            self.base.write(append, self._scatter(append, self.base.read(append), value))
        else:
            self.node = value

    def _view(self, append: Append, source: fx.Node, type_: TensorType) -> fx.Node:
        view = self.node
        return append(view.target, (source, *view.args[1:]), dict(view.kwargs), type_)

    def _scatter(self, append: Append, base: fx.Node, value: fx.Node) -> fx.Node:
        """``base`` with ``value`` in the place of this view."""
        target, type_ = self.node.target, type_of(base)
        how: Any = self.node.args[1:]

        def call(op: Any, *args: Any, result: TensorType = type_, **kwargs: Any) -> fx.Node:
            return append(op, args, kwargs, result)

        if target is aten.slice.Tensor:
            return call(aten.slice_scatter.default, base, value, *how)
        if target is aten.select.int:
            return call(aten.select_scatter.default, base, value, *how)
        if target is aten.permute.default:
            return call(target, value, sorted(range(type_.ndim), key=how[0].__getitem__))
        if target in (aten.reshape.default, aten.detach.default):
            return call(aten.reshape.default, value, list(type_.shape))
        # Any other view: the same view of the elements' numbers says where each one goes.
        numbers = replace(type_, dtype=torch.int64)
        flat = replace(numbers, shape=(type_.numel,))
        index = call(aten.arange.default, type_.numel, device=type_.device, result=flat)
        index = call(aten.reshape.default, index, list(type_.shape), result=numbers)
        index = self._view(append, index, replace(type_of(value), dtype=torch.int64))
        return call(aten.put.default, base, index, value)
