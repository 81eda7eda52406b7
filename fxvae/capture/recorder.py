"""Records the ATen ops that run on fake tensors as a graph with no mutation.

``torch.export`` gives a like graph, but traces three times to do so, which on a video decoder
takes twice as long as Dynamo itself.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from fxvae._torch.dispatch import OpOverload, TorchDispatchMode, tree_leaves, tree_map
from fxvae.capture.aliases import Alias
from fxvae.capture.canonical import spell
from fxvae.capture.expansions import expansion
from fxvae.errors import CaptureError
from fxvae.program import TensorType, body_format, type_of

aten = torch.ops.aten

#: Random ops that read nothing of their first argument but its shape and strides.
_DRAWS_LIKE = frozenset(
    (aten.rand_like, aten.randn_like, aten.randint_like, aten.normal_functional, aten.uniform)
)


class Recorder(TorchDispatchMode):
    """Must run in inference mode, where composite ops such as attention arrive whole."""

    supports_higher_order_operators = True

    def __init__(self, has_rule: Callable[[OpOverload], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.constants: dict[str, Any] = {}
        #: Copied to each new node.
        self.source: Mapping[str, Any] = {}
        self._has_rule = has_rule
        # Holding the tensor keeps its id from being reused.
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}

    def add_input(self, name: str, tensor: Tensor) -> None:
        node = self.graph.placeholder(name)
        node.meta["type"] = TensorType.of(tensor)
        self._bind(tensor, Alias(node))

    def read(self, value: Any) -> Any:
        """What stands for ``value`` in the graph now."""
        if isinstance(value, Tensor):
            return self._alias(value).read(self._append)
        is_object = isinstance(value, torch.nn.Module | torch.Generator)
        return self._constant(value) if is_object else value

    def detached(self, tensor: Tensor) -> Tensor:
        """A view of ``tensor`` through which no gradient flows."""
        node = self._append(aten.detach.default, (self.read(tensor),), {}, _types(tensor))
        view = tensor.view(tensor.shape)
        self._bind(view, Alias(node, self._alias(tensor)))
        return view

    def keep_whole(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a higher-order op, and record that call in place of the ops inside it."""
        read, named = tree_map(self.read, (args, kwargs))
        out = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, op(*args, **kwargs))
        self._bind_results(out, self._append(op, read, named, _types(out)))
        return out

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return op(*args)
        if isinstance(op, OpOverload):
            if expand := expansion(op, self._has_rule(op)):
                with self:
                    expanded = expand(*args, **kwargs)
                if expanded is not NotImplemented:
                    return expanded
            if op._schema.is_mutable:
                return self._mutate(op, args, kwargs)
        out = op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            op = aten.clone.default  # Its argument is a real constant.
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(out)):
            is_view = getattr(op, "is_view", False) and isinstance(out, Tensor)
            if op is aten.as_strided.default:
                args = self._in_memory_order(*args, **kwargs)
                kwargs = {}
            node = self._record(op, args, kwargs, out)
            self._bind_results(out, node, self._alias(args[0]) if is_view else None)
        return out

    def _constant(self, value: Any) -> fx.Node:
        node = self.graph.get_attr(f"constant_{len(self.constants)}")
        node.meta["type"] = _types(value)
        self.constants[str(node.target)] = value
        return node

    def _alias(self, tensor: Tensor) -> Alias:
        if id(tensor) not in self._aliases:
            self._bind(tensor, Alias(self._constant(tensor)))
        return self._aliases[id(tensor)][1]

    def _bind(self, tensor: Tensor, alias: Alias) -> None:
        self._aliases[id(tensor)] = tensor, alias

    def _bind_results(self, out: Any, node: fx.Node, base: Alias | None = None) -> None:
        if isinstance(out, Tensor):
            self._bind(out, Alias(node, base))
        elif isinstance(out, tuple | list):
            for index, item in enumerate(out):
                self._bind_results(item, self._item(node, index))

    def _item(self, node: fx.Node, index: int) -> fx.Node:
        return self._append(operator.getitem, (node, index), {}, node.meta["type"][index])

    def _append(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], type_: Any
    ) -> fx.Node:
        name = getattr(target, "overloadpacket", target).__name__
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        node.meta.update(self.source, type=type_)
        return node

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> fx.Node:
        target, args, kwargs = spell(op, args, kwargs, out)
        if getattr(op, "overloadpacket", None) in _DRAWS_LIKE:
            like = args[0]
            where = {"dtype": like.dtype, "device": like.device}
            layout = list(like.shape), list(like.stride())
            args = self._append(aten.empty_strided.default, layout, where, _types(like)), *args[1:]
        read, named = tree_map(self.read, (args, kwargs))
        node = self._append(target, read, named, _types(out))
        if args and _is_channels_last(args[0]):
            # Some kernels are chosen by this, and a rank's tile may lie otherwise.
            node.meta["reads_channels_last"] = True
        return node

    def _mutate(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pure = _pure_twin(op)
        if torch.Tag.inplace_view in op.tags:
            if pure is None or not pure.is_view:
                raise CaptureError(f"{op} changes a tensor's size in place. Make a new tensor.")
            with self:
                view = pure(*args, **kwargs)
            self._bind(args[0], self._alias(view))
            return op(*args, **kwargs)
        if pure:
            self._write(args[0], self._record(pure, args, kwargs, pure(*args, **kwargs)))
            return args[0]
        call = OnCopies(op)
        out, written = op(*args, **kwargs), call.written(args, kwargs)
        fresh = [x for x in call.results(out) if not any(x is other for other in written)]
        node = self._record(call, args, kwargs, (*fresh, *written))
        for index, tensor in enumerate(fresh):
            self._bind_results(tensor, self._item(node, index))
        for index, tensor in enumerate(written, len(fresh)):
            self._write(tensor, self._item(node, index))
        return out

    def _write(self, tensor: Tensor, node: fx.Node) -> None:
        if type_of(node).dtype != tensor.dtype:  # `half += float` stays half.
            type_ = replace(type_of(node), dtype=tensor.dtype)
            node = self._append(aten._to_copy.default, (node,), {"dtype": tensor.dtype}, type_)
        self._alias(tensor).write(self._append, node)

    def _in_memory_order(
        self, x: Tensor, size: list[int], stride: list[int], storage_offset: int | None = None
    ) -> tuple[Any, ...]:
        """Arguments for ``as_strided`` that hold however a rank lays out ``x``."""
        with self:
            dense = x.permute(dim_order(x))
            if not dense.is_contiguous() or x.storage_offset():
                raise CaptureError(
                    "as_strided reads the memory around a slice of a tensor, which a rank does "
                    "not have. Call .contiguous() on the slice first."
                )
            return dense.view(-1).clone(), size, stride, storage_offset or 0


@dataclass(frozen=True)
class OnCopies:
    """A mutating op made pure. It returns the op's new tensors, then the arguments it wrote."""

    op: OpOverload

    @property
    def __name__(self) -> str:
        return str(self.op.overloadpacket)

    def _is_written(self) -> dict[str, bool]:
        return {argument.name: argument.is_write for argument in self.op._schema.arguments}

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        is_written = self._is_written()
        named = dict(zip(is_written, args, strict=False)) | kwargs
        leaves = tree_leaves([value for name, value in named.items() if is_written[name]])
        return [leaf for leaf in leaves if leaf is not None]

    def results(self, out: Any) -> list[Any]:
        returns = self.op._schema.returns
        items = [out] if len(returns) == 1 else [out[i] for i in range(len(returns))]
        return [item for item, kind in zip(items, returns, strict=True) if not kind.alias_info]

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        copies = {id(x): aten.clone.default(x) for x in self.written(args, kwargs)}
        args, kwargs = tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
        return *self.results(self.op(*args, **kwargs)), *self.written(args, kwargs)


def dim_order(tensor: Tensor) -> tuple[int, ...]:
    """The dims from outermost to innermost in memory."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tuple(range(tensor.ndim))
    strides = tensor.stride()
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def _is_channels_last(x: Any) -> bool:
    if not isinstance(x, Tensor) or x.ndim not in (4, 5):
        return False
    return x.is_contiguous(memory_format=body_format(x.ndim, channels_last=True))


def _types(out: Any) -> Any:
    if isinstance(out, tuple | list):
        return tuple(map(_types, out))
    return TensorType.of(out) if isinstance(out, Tensor) else None


@cache
def _pure_twin(op: OpOverload) -> OpOverload | None:
    """``aten.add.Tensor`` for ``aten.add_.Tensor``."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or not op._schema.returns:
        return None

    def signature(candidate: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in candidate._schema.arguments]

    packets = (getattr(aten, twin, None) for twin in (f"{name}functional", name[:-1]))
    overloads = (getattr(p, overload) for p in packets if p for overload in p.overloads())
    return next((twin for twin in overloads if signature(twin) == signature(op)), None)
