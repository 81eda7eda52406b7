"""What a function that Dynamo traces would assign to objects that outlive the call.

Dynamo notes such writes as it traces, and makes them after the graph has run. Its guards say what
was read before it was written.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dynamo import with_own_code

with explaining_missing_names():
    from torch._dynamo import variables
    from torch._dynamo.comptime import comptime
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
    from torch._dynamo.variables.torch_function import TorchFunctionModeStackVariable

_ABSENT = object()


def without_assignments(fn: Callable[..., Any], state: list[str]) -> Callable[..., Any]:
    """Wrap ``fn`` so that, compiled as one graph, it writes to no object that existed before.

    Its trace fills ``state`` with the names of the writes that matter: those that keep something of
    the arguments, and those that change what the call has read, and so what the next would.
    """

    def drop_writes(_: object) -> None:
        state[:] = _Writes(InstructionTranslator.current_tx().output).drop()

    def call(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        comptime(drop_writes)
        return result

    call.__qualname__ = getattr(fn, "__qualname__", type(fn).__name__)
    return with_own_code(call, "without_assignments")


class _Writes:
    """The pending writes of a trace. A *variable* is what stands for a value in Dynamo."""

    def __init__(self, output: Any) -> None:
        self._effects = output.side_effects
        # Comparing values adds guards, which are no reads of the function's.
        self._guards = list(output.guards)

    def drop(self) -> list[str]:
        """Cancel the writes, and return the names of those that matter."""
        tracked = self._effects.id_to_variable
        objects = {id(each): each for each in self._effects.keepalive}
        written = {key: x for key, x in tracked.items() if self._outlives_with_changes(x)}
        state = [name for key, x in written.items() for name in self._state(x, objects.get(key))]
        for key in written:
            del tracked[key]
        return state

    def _outlives_with_changes(self, variable: Any) -> bool:
        existed = isinstance(
            variable.mutation_type, AttributeMutationExisting | ValueMutationExisting
        )
        is_torchs = isinstance(variable, TorchFunctionModeStackVariable)
        return existed and not is_torchs and bool(self._effects.is_modified(variable))

    def _state(self, variable: Any, holder: Any) -> Iterator[str]:
        attributes = self._effects.store_attr_mutations.get(variable, {})
        if not attributes and not self._has_items_of(variable, holder):
            yield _last_name(variable.source)
        for name, value in attributes.items():
            if self._is(value, _attribute(holder, name)):
                continue
            if isinstance(holder, CellType):
                yield _last_name(variable.source)
            elif self._was_read(variable, holder, name) or self._depends_on_arguments(value):
                yield name

    def _is(self, variable: Any, value: Any) -> bool:
        """Whether a variable stands for ``value``, or for one that equals it."""
        if isinstance(variable, variables.DeletedVariable) or value is _ABSENT:
            return isinstance(variable, variables.DeletedVariable) and value is _ABSENT
        variable = variable.realize()
        tracked = self._effects.id_to_variable.get(id(value))
        if all(isinstance(each, variables.TensorVariable) for each in (tracked, variable)):
            return _fake_of(tracked) is _fake_of(variable)  # An op in place makes a new variable.
        return tracked is variable or self._has_items_of(variable, value)

    def _has_items_of(self, variable: Any, value: Any) -> bool:
        """Like ``_is``, but a container that has been written to need not equal itself."""
        if isinstance(variable, variables.BaseListVariable) and isinstance(value, list | tuple):
            pairs = [(variable.items, value)]
        elif isinstance(variable, variables.ConstDictVariable) and isinstance(value, dict):
            keys = [key.vt for key in variable.items]
            pairs = [(keys, list(value)), (list(variable.items.values()), list(value.values()))]
        elif variable.is_python_constant():
            constant = variable.as_python_constant()
            return (
                constant is value or (type(constant) is type(value) and constant == value) is True
            )
        else:
            return False
        return all(len(new) == len(old) and all(map(self._is, new, old)) for new, old in pairs)

    def _was_read(self, variable: Any, holder: Any, name: str) -> bool:
        """Whether a guard is on the attribute, or on its absence."""
        word, own = re.compile(rf"\b{re.escape(name)}\b"), _spelled(variable.source)
        # Any other attribute has many spellings, as through a class or a function's globals.
        is_plain = name in getattr(holder, "__dict__", ())
        is_plain &= not (inspect.isclass(holder) or inspect.ismodule(holder))
        for guard in self._guards:
            spelled = _spelled(guard.originating_source)
            is_on_holder = f"{own}.{name}" in spelled or f"{own}.__dict__" in spelled
            if word.search(spelled) and (is_on_holder or not is_plain):
                return True
            asked = getattr(guard.create_fn, "keywords", {}).get("attr")
            if spelled == own and asked == name and not is_plain:
                return True
        return False

    def _depends_on_arguments(self, value: Any) -> bool:
        """Whether a variable holds a tensor that does not follow from the weights alone."""
        pending: list[Any] = []
        seen: dict[int, Any] = {}

        def visit(variable: Any) -> None:
            if isinstance(variable, variables.LazyVariableTracker):
                variable = variable.realize()
            if isinstance(variable, variables.TensorVariable):
                pending.append(variable.proxy.node)
            stored = self._effects.store_attr_mutations.get(variable, {})
            variables.VariableTracker.visit(visit, list(stored.values()), seen)

        variables.VariableTracker.visit(visit, value, seen)
        nodes = set(pending)
        while pending:
            node = pending.pop()
            if node.op == "placeholder" and _is_argument(node.meta["grapharg"].source):
                return True
            pending += (x for x in node.all_input_nodes if x not in nodes)
            nodes.update(node.all_input_nodes)
        return False


def _attribute(holder: Any, name: str) -> Any:
    if isinstance(holder, CellType):
        try:
            return holder.cell_contents
        except ValueError:
            return _ABSENT
    return inspect.getattr_static(holder, name, _ABSENT)


def _fake_of(tensor: Any) -> object:
    return tensor.proxy.node.meta["example_value"]


def _is_argument(source: Any) -> bool:
    return _spelled(source).startswith(("L['args']", "L['kwargs']"))


def _spelled(source: Any) -> str:
    """Return the Python expression by which Dynamo reaches a value."""
    name = source.name if source else ""
    return str(name() if callable(name) else name)


def _last_name(source: Any) -> str:
    """Return the name under which a container or a closure's variable is kept, for a message."""
    if _is_argument(source):
        return "an argument"
    names = re.findall(r"[A-Za-z_]\w*", _spelled(source))
    return names[-1] if names and names[-1] != "__closure__" else "a variable of a closure"
