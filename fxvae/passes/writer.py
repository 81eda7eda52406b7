"""Writes an FX graph by calling ATen ops on proxies."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.plan.steps import Buffer, leaves, map_leaves


class _Proxy(fx.Proxy):
    """Only ATen ops are called on it, which spares most of what FX does for each call."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> fx.Proxy:
        writer: Writer = leaves((args, kwargs), fx.Proxy)[0].tracer
        return writer.call(op, *args, **(kwargs or {}))


class Writer(fx.proxy.GraphAppendingTracer):
    """Tensors and subgraphs that are passed to an op become attributes of the module."""

    def __init__(self, constants_device: torch.device) -> None:
        super().__init__(fx.Graph())
        #: Copied to each new node.
        self.meta: dict[str, Any] = {}
        self._device = constants_device
        self._root = torch.nn.Module()
        self._constants: dict[Hashable, fx.Node] = {}

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        """Append a call, even one with no proxy among its arguments."""
        args, kwargs = map_leaves(self.create_arg, (args, kwargs))
        return self.proxy(self.create_node("call_function", target, args, kwargs))

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def full(self, shape: Sequence[int], fill: float, like: Buffer) -> fx.Proxy:
        where = {"dtype": like.dtype, "device": like.device}
        return self.call(torch.ops.aten.full.default, list(shape), fill, **where)

    def input(self, name: str) -> fx.Proxy:
        return self.create_proxy("placeholder", name, (), {})

    def attribute(self, value: Any) -> fx.Proxy:
        name = f"constant_{len(self.graph.find_nodes(op='get_attr', sort=False))}"
        if isinstance(value, Tensor):
            self._root.register_buffer(name, value)
        else:
            setattr(self._root, name, value)
        return self.create_proxy("get_attr", name, (), {})

    def finish(self, outputs: tuple[Any, ...]) -> fx.GraphModule:
        self.create_node("output", "output", (self.create_arg(outputs),), {})
        self.graph.eliminate_dead_code()
        return fx.GraphModule(self._root, self.graph, "RankGraph")

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, fx.Proxy):
            return a.node
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        key = a.shape, a.dtype, a.numpy().tobytes()
        if key not in self._constants:
            self._constants[key] = self.attribute(a.to(self._device, copy=True)).node
        return self._constants[key]

    def create_node(
        self,
        kind: str,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        name: str | None = None,
        type_expr: Any = None,
    ) -> fx.Node:
        name = name or getattr(getattr(target, "overloadpacket", None), "__name__", None)
        node = self.graph.create_node(kind, target, args, kwargs, name)
        node.meta.update(self.meta)
        return node
