"""Runs Dynamo's graph at one concrete shape under the recorder."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx

from fxvae._torch.dispatch import (
    DATA_DEPENDENT_ERRORS,
    FakeTensorMode,
    OpOverload,
    tree_leaves,
    tree_map,
)
from fxvae._torch.dynamo import graph_break_reason, is_weight
from fxvae.capture.recorder import Recorder, dim_order
from fxvae.capture.sizes import SymbolicSizes
from fxvae.errors import CaptureError
from fxvae.geometry.indices import Shape
from fxvae.program import SOURCE_KEYS, Program, describe


class Source:
    """One graph from Dynamo, which may be symbolic, and how its arguments reach a program."""

    def __init__(
        self, module: fx.GraphModule, example_inputs: Sequence[Any], resizable: bool = False
    ) -> None:
        """If ``resizable``, this may send Dynamo back to trace with symbolic sizes."""
        self.module = module
        #: Why this graph is only part of the compiled function, if it is.
        self.graph_break = graph_break_reason(module)
        nodes = module.graph.find_nodes(op="placeholder")
        self._names = [re.sub(r"_(modules|parameters|buffers)_", "_", node.name) for node in nodes]
        self._weights = list(map(is_weight, nodes, example_inputs))
        # Dynamo passes a Python float that has varied as a tensor, and calls .item() on it.
        self._numbers = [
            bool(node.users) and all(user.target == "item" for user in node.users) for node in nodes
        ]
        self._is_input = [
            isinstance(example, Tensor) and not is_number
            for example, is_number in zip(example_inputs, self._numbers, strict=True)
        ]
        returned: Any = module.graph.output_node().args[0]
        #: Which of the program's inputs require gradients, and which of the returned tensors do.
        self.wanted_gradients = self.tensors(list(map(_needs_grad, nodes)))
        self.differentiable = [_needs_grad(x) for x in returned if isinstance(_example(x), Tensor)]
        written = (n for n in module.graph.nodes if _needs_grad(n) and n.op != "placeholder")
        self.trains = any(self.differentiable) or (torch.is_grad_enabled() and any(written))
        data = [
            n for n, w, i in zip(nodes, self._weights, self._is_input, strict=True) if i and not w
        ]
        self._sizes = SymbolicSizes(nodes, data) if resizable and not self.graph_break else None

    @property
    def weights(self) -> dict[int, str]:
        """The names of the parameters and buffers, by their place among the program's inputs."""
        inputs = compress(zip(self._names, self._weights, strict=True), self._is_input)
        return {place: name for place, (name, is_weight) in enumerate(inputs) if is_weight}

    def tensors(self, args: Sequence[Any]) -> list[Any]:
        """The arguments that are the program's inputs. All others are baked into it."""
        return list(compress(args, self._is_input))

    def resized(self, args: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
        """``args`` for a call whose inputs have other shapes. The tensors hold no values."""
        assert self._sizes
        remaining = iter(shapes)
        resized = [
            _blank(arg, shape) if is_input and (shape := next(remaining)) != arg.shape else arg
            for arg, is_input in zip(args, self._is_input, strict=True)
        ]
        if (fitted := self._sizes.fitted(resized)) is None:
            raise CaptureError(
                'strategy="overlap" runs the function on parts of its input, but the function '
                "takes another path at their size. Turn off any tiling of the model's own, or use "
                'strategy="exact".'
            )
        return fitted

    def signature(self, args: Sequence[Any]) -> tuple[Hashable, ...]:
        """Equal for two calls that may share a program."""
        return tuple(
            (arg.shape, arg.stride(), arg.dtype, arg.device)
            if is_input
            else (arg.item() if is_number else arg)
            for arg, is_input, is_number in zip(args, self._is_input, self._numbers, strict=True)
        )

    def capture(
        self, args: Sequence[Any], has_rule: Callable[[OpOverload], bool]
    ) -> tuple[Program, Callable[[Sequence[Tensor]], list[Any]]]:
        """Return the program for ``args``, and a function from its results to Dynamo's.

        A composite op stays whole only if it ``has_rule``. If the call records gradients, the
        program also has all that stops one or defines one.
        """
        recorder = Recorder(has_rule)
        values = [a.item() if n else a for a, n in zip(args, self._numbers, strict=True)]
        with _restoring_modes(), torch.inference_mode(), FakeTensorMode(allow_non_fake_inputs=True):
            for index, is_input in enumerate(self._is_input):
                if is_input:
                    values[index] = _fake_like(args[index])
                    recorder.add_input(self._names[index], values[index])
            inputs = self.tensors(values)
            with recorder:
                returned = list(_Tracer(self.module, recorder, self.trains).run(*values))
            mutated = [i for i, x in enumerate(inputs) if recorder.read(x).op != "placeholder"]
            outputs = [inputs[i] for i in mutated] + [x for x in returned if isinstance(x, Tensor)]
            recorder.graph.output(tuple(map(recorder.read, outputs)))
        recorder.graph.eliminate_dead_code()
        program = Program(
            recorder.graph,
            recorder.constants,
            activations=tuple(not weight for weight in compress(self._weights, self._is_input)),
            mutated=tuple(mutated),
            dim_orders=tuple(map(dim_order, outputs)),
        )
        others = {i: x for i, x in enumerate(returned) if not isinstance(x, Tensor)}

        def restore(results: Sequence[Tensor]) -> list[Any]:
            restored: list[Any] = list(results)
            for index, value in others.items():
                restored.insert(index, value)
            return restored

        return program, restore


class _Tracer(fx.Interpreter):
    """Interprets the graph: the Python that FX generates prints ``(-1) ** x`` as ``-1 ** x``."""

    def __init__(
        self, module: fx.GraphModule, recorder: Recorder, trains: bool, region: str | None = None
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._recorder = recorder
        self._trains = trains
        self._region = {"checkpoint": region} if region else {}

    def run_node(self, n: fx.Node) -> Any:
        self._recorder.source = {key: n.meta[key] for key in SOURCE_KEYS if key in n.meta}
        self._recorder.source |= self._region
        try:
            result = super().run_node(n)
        except DATA_DEPENDENT_ERRORS:
            raise CaptureError(
                f"Cannot plan {describe(n)}: a size or a Python number depends on a tensor's "
                "values. Without fullgraph=True, torch.compile breaks the graph there instead."
            ) from None
        # Dynamo has run the graph under autograd, so its tensors tell where gradients stop.
        is_call = n.op.startswith("call_")
        if (
            self._trains
            and is_call
            and not _needs_grad(n)
            and any(map(_needs_grad, n.all_input_nodes))
        ):
            return tree_map(self._detached, result)
        return result

    def _detached(self, x: Any) -> Any:
        is_continuous = isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        return self._recorder.detached(x) if is_continuous else x

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target == "item" and not isinstance(args[0], Tensor):
            return args[0]
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = target.name() if getattr(target, "namespace", "") == "higher_order" else None
        if name in ("wrap", "tag_activation_checkpoint"):  # These only mark a subgraph.
            region = None if name == "wrap" else str(len(self._recorder.graph.nodes))
            return _Tracer(args[0], self._recorder, self._trains, region).run(*args[1:])
        if name == "autograd_function_apply" and self._trains:
            return self._recorder.keep_whole(target, args, kwargs)
        if target is operator.getitem and isinstance(args[0], Tensor):
            args = _without_scalar_tensors(*args)
        return super().call_function(target, args, kwargs)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _needs_grad(node: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(_example(node)))


def _without_scalar_tensors(x: Tensor, key: Any) -> tuple[Tensor, Any]:
    """``x[key]`` reads the value of an index with no dims. Looking it up first does not."""
    if not isinstance(key, tuple | Tensor):
        return x, key
    items = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        if isinstance(item, Tensor) and item.ndim == 0 and item.dtype != torch.bool:
            from_end = any(other is ... for other in items[:place])
            passed = items[place:] if from_end else items[:place]
            dim = sum(other is not None for other in passed) * (-1 if from_end else 1)
            x, items[place] = x.index_select(dim, item.view(1) % x.shape[dim]), 0
    return x, tuple(items)


def _blank(like: Tensor, shape: Shape) -> Tensor:
    with FakeTensorMode():
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def _fake_like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _restoring_modes() -> ExitStack:
    """A graph may leave autocast or grad mode changed; tracing it must not."""
    stack = ExitStack()
    stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
    stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)
    return stack
