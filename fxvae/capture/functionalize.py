"""Views and writes through them, expressed as pure graph nodes.

A write to a view is scattered back into its base. Other views of that base are then stale, and
are taken again when they are next read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fxvae.capture.strides import Strided
from fxvae.errors import CaptureError
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import SIGN_VIEWS

#: Appends a call with a result of the given type to the graph.
Append = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], fx.Node]

#: Views that keep every element, and the view that undoes each. They take no other argument.
_INVERSES = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    **{op: op for op in SIGN_VIEWS},
}


@dataclass(eq=False)
class Alias:
    """Tracks which node holds a tensor's current value. A view also knows its base's alias."""

    node: fx.Node
    #: Where the tensor lies in its storage on one device.
    memory: Strided
    base: Alias | None = None

    def lineage(self) -> Iterator[Alias]:
        """This alias, its base, and so on up to the tensor that the storage was made for."""
        alias: Alias | None = self
        while alias:
            yield alias
            alias = alias.base

    @property
    def root(self) -> Alias:
        *_, root = self.lineage()
        return root

    def read(self, append: Append) -> fx.Node:
        """The node with the current value. A view whose base was written is taken again."""
        if self.base and (source := self.base.read(append)) is not self.node.args[0]:
            self.node = self._view(append, source, type_of(self.node))
        return self.node

    def write(self, append: Append, value: fx.Node) -> None:
        """Make ``value`` the tensor's new value, and update its bases to match."""
        views = list(self.lineage())[:-1]
        # A view that repeats elements has no inverse: the copies that were not written would
        # overwrite the one that was. So a write passes all views up to that one in a single step.
        repeating = [place for place, view in enumerate(views) if view.memory.may_repeat]
        passed = views[: max(repeating, default=0) + 1]
        if not passed:
            self.node = value
            return
        base = passed[-1].base
        assert base
        old = base.read(append)
        new = None if repeating else self._scatter(append, old, value)
        base.write(append, new or _put(append, old, passed, value))

    def _view(self, append: Append, source: fx.Node, type_: TensorType) -> fx.Node:
        view = self.node
        return append(view.target, (source, *view.args[1:]), dict(view.kwargs), type_)

    def _scatter(self, append: Append, base: fx.Node, value: fx.Node) -> fx.Node | None:
        """``base`` with ``value`` in the place of this view, if an op undoes the view."""
        target, type_ = self.node.target, type_of(base)
        how: Any = self.node.args[1:]

        def call(op: Any, *args: Any) -> fx.Node:
            return append(op, args, {}, type_)

        if target is aten.slice.Tensor:
            return call(aten.slice_scatter.default, base, value, *how)
        if target is aten.select.int:
            return call(aten.select_scatter.default, base, value, *how)
        if target is aten.permute.default:
            return call(target, value, sorted(range(type_.ndim), key=how[0].__getitem__))
        if target in (aten.reshape.default, aten.detach.default, aten.clone.default):
            return call(aten.reshape.default, value, list(type_.shape))
        if target is aten.view.dtype:
            return call(target, value, type_.dtype)
        if target in _INVERSES:
            return call(_INVERSES[target], value)
        return None


def _put(append: Append, base: fx.Node, views: list[Alias], value: fx.Node) -> fx.Node:
    """Write ``value`` through ``views`` that have no inverse.

    Taking the same views of a tensor of flat indices tells where each element belongs.
    """
    type_ = type_of(base)
    if any(view.node.target in _INVERSES or view.memory.dtype != type_.dtype for view in views):
        raise CaptureError(
            "Cannot write to a tensor that reinterprets elements which are repeated in memory, as "
            "by expand or unfold. Call .clone() on it first."
        )
    numbers = replace(type_, dtype=torch.int64)
    flat = replace(numbers, shape=(type_.numel,))
    index = append(aten.arange.default, (type_.numel,), {"device": type_.device}, flat)
    index = append(aten.reshape.default, (index, list(type_.shape)), {}, numbers)
    for view in reversed(views):
        index = view._view(append, index, replace(numbers, shape=view.memory.shape))
    return append(aten.put.default, (base, index, value), {}, type_)
