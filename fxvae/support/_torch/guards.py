"""Dynamo's guards: those that it leaves out, and a way to ask whether those of a trace hold."""

from __future__ import annotations

import builtins
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx

from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dynamo import dynamo_errors, with_own_code
from fxvae.support._torch.modules import global_hooks

with explaining_missing_names():
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

_METHODS = (FunctionType, property, staticmethod, classmethod)


def guard_hooks_and_methods() -> None:
    """From inside a backend, have Dynamo trace again after a first hook, or a patch of a class.

    By itself it assumes that a module with no hooks gets none, that classes keep their methods, and
    that no new global variable hides a builtin.
    """
    output = InstructionTranslator.current_tx().output
    skipped = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    hooks = [each.originating_source for each in output.guards if each.create_fn is skipped]
    install_guard(*(source.make_guard(GuardBuilder.SEQUENCE_LENGTH) for source in hooks))

    kinds = {base for value in output.side_effects.keepalive for base in type(value).__mro__}
    codes, known_hooks = output.tracing_context.traced_code, list(map(list, global_hooks()))
    _guard(lambda: list(map(list, global_hooks())) == known_hooks, "a global hook has changed")
    _guard(_same_methods(k for k in kinds if k.__module__ != "builtins"), "a class was patched")
    _guard(_same_builtins(codes, kinds, output.global_scope), "a global variable hides a builtin")


def _guard(holds: Callable[[], bool], failure: str) -> None:
    def build(builder: Any, _: object) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds()"], [failure], {"holds": holds})

    install_guard(GlobalStateSource().make_guard(build))


def _same_methods(kinds: Iterable[type]) -> Callable[[], bool]:
    """Return a test of whether the classes still have the methods, and the code, that they have."""
    known = []
    for kind in kinds:
        members = {name: inspect.getattr_static(kind, name, None) for name in dir(kind)}
        paths = [name for name, member in members.items() if isinstance(member, _METHODS)]
        paths += [f"{name}.__code__" for name in paths if type(members[name]) is FunctionType]
        if paths:
            known.append((kind, (get := attrgetter(*paths)), get(kind)))

    def is_same() -> bool:
        try:
            return all(get(kind) == methods for kind, get, methods in known)
        except AttributeError:
            return False

    return is_same


def _same_builtins(
    traced: Iterable[CodeType], kinds: Iterable[type], own_scope: dict[str, Any]
) -> Callable[[], bool]:
    """Return a test of whether the builtins that were traced are still hidden by no global."""
    used: dict[str, set[str]] = {}
    for code in traced:
        used.setdefault(code.co_filename, set()).update(vars(builtins).keys() & code.co_names)
    members = (member for kind in kinds for member in vars(kind).values())
    scopes = {f.__code__.co_filename: f.__globals__ for f in members if type(f) is FunctionType}
    # Dynamo imports the module of each function that it inlines.
    modules = (vars(each) for each in own_scope.values() if type(each) is ModuleType)
    scopes |= {each.get("__file__", ""): each for each in (*modules, own_scope)}
    free = [(scopes[f].keys(), used[f] - scopes[f].keys()) for f in used.keys() & scopes.keys()]
    return lambda: all(names.isdisjoint(wanted) for names, wanted in free)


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
        guard_hooks_and_methods()
        self.reads_values = any(node.target in ("item", "tolist") for node in module.graph.nodes)
        return _leave


def _leave(*inputs: Any) -> None:
    raise _Reached(*inputs)
