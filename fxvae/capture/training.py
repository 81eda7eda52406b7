"""Records what autograd would see of a call, beside the values that it computes.

A program is differentiated as it stands. So whatever makes eager's gradients differ from the
derivative of its values has to be in the program: ``no_grad``, ``detach``, a write that autograd
does not see, a custom backward, and a hook.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxvae.capture.functionalize import Alias, Append
from fxvae.capture.recorder import Recorder, types_of
from fxvae.capture.results import Results
from fxvae.ir.gradients import (
    gate_branches,
    gradients_of,
    trace_gradients,
    with_backward,
    with_history,
)
from fxvae.ir.metadata import Source, info_of, type_of
from fxvae.ir.ops import aten, is_random
from fxvae.ir.types import TensorType
from fxvae.support._torch.autograd import is_inside_function
from fxvae.support._torch.dispatch import OpOverload, tree_map
from fxvae.support.trees import leaves


class _Hook(NamedTuple):
    tensor: fx.Node
    body: fx.GraphModule
    #: What the hook reads besides the gradient.
    operands: list[Any]
    source: Source


class TrainingRecorder(Recorder):
    """A recorder for a call that records gradients. It follows torch's grad mode."""

    def __init__(self, has_rule: Callable[[OpOverload], bool]) -> None:
        super().__init__(has_rule)
        #: The nodes that ran under ``no_grad``.
        self.untracked: set[fx.Node] = set()
        #: Why the program's derivative would not be eager's, if so.
        self.obstacle: str | None = None
        #: Whether an op has run in the forward of an ``autograd.Function``, since this was reset.
        self.ran_function = False
        self._hooks: list[_Hook] = []
        self._hooked: set[Alias] = set()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.ran_function |= is_inside_function()
        # To detach is to take a view under no_grad.
        with torch.set_grad_enabled(torch.is_grad_enabled() and op is not aten.detach.default):
            return super().__torch_dispatch__(op, types, args, kwargs)

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> fx.Node:
        node = super()._record(op, args, kwargs, out)
        if not torch.is_grad_enabled():
            self.untracked.add(node)
        return node

    def _define(self, tensor: Tensor, node: fx.Node, base: Alias | None = None) -> None:
        if base and not torch.is_grad_enabled():
            source = self.read(base)
            detached = self._append(aten.detach.default, (source,), {}, type_of(source))
            base = _Detached(detached, base.memory, base, source)
        super()._define(tensor, node, base)

    def _write(self, tensor: Tensor, node: fx.Node) -> None:
        """A write through a view that repeats elements goes straight to that view's base.

        If autograd does not see it, the base must then get its history back.
        """
        base, is_unseen = None, not torch.is_grad_enabled()
        for view in self.alias(tensor).lineage():
            is_unseen |= isinstance(view, _Detached)
            if is_unseen and view.base and view.memory.may_repeat:
                base = view.base
        before = base and self.read(base)
        super()._write(tensor, node)
        if base and before:
            base.write(self._append, _with_history(self._append, self.read(base), before))

    def _as_written(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        node = super()._as_written(tensor, node)
        if not torch.is_grad_enabled():
            return _with_history(self._append, node, self.read(tensor))
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        is_filled = maker.target is aten.full.default or is_random(maker)
        if is_filled and tensor.numel() == self.alias(tensor).root.memory.numel:
            # What is overwritten gets a gradient of zeros, and not none.
            return self._append(aten.copy.default, (self.read(tensor), node), {}, type_of(node))
        return node

    def define_backward(
        self,
        backward: fx.GraphModule,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        saved: Sequence[Any],
    ) -> list[Any]:
        """Return copies of ``outputs``, whose gradients ``backward`` takes to ``inputs``."""
        pairs = zip(inputs, gradients_of(backward), strict=False)
        reached = [None if gradient is None else x for x, gradient in pairs]
        read = tree_map(self.read, (backward, list(outputs), reached, list(saved)))
        node = self._append(with_backward, read, {}, types_of(outputs))
        copies = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, list(outputs))
        for index, copy in enumerate(copies):
            if isinstance(copy, Tensor):
                self.alias(copy).node = self._item(node, index)
        return copies  # type: ignore[no-any-return]

    def add_hook(self, tensor: Tensor, body: fx.GraphModule, operands: Sequence[Any]) -> None:
        """Note that ``body(gradient, *operands)`` replaces the gradient of ``tensor``."""
        if gradients_of(body) != [None]:
            read = tree_map(self.read, list(operands))
            self._hooked.add(self.alias(tensor))
            self._hooks.append(_Hook(self.read(tensor), body, read, self.source))

    def is_detached(self, result: Alias) -> bool:
        """Whether a tensor has no history, like a view that was taken under ``no_grad``."""
        nearest = next((each for each in result.lineage() if isinstance(each, _Detached)), None)
        return nearest is not None and not nearest.was_written

    def finish(self, results: Results, views: Iterable[Alias]) -> Results:
        """Complete the graph for training, and add to ``results`` where their gradients go.

        ``views`` are those that the graph leaves to be taken of its inputs and outputs.
        """
        hooks = self._insert_hooks()
        seeded = results.differentiable_outputs
        reaches = trace_gradients(self.graph, results.wanted, seeded, self.untracked)
        if any(map(_is_passed_by, hooks)):
            self.obstacle = (
                "A hook reads a value that was computed after its tensor was used. Compute that "
                "value before any other use of the tensor."
            )
        if any(view in self._hooked or isinstance(view, _Detached) for view in views):
            self.obstacle = (
                "A result shares its memory with an argument or another result, but has a hook or "
                "a history of its own. Call .clone() on it first."
            )
        gate_branches(self.graph, reaches)
        return replace(results, reaches=tuple(reaches), obstacle=self.obstacle)

    def _insert_hooks(self) -> list[fx.Node]:
        """Put each hook between its tensor and all that reads it. Returns the hooks' nodes.

        This waits until the graph is complete, as a hook also gets the gradient of earlier uses.
        """
        # All hooks of a tensor go behind the last thing that any reads, each before the earlier.
        ready: dict[fx.Node, fx.Node] = {}
        for x, _, operands, _ in self._hooks:
            inputs = self.graph.find_nodes(op="placeholder")
            ready[x] = max(ready.get(x, x), *inputs, *leaves(operands, fx.Node))
        nodes = []
        for x, body, operands, source in self._hooks:
            self.source = source
            with self.graph.inserting_before(ready[x].next):
                args = self.read(body), [x], [x], operands
                node = self._append(with_backward, args, {}, (type_of(x),))
                hooked = self._item(node, 0)
            for user in [user for user in x.users if hooked < user]:
                user.replace_input_with(x, hooked)
            nodes.append(node)
        return nodes


def _is_passed_by(hook: fx.Node) -> bool:
    """Whether a part of the gradient of a hook's tensor would not go through it."""
    (x,) = leaves(hook.args[1], fx.Node)
    return any(info_of(user).is_differentiated for user in x.users if user < hook)


@dataclass(eq=False)
class _Detached(Alias):
    """All of its base, which it shares its values with, but not its history."""

    #: The node that held the base's value when this one was last brought up to date.
    source: fx.Node | None = None
    was_written: bool = False

    def read(self, append: Append) -> fx.Node:
        assert self.base
        if (source := self.base.read(append)) is not self.source:
            self.node, self.source = _with_history(append, source, self.node), source
        return self.node

    def write(self, append: Append, value: fx.Node) -> None:
        assert self.base
        self.base.write(append, _with_history(append, value, self.base.read(append)))
        self.node, self.source, self.was_written = value, self.base.read(append), True

    def _view(self, append: Append, source: fx.Node, type_: TensorType) -> fx.Node:
        return source


def _with_history(append: Append, values: fx.Node, history: fx.Node) -> fx.Node:
    return append(with_history, (values, history), {}, type_of(values))
