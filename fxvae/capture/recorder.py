"""Records the ATen ops that run on fake tensors as a graph with no mutation.

``torch.export`` gives a similar graph, but traces three times to do so, which on a video decoder
takes twice as long as Dynamo itself.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.canonicalize import canonicalize
from fxvae.capture.decompositions import decomposition
from fxvae.capture.draws import depends_on_strides, draw, encode_arguments, unread_arguments
from fxvae.capture.functionalize import Alias
from fxvae.capture.mutation import OnCopies, pure_twin
from fxvae.capture.overlapping_writes import needs_settling, settled
from fxvae.capture.strides import Strided, by_slicing
from fxvae.errors import CaptureError
from fxvae.ir.builder import add_node
from fxvae.ir.local import Local
from fxvae.ir.metadata import NodeInfo, Source, annotate, info_of, type_of
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType, body_format
from fxvae.support._torch.dispatch import (
    OpOverload,
    TorchDispatchMode,
    by_name,
    is_composite,
    run_on_fakes,
    schema_of,
    tree_leaves,
    tree_map,
)


class Recorder(TorchDispatchMode):
    """A dispatch mode that appends each ATen op to a graph, and turns writes into pure ops.

    It must run in inference mode, where composite ops such as attention arrive undecomposed.
    """

    supports_higher_order_operators = True

    def __init__(self, has_rule: Callable[[OpOverload], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.constants: dict[str, Any] = {}
        #: Where in the model the ops that run now come from.
        self.source = Source()
        self._has_rule = has_rule
        # Holding the tensor keeps its id from being reused.
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}
        #: The tensor that each storage was made for. Any later one there is a view.
        self._roots: dict[torch.UntypedStorage, Alias] = {}

    def add_input(self, name: str, tensor: Tensor) -> None:
        self._define(tensor, annotate(self.graph.placeholder(name), type=TensorType.of(tensor)))

    def read(self, value: Any) -> Any:
        """The node that currently stands for ``value``. Plain arguments stand for themselves."""
        if isinstance(value, Alias):
            return value.read(self._append)
        if isinstance(value, Tensor):
            return self.alias(value).read(self._append)
        is_object = isinstance(value, torch.nn.Module | torch.Generator)
        return self._constant(value) if is_object else value

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, local = kwargs or {}, None
        if op is torch.ops.prim.device.default:
            return op(*args)
        if isinstance(op, OpOverload):
            if any(hasattr(type_, "__tensor_flatten__") for type_ in types):
                # As outside inference mode, the subclass gets primitives. Its own ops come back.
                with self:
                    return op.decompose(*args, **kwargs)
            if expand := decomposition(op, self._has_rule(op)):
                with self:
                    expanded = _as_promised(op, args, expand(*args, **kwargs))
                if isinstance(expanded, Local):
                    local = expanded
                elif expanded is not NotImplemented:
                    return expanded
            if schema_of(op).is_mutable:
                return self._mutate(op, args, kwargs)
        out = run_on_fakes(op, args, kwargs)
        if op is aten.lift_fresh.default:
            op = aten.clone.default  # Its argument is a real constant.
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(out)):
            return out
        node = self._record(op, args, kwargs, out)
        if local:
            annotate(node, local=local)
        if isinstance(out, Tensor) and self._is_view_of_first(op, args, out):
            self._define(out, node, self.alias(args[0]))
        else:
            self._bind_results(out, node)
        return out

    def _is_view_of_first(self, op: Any, args: tuple[Any, ...], out: Tensor) -> bool:
        """Whether ``out`` is made of elements of the first argument, and shares their memory.

        Only the tensors can tell: a ``reshape`` is a view or a copy, depending on the strides.
        """
        if op is aten.as_strided.default or not (args and isinstance(args[0], Tensor)):
            return False
        return out.untyped_storage() is args[0].untyped_storage()

    def _constant(self, value: Any) -> fx.Node:
        node = annotate(
            self.graph.get_attr(f"constant_{len(self.constants)}"), type=types_of(value)
        )
        self.constants[str(node.target)] = value
        return node

    def alias(self, tensor: Tensor) -> Alias:
        """What the recorder knows of a tensor. One that it has not seen is a constant."""
        if id(tensor) not in self._aliases:
            self._define(tensor, self._constant(tensor))
        return self._aliases[id(tensor)][1]

    def _bind(self, tensor: Tensor, alias: Alias) -> None:
        self._aliases[id(tensor)] = tensor, alias

    def _define(self, tensor: Tensor, node: fx.Node, base: Alias | None = None) -> None:
        self._bind(tensor, alias := Alias(node, Strided.of(tensor), base))
        self._roots.setdefault(tensor.untyped_storage(), alias)

    def _bind_results(self, out: Any, node: fx.Node) -> None:
        if isinstance(out, Tensor):
            if root := self._roots.get(out.untyped_storage()):
                self._bind(out, self._view_by_strides(out, root))
            else:
                self._define(out, node)
        elif isinstance(out, tuple | list):
            for index, item in enumerate(out):
                self._bind_results(item, self._item(node, index))

    def _item(self, node: fx.Node, index: int) -> fx.Node:
        return self._append(operator.getitem, (node, index), {}, info_of(node).type[index])

    def _append(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], type_: Any
    ) -> fx.Node:
        info = NodeInfo(type_, self.source)
        return add_node(self.graph, "call_function", target, args, kwargs, info)

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> fx.Node:
        if depends_on_strides(op):
            return self._record_draw(op, args, kwargs, out)
        target, args, kwargs = canonicalize(op, args, kwargs, out)
        read, named = tree_map(self.read, (args, kwargs))
        node = self._append(target, read, named, types_of(out))
        return annotate(node, reads_channels_last=bool(args) and _is_channels_last(args[0]))

    def _record_draw(self, op: OpOverload, args: Any, kwargs: dict[str, Any], out: Any) -> fx.Node:
        named = by_name(op, args, kwargs)
        if op.overloadpacket.__name__.endswith("_like") and "out" not in named:
            named["self"] = out  # Its options may ask for another dtype, device or format.

        def read(name: str, x: Tensor) -> Any:
            if name not in unread_arguments(op):
                return self.read(x)
            where = {"dtype": x.dtype, "device": x.device}
            return self._append(aten.full.default, (list(x.shape), 0), where, types_of(x))

        tensors = [read(name, x) for name, x in named.items() if isinstance(x, Tensor)]
        call = [str(op), encode_arguments(named), tensors]
        if named.get("generator"):
            call.append(self.read(named["generator"]))
        node = self._append(draw, tuple(call), {}, types_of(tree_leaves(out)))
        return self._item(node, 0) if isinstance(out, Tensor) else node

    def _mutate(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pure = None if depends_on_strides(op) else pure_twin(op)
        if torch.Tag.inplace_view in op.tags:
            if pure is None or not pure.is_view:
                raise CaptureError(f"{op} changes a tensor's size in place. Make a new tensor.")
            with self:
                view = pure(*args, **kwargs)
            self._bind(args[0], self.alias(view))
            return op(*args, **kwargs)
        if needs_settling(op, args, kwargs):
            with self:
                new = settled(args[0], op(args[0].clone(), *args[1:], **kwargs))
            self._write(args[0], self.read(new))
            return args[0]
        if pure and "out" in kwargs:
            operands = {name: value for name, value in kwargs.items() if name != "out"}
            result = pure(*args, **operands)
            if types_of(result) == types_of(kwargs["out"]):  # Or else `out` decides how to compute.
                self._write(kwargs["out"], self._record(pure, args, operands, result))
                return kwargs["out"]
        elif pure:
            self._write(args[0], self._record(pure, args, kwargs, pure(*args, **kwargs)))
            return args[0]
        call = OnCopies(op)
        out, written = op(*args, **kwargs), call.written(args, kwargs)
        fresh = [x for x in call.results(out) if not any(x is other for other in written)]
        node = self._record(
            op if depends_on_strides(op) else call, args, kwargs, (*fresh, *written)
        )
        for index, tensor in enumerate(fresh):
            self._bind_results(tensor, self._item(node, index))
        for index, tensor in enumerate(written, len(fresh)):
            self._write(tensor, self._item(node, index))
        return out

    def _write(self, tensor: Tensor, node: fx.Node) -> None:
        self.alias(tensor).write(self._append, self._as_written(tensor, node))

    def _as_written(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        """The new value of ``tensor`` once ``node`` is written to it."""
        if type_of(node).dtype == tensor.dtype:
            return node
        type_ = replace(type_of(node), dtype=tensor.dtype)  # `half += float` stays half.
        return self._append(aten._to_copy.default, (node,), {"dtype": tensor.dtype}, type_)

    def _view_by_strides(self, view: Tensor, root: Alias) -> Alias:
        """Record ops that take ``view`` of ``root``, whatever strides ``root`` has on a rank."""
        memory = Strided.of(view)
        if not (root.memory.is_dense and root.memory.spans(memory)):
            raise CaptureError(
                "as_strided reads the memory around a slice of a tensor, which a rank does not "
                "have. Call .contiguous() on the slice first."
            )
        self._bind(whole := root.memory.counted_from(memory.start).view_of(view), root)
        memory = memory.counted_from(root.memory.start)
        with self:
            dense = whole.permute(root.memory.dim_order)
            if dense.dtype != view.dtype:
                words = root.memory.stop - root.memory.start
                used = words - words % max(view.element_size(), dense.element_size())
                dense = dense.view(-1)[: used // dense.element_size()].view(view.dtype)
            if (sliced := by_slicing(dense, memory)) is not None:
                return self.alias(sliced)
            flat = self.alias(dense.view(-1))
        # The copy starts a storage on every rank, from which as_strided counts.
        copy = self._append(aten.clone.default, (self.read(flat),), {}, type_of(flat.node))
        how = list(view.shape), list(view.stride()), memory.start // view.element_size()
        node = self._append(aten.as_strided.default, (copy, *how), {}, types_of(view))
        return Alias(node, Strided.of(view), Alias(copy, flat.memory, flat))


def _as_promised(op: OpOverload, args: tuple[Any, ...], expanded: Any) -> Any:
    """Copy a view that a decomposition has returned, if the op itself returns a new tensor."""
    if not isinstance(expanded, Tensor) or is_composite(op) or schema_of(op).returns[0].alias_info:
        return expanded
    given = {x.untyped_storage() for x in tree_leaves(args) if isinstance(x, Tensor)}
    return expanded.clone() if expanded.untyped_storage() in given else expanded


def _is_channels_last(x: Any) -> bool:
    if not isinstance(x, Tensor) or x.ndim not in (4, 5):
        return False
    return x.is_contiguous(memory_format=body_format(x.ndim, channels_last=True))


def types_of(out: Any) -> Any:
    """The type of a node whose result is ``out``."""
    if isinstance(out, tuple | list):
        return tuple(map(types_of, out))
    return TensorType.of(out) if isinstance(out, Tensor) else None
