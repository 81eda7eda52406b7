"""Dynamo's graphs of one method, kept for the kinds of call that were made most recently.

Dynamo never drops a graph. But it uses a graph only with the backend that compiled it. So each kind
of call gets a backend of its own, whose graphs go with it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.frontend.backend import compile_graph
from fxvae.options import Options
from fxvae.runtime.cache import Budget, Cache, max_plans
from fxvae.support._torch.dispatch import tree_leaves
from fxvae.support._torch.dynamo import with_own_code
from fxvae.support._torch.eviction import forget_graphs
from fxvae.targets.whole_graph.cache import forget_compiled


class _Backend:
    """``vae_pp`` under another identity. Dynamo holds on to it, so it must not hold the model."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.graphs = 0

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        # With sharded state the option ``output`` applies after the call, which may then break.
        options = self._options
        if options.strategy == "exact" and options.state == "sharded" and options.output != "all":
            return compile_graph(module, inputs, replace(options, output="all"), keeps_results=True)
        return compile_graph(module, inputs, options)

    def reset(self) -> None:
        forget_compiled()


class Trace:
    """The method, compiled for one kind of call. Its graphs last as long as this object."""

    def __init__(self, method: Callable[..., Any], name: str, backend: _Backend) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        self._backend = backend
        self._graphs_at_calls: set[int] = set()
        self.call = self.compile(call, name)
        weakref.finalize(self, forget_graphs, self._backend).atexit = False

    def compile(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return torch.compile(with_own_code(function, name), backend=self._backend, dynamic=False)

    def count_retraces(self) -> int:
        """Note that a call begins, and return how many calls so far made Dynamo trace."""
        self._graphs_at_calls.add(self._backend.graphs)
        return len(self._graphs_at_calls) - 1


class Traces:
    """The most recently used traces of one method, as many as the process keeps plans."""

    def __init__(self, method: Callable[..., Any], name: str, options: Options) -> None:
        self._method, self._name, self._options = method, name, options
        self._traces = Cache[Trace](Budget(keeper=name))

    def of_call(self, arguments: Any) -> Trace:
        key = tuple(map(_kind, tree_leaves(arguments)))
        trace = self._traces.get(key)
        # Dynamo also traces again for what the key leaves out, such as the model's settings.
        if trace is None or trace.count_retraces() > max_plans():
            trace = self._traces.put(key, Trace(self._method, self._name, _Backend(self._options)))
        return trace

    def clear(self) -> None:
        self._traces.clear()


def _kind(argument: Any) -> Hashable:
    """Return a key that differs only for calls that need other graphs. Guards tell the rest."""
    return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else None
