"""Creates FX nodes that carry their types, directly or by calling ATen ops on proxies."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.ir.digest import attribute_of, constant_key
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import NodeInfo, info_of, set_info, type_of
from fxvae.ir.ops import aten
from fxvae.ir.type_inference import result_type
from fxvae.ir.types import TensorType
from fxvae.support._torch.graph_module import CollectableModule
from fxvae.support.trees import leaves, map_leaves


class _Proxy(fx.Proxy):
    """A proxy that takes only ATen ops, which lets it skip most of FX's work for each call."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> fx.Proxy:
        builder: GraphBuilder = leaves((args, kwargs), fx.Proxy)[0].tracer
        return builder.call(op, *args, **(kwargs or {}))


class GraphBuilder(fx.proxy.GraphAppendingTracer):
    """Builds a module in which every node has a type.

    Tensors and subgraphs that are passed to an op become attributes of the module. Given a
    ``graph``, it adds calls at that graph's insertion point instead.
    """

    def __init__(
        self, constants_device: torch.device | None = None, graph: fx.Graph | None = None
    ) -> None:
        self._root = torch.nn.Module()
        super().__init__(graph or fx.Graph(self._root))  # type: ignore[arg-type]
        #: The record that each new node starts with.
        self.info = NodeInfo()
        self._device = constants_device
        self._constants: dict[Hashable, fx.Node] = {}

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        """Append a call, even one with no proxy among its arguments."""
        args, kwargs = map_leaves(self.create_arg, (args, kwargs))
        return self.proxy(self.create_node("call_function", target, args, kwargs))

    def call_as(self, type_: Any, target: Any, args: Any, kwargs: Any) -> fx.Proxy:
        """Append a call whose result type is already known, which saves inferring it."""
        args, kwargs = map_leaves(self.create_arg, (args, kwargs))
        return self.proxy(self._append("call_function", target, args, kwargs, type_))

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def full(self, shape: Sequence[int], fill: float, like: Buffer | TensorType) -> fx.Proxy:
        where = {"dtype": like.dtype, "device": like.device}
        return self.call(aten.full.default, list(shape), fill, **where)

    def input(self, name: str, type_: TensorType) -> fx.Proxy:
        return self.proxy(self._append("placeholder", name, (), {}, type_))

    def attribute(self, value: Any) -> fx.Proxy:
        """Make ``value`` a constant of the module. Small tensors with equal values share one."""
        is_tensor = isinstance(value, Tensor)
        key = constant_key(value)
        if key not in self._constants:
            name = f"constant_{len(self._constants)}"
            (self._root.register_buffer if is_tensor else self._root.__setattr__)(name, value)
            type_ = TensorType.of(value) if is_tensor else None
            self._constants[key] = self._append("get_attr", name, (), {}, type_)
        return self.proxy(self._constants[key])

    def submodule(self, module: fx.GraphModule) -> str:
        name = f"body_{len(list(self._root.children()))}"
        self._root.add_module(name, module)
        return name

    def copy(self, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        """Append a node of another module's graph with its record, and enter it in ``copies``."""
        copies[node] = self.graph.node_copy(node, lambda x: self.copied(x, copies))
        return copies[node]

    def copied(self, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        """The copy of ``node``. A constant is copied here, when it is first read."""
        return copies.get(node) or self.attribute(attribute_of(node)).node

    def finish(self, outputs: Sequence[Any]) -> fx.GraphModule:
        self._append("output", "output", (self.create_arg(tuple(outputs)),), {}, None)
        self.graph.eliminate_dead_code()
        return CollectableModule(self._root, self.graph, "RankGraph")

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, fx.Proxy):
            return a.node
        if isinstance(a, fx.Node):
            return a
        if isinstance(a, Tensor):
            return self.attribute(a.to(self._device or a.device, copy=True)).node
        return super().create_arg(a)

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> fx.Node:
        """Append the node that FX asks for, as when a proxy of several results is indexed."""
        return self._append(kind, target, args, kwargs, result_type(target, args, kwargs))

    def _append(self, kind: str, target: Any, args: Any, kwargs: Any, type_: Any) -> fx.Node:
        return add_node(self.graph, kind, target, args, kwargs, self.info._replace(type=type_))


def add_node(
    graph: fx.Graph, kind: str, target: Any, args: Any, kwargs: Any, info: NodeInfo
) -> fx.Node:
    """Create a node at the graph's insertion point. Every stage makes its nodes through this."""
    name = getattr(getattr(target, "overloadpacket", None), "__name__", None)
    return set_info(graph.create_node(kind, target, args, kwargs, name), info)


def add_call(graph: fx.Graph, info: NodeInfo, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """Create a call whose type is inferred from its operands."""
    typed = info._replace(type=result_type(op, args, kwargs))
    return add_node(graph, "call_function", op, args, kwargs, typed)


def call_like(like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Create a call in the graph of ``like``, with the same record but for its type."""
    return add_call(like.graph, info_of(like), op, *args, **kwargs)


def proxy_type(x: Any) -> TensorType:
    """The type of the tensor that a proxy stands for."""
    return type_of(x.node)


def as_dtype(x: Any, dtype: torch.dtype) -> Any:
    """Cast a proxy, unless it has that dtype already."""
    return x if proxy_type(x).dtype == dtype else aten.to.dtype(x, dtype)
