"""Puts off the ops of a call until its Python has run to the end, and makes one graph of them.

The Python runs once, as it is written, so whatever it asks of the process is answered as in eager.
Only its tensors are blanks. Two calls with the same key can use one graph.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn

from fxvae.capture.direct import module_paths, source_on_stack, weight_names, without_values
from fxvae.capture.dry_run import Blank, DryMode, weight_number
from fxvae.capture.subclasses import unwrapped
from fxvae.ir.metadata import Source, annotate
from fxvae.ir.ops import aten
from fxvae.support._torch.dispatch import ASSIGNS_DATA, OpOverload, schema_of, tree_leaves, tree_map
from fxvae.support._torch.dynamo import mark_as_weight
from fxvae.support.trees import leaves, map_leaves, tensors_in

#: The libraries whose ops read only their arguments. A user's own op may read any setting.
_PURE = ("aten", "prim", "npu", "natten", "comfy_kitchen")


class NotDeferrable(BaseException):
    """The call needs an op to have run. A model's ``except Exception`` lets this class pass."""


@dataclass(frozen=True)
class _Name:
    """Stands for a blank, and does not keep it alive."""

    number: int | str


class _Call(NamedTuple):
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    returned: Any
    source: Source


class DeferredCall(DryMode):
    """One call. The ``models`` name its weights and layers."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        #: Whether the code that is running is this mode's, and not the model's.
        self.is_answering = False
        #: What the function returned, and the blanks in it.
        self.result: Any = None
        self.outputs: list[Tensor] = []
        self._models, self._paths = models, module_paths(models)
        self._arguments: dict[_Name, Tensor] = {}
        self._calls: list[_Call] = []
        self._blanks: list[weakref.ref[Blank]] = []
        #: The storages of constants that an array shares.
        self._arrays: set[int | str] = set()
        self._default_dtype, self._is_refused = torch.get_default_dtype(), False

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Call ``fn`` with blanks for its tensors."""
        given = tree_map(self._argument, (args, kwargs))
        before = tree_leaves(given)
        layouts = [x._layout for x in before if isinstance(x, Blank)]
        with without_values(), self:
            self.result = fn(*given[0], **given[1])
        self.outputs = [x for x in tensors_in(self.result) if isinstance(x, Blank)]
        self.note_result(self.outputs)
        self._blanks += map(weakref.ref, self._stand_ins.values())
        self._stand_ins.clear()
        has_written = list(map(id, tree_leaves(given))) != list(map(id, before))
        has_reshaped = layouts != [x._layout for x in before if isinstance(x, Blank)]
        if self._is_refused or has_written or has_reshaped or not self._calls:
            self.refuse()

    def refuse(self) -> NoReturn:
        self._is_refused = True  # A bare `except` may swallow the error.
        raise NotDeferrable

    @property
    def key(self) -> str:
        return self.hash.hexdigest()

    @property
    def inputs(self) -> list[Tensor]:
        return [*self._arguments.values(), *self.weights]

    @property
    def has_kept_blanks(self) -> bool:
        """Whether a blank lives on outside the result, where eager would have left values."""
        returned = set(map(id, self.outputs))
        return any((x := each()) is not None and id(x) not in returned for each in self._blanks)

    def graph(self) -> fx.GraphModule:
        """Return the graph that makes :attr:`outputs` of :attr:`inputs`."""
        graph, constants = fx.Graph(), nn.Module()
        nodes = {name: graph.placeholder(f"argument_{name.number}") for name in self._arguments}
        names = weight_names(self._models)
        own = (x for model in self._models for x in (*model.parameters(), *model.buffers()))
        weights = set(map(id, unwrapped(own)))
        for place, x in enumerate(self.weights):
            node = graph.placeholder(f"self_{names.get(id(x), place)}")
            nodes[_Name(weight_number(place))] = node
            node.target = node.name  # That is an identifier, whatever the weight is called.
            if id(x) in weights:
                mark_as_weight(node)

        def bind(returned: Any, node: fx.Node) -> None:
            if isinstance(returned, _Name):
                nodes[returned] = node
            elif isinstance(returned, list | tuple):
                for index, item in enumerate(returned):
                    bind(item, graph.call_function(operator.getitem, (node, index)))

        for number, call in enumerate(self._calls):
            args, kwargs = map_leaves(nodes.__getitem__, (call.args, call.kwargs), _Name)
            if call.op is aten.lift_fresh.default:
                constants.register_buffer(name := f"constant_{number}", args[0])
                args = (graph.create_node("get_attr", name),)
            node = graph.call_function(call.op, *_blocking(call.op, args, kwargs))
            bind(call.returned, annotate(node, source=call.source))
        graph.output(tuple(nodes[self._name(x)] for x in self.outputs))
        return fx.GraphModule(constants, graph)

    def _argument(self, x: Any) -> Any:
        if isinstance(blank := self.argument(x), Blank):
            self._arguments[self._name(blank)] = x
        return blank

    def _name(self, x: Tensor) -> _Name:
        return _Name(self._blank(x)._number)

    def _new(self, *args: Any) -> Blank:
        self._blanks.append(weakref.ref(blank := super()._new(*args)))
        return blank

    def _answer(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        self.is_answering = True
        try:
            if not self._can_wait(op, args, kwargs):
                self.refuse()
            result = super()._answer(op, args, kwargs)
            if op is not aten.lift_fresh.default:
                args, kwargs = map_leaves(self._name, (args, kwargs), Tensor)
            elif not args[0].untyped_storage().resizable():
                self._arrays.add(result.storage_id)
                args = (args[0].clone(),)
            returned = map_leaves(self._name, result, Tensor)
            source = source_on_stack(self._paths, DeferredCall.run.__code__)
            self._calls.append(_Call(op, args, kwargs, returned, source))
            return result
        except Exception:  # Mostly for want of values. The real call raises any other error again.
            self.refuse()
        finally:
            self.is_answering = False

    def _can_wait(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether an op does the same later, when the model's Python has changed its settings."""
        if op.namespace not in _PURE:
            return False
        if op is ASSIGNS_DATA:  # It would leave a weight with no values.
            return False
        if self._arrays and schema_of(op).is_mutable:
            written = leaves((args[0], kwargs.get("out")), Blank)
            if any(x.storage_id in self._arrays for x in written):
                return False
        has_generator = kwargs.get("generator") is not None or torch.Generator in map(type, args)
        return torch.get_default_dtype() == self._default_dtype and not has_generator


def _blocking(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Make a copy wait for its end, as the model's own ``synchronize`` has come too early."""
    pairs = zip(schema_of(op).arguments, args, strict=False)
    positional = tuple(False if each.name == "non_blocking" else x for each, x in pairs)
    return positional, {name: x for name, x in kwargs.items() if name != "non_blocking"}
