"""Writes ops that compute pieces of a program's tensors, as chunks and bands both need them."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxvae.geometry.indices import along
from fxvae.ir.builder import add_call, add_node
from fxvae.ir.metadata import NodeInfo, info_of, type_of
from fxvae.ir.ops import arguments, aten
from fxvae.ir.types import TensorType
from fxvae.support.trees import leaves, map_leaves


class PieceWriter(ABC):
    """A new graph. A subclass says where it gets all of one of the original's tensors."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        #: The record that each new node starts with.
        self.info = NodeInfo()
        #: The constants that the graph has beyond the original's.
        self.constants: dict[str, torch.Tensor] = {}
        self._made: dict[Hashable, fx.Node] = {}

    @abstractmethod
    def whole(self, x: fx.Node) -> fx.Node:
        """Return the new node that is all of the original's ``x``."""

    def narrow(self, new: fx.Node, dim: int, span: range) -> fx.Node:
        if not isinstance(type_of(new), TensorType) or len(span) == type_of(new).shape[dim]:
            return new
        args: Any = new.args
        if new.target is aten.slice.Tensor and (args[1], args[4]) == (dim, 1):
            return self.narrow(args[0], dim, range(args[2] + span.start, args[2] + span.stop))
        if new.target is aten.full.default:
            type_ = resized(type_of(new), dim, len(span))
            return self._add(new.target, (list(type_.shape), args[1]), new.kwargs, type_)
        bounds = dim, span.start, span.stop, 1
        return self.call(aten.slice.Tensor, new, *bounds, like=new, dim=dim, size=len(span))

    def call(self, op: Any, *args: Any, like: fx.Node, dim: int, size: int) -> fx.Node:
        return self._add(op, args, {}, resized(info_of(like).type, dim, size))

    def repeat(self, node: fx.Node, dim: int, size: int, /, **changed: Any) -> fx.Node:
        """Call the op of ``node`` with some arguments changed, for ``size`` indices of ``dim``."""

        def given(name: str, value: Any) -> Any:
            return changed[name] if name in changed else fx.map_arg(value, self.whole)

        args = tuple(map(given, arguments(node), node.args))
        kwargs = {name: given(name, value) for name, value in node.kwargs.items()}
        type_ = resized(info_of(node).type, dim, size)
        return self._add(node.target, args, kwargs, type_, info_of(node))

    def reshape(self, new: fx.Node, shape: Sequence[int]) -> fx.Node:
        source = new.all_input_nodes[0] if new.target is aten.reshape.default else new
        if type_of(source).shape == tuple(shape):
            return source
        type_ = replace(type_of(new), shape=tuple(shape))
        return self._add(aten.reshape.default, (new, list(shape)), {}, type_)

    def item(self, new: fx.Node, index: int) -> fx.Node:
        return self._add(operator.getitem, (new, index), {}, info_of(new).type[index])

    def joined(self, parts: Sequence[fx.Node], dim: int) -> fx.Node:
        if len(parts) == 1:
            return parts[0]
        size = sum(type_of(part).shape[dim] for part in parts)
        return self.call(aten.cat.default, list(parts), dim, like=parts[0], dim=dim, size=size)

    def infer(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Call an op, whose type follows from its arguments."""
        return add_call(self.graph, self.info, op, *args, **kwargs)

    def cast(self, new: fx.Node, dtype: torch.dtype) -> fx.Node:
        if type_of(new).dtype == dtype:
            return new
        return self.infer(aten._to_copy.default, new, dtype=dtype)

    def constant(self, value: torch.Tensor, device: torch.device) -> fx.Node:
        """Add a tensor that was computed on the CPU, and move it to ``device``."""
        name = f"piece_constant_{len(self.constants)}"
        self.constants[name] = value.clone()  # A view would keep all of its base.
        new = self._add(name, (), {}, TensorType.of(value), kind="get_attr")
        return (
            new if value.device == device else self.infer(aten._to_copy.default, new, device=device)
        )

    def _note(self, new: fx.Node) -> None:  # noqa: B027
        """Hear of each call that is added."""

    def _add(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        type_: Any,
        info: NodeInfo | None = None,
        kind: str = "call_function",
    ) -> fx.Node:
        """Add a call. Equal calls share a node, so a frame is kept once, however reached."""
        key = op, repr((args, kwargs))
        if key not in self._made:
            typed = (info or self.info)._replace(type=type_)
            new = self._made[key] = add_node(self.graph, kind, op, args, dict(kwargs), typed)
            self._note(new)
        return self._made[key]


def resized(type_: Any, dim: int, size: int) -> Any:
    """Return the type, or each of a tuple of them, with another size along ``dim``."""
    return map_leaves(lambda t: replace(t, shape=along(t.shape, dim, size)), type_, TensorType)


def size_arguments(node: fx.Node, dim: int, size: int) -> dict[str, list[int]]:
    """Return the arguments that name the size of the result, for another one along ``dim``."""
    named, ndim = arguments(node), leaves(info_of(node).type, TensorType)[0].ndim
    given = {name: named.get(name) for name in ("size", "output_size", "input_sizes")}
    found = {name: list(sizes) for name, sizes in given.items() if isinstance(sizes, Sequence)}
    for sizes in found.values():
        if ndim - dim <= len(sizes):
            sizes[dim - ndim] = size
    return found
