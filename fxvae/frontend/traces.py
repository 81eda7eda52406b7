"""Dynamo's graphs of one method, kept for the kinds of call that were made most recently.

Dynamo never drops a graph. But it uses a graph only with the backend that compiled it. So each kind
of call gets a backend of its own, whose graphs go with it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from fxvae.frontend.backend import Backend
from fxvae.runtime.cache import Budget, Cache, max_plans
from fxvae.support._torch.dispatch import tree_leaves
from fxvae.support._torch.dynamo import unbroken, with_own_code
from fxvae.support._torch.eviction import forget_graphs


class Trace:
    """The method, compiled for one kind of call. Its graphs last as long as this object."""

    def __init__(self, method: Callable[..., Any], name: str, backend: Backend) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        self._backend = backend
        self._graphs_at_calls: set[int] = set()
        #: Both call the method. The second raises if that takes more than one graph.
        self.call, self.call_unbroken = (
            self.compile(call, name),
            self.compile(unbroken(method), name),
        )
        #: Why it does take more, once a call has shown that.
        self.first_break: str | None = None
        #: Whether such a call may be deferred, as far as is known.
        self.defers = True
        weakref.finalize(self, forget_graphs, self._backend).atexit = False

    def compile(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        return self._backend.ranks.traced(with_own_code(function, name), self._backend)

    def count_retraces(self) -> int:
        """Note that a call begins, and return how many calls so far made Dynamo trace."""
        self._graphs_at_calls.add(self._backend.graphs)
        return len(self._graphs_at_calls) - 1


class Traces:
    """The most recently used traces of one method, as many as the process keeps plans."""

    def __init__(
        self, method: Callable[..., Any], name: str, new_backend: Callable[[], Backend]
    ) -> None:
        self._method, self._name, self._new_backend = method, name, new_backend
        self._traces = Cache[Trace](Budget(keeper=name))

    def of_call(self, arguments: Any) -> Trace:
        key = tuple(map(_kind, tree_leaves(arguments)))
        trace = self._traces.get(key)
        # Dynamo also traces again for what the key leaves out, such as the model's settings.
        if trace is None or trace.count_retraces() > max_plans():
            trace = self._traces.put(key, Trace(self._method, self._name, self._new_backend()))
        return trace

    def clear(self) -> None:
        self._traces.clear()


def _kind(argument: Any) -> Hashable:
    """Return a key that differs only for calls that need other graphs. Guards tell the rest."""
    return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else None
