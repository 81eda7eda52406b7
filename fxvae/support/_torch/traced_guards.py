"""Asks whether the guards of one of Dynamo's traces hold, without running its graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxvae.support._torch.dynamo import dynamo_errors, with_own_code
from fxvae.support._torch.guards import add_missing_guards


class _Reached(Exception):
    """Leaves a compiled function at its graph, before it has any effect. It has the inputs."""


class TracedGuards:
    """The guards of one whole trace of a function. Nothing is compiled, and nothing ever runs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            # Where the guards fail, Python runs this as it is written.
            return function(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else None

        self._call = with_own_code(call, "guarded")
        self._cached = torch._dynamo.run(self._call)
        self.backend = _Backend()

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Trace the function, and return whether guards and inputs cover all that it reads."""
        compiled = torch.compile(self._call, backend=self.backend, fullgraph=True, dynamic=False)
        try:
            with warnings.catch_warnings(action="ignore"):  # Of a graph that never runs.
                compiled(*args, **kwargs)
        except _Reached:
            return not self.backend.reads_values
        except dynamo_errors():
            pass
        return False

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any] | None:
        """Return the inputs that the graph would get for a call. None if a guard fails."""
        try:
            self._cached(*args, **kwargs)
        except _Reached as reached:
            return reached.args
        return None


class _Backend:
    """Dynamo holds on to this, so it must not hold the model."""

    reads_values = False

    def __call__(self, module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        add_missing_guards(module)
        self.reads_values = any(node.target in ("item", "tolist") for node in module.graph.nodes)
        return _leave


def _leave(*inputs: Any) -> None:
    raise _Reached(*inputs)
