"""Dynamo: what it knows of a graph, its limits and its errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import fx

from fxvae.support._torch import frames

#: Ends the user's own list of dynamic sources while ours follows it. It matches no source.
_RETRACING = ",fxvae_retracing"


def is_weight(placeholder: fx.Node, example: Any) -> bool:
    """Return whether an input of Dynamo's graph is a parameter or a buffer."""
    static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(static) or isinstance(example, torch.nn.Parameter)


def mark_as_weight(placeholder: fx.Node) -> None:
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def unbroken(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that Dynamo traces whole, or else refuses before any of it has run.

    ``fullgraph=True`` would also make it trace what reads a tensor's values.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.error_on_graph_break(True):
            return function(*args, **kwargs)

    return call


def describe_refusal(error: Exception) -> str:
    """Return where and why Dynamo has refused a function that is :func:`unbroken`."""
    return frames.describe_break(str(error), getattr(error, "real_stack", None))


def asks_for_break(frame: FrameType) -> bool:
    """Return whether a frame is one of ``graph_break``, or of a wrapper such as ``disable``'s."""
    if frame.f_code is torch._dynamo.graph_break.__code__:
        return True
    if frame.f_globals is not vars(torch._dynamo.eval_frame) or frame.f_back is None:
        return False
    caller = frame.f_back.f_globals.get("__name__", "")
    is_wrapper = frame.f_code.co_name in ("_fn", "compile_wrapper")
    return is_wrapper and not caller.startswith(("torch._compile", "fxvae."))


def graph_break_reason(module: fx.GraphModule) -> str | None:
    """Return why the graph being compiled is only part of its function, or None if it is all."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason and reason.graph_break:
        return frames.describe_break(str(reason.reason), reason.user_stack)
    # A graph that runs to the end of its frame is still only a part if the frame was called by
    # user code that Dynamo could not trace, which then lies between us and torch.compile.
    return frames.cause_around()


def spare_a_recompile() -> None:
    """Raise Dynamo's recompile limits, past which it would run a function unsplit."""
    frames.raise_recompile_limits()
    frames.watch()


def with_own_code(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Give a closure a code object that no other has, as Dynamo keeps its graphs by those."""
    function.__code__ = function.__code__.replace(co_name=name)
    return function


#: The setting by which a ``mode`` asks for CUDA graphs.
CUDA_GRAPHS = "triton.cudagraphs"


def inductor_modes() -> Mapping[str, Mapping[str, Any]]:
    """Return the settings behind each ``mode`` of ``torch.compile``."""
    from torch._inductor import list_mode_options

    return list_mode_options()


def retrace_with_symbolic_sizes(placeholders: list[fx.Node]) -> None:
    """From inside a backend, have Dynamo start over with these inputs' sizes left symbolic.

    Returns when it is called for the second trace.
    """
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis

    config: Any = torch.compiler.config
    if _RETRACING in config.dynamic_sources:
        config.dynamic_sources = config.dynamic_sources.partition(_RETRACING)[0]
        return
    names = (node.meta["grapharg"].source.name for node in placeholders)
    config.dynamic_sources += ",".join((_RETRACING, *(n() if callable(n) else n for n in names)))
    raise TensorifyScalarRestartAnalysis  # The one restart that Dynamo takes from a backend.


def size_expression(size: Any) -> Any:
    """Return the sympy expression of a symbolic size, or a plain size as it is."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def size_conditions(size: torch.SymInt) -> list[Any]:
    """Return the conditions on sizes that the trace of ``size`` assumed, as sympy expressions."""
    environment = size.node.shape_env
    least = (symbol >= known.lower for symbol, known in environment.var_to_range.items())
    return [*(environment.replace(guard.expr) for guard in environment.guards), *least]


def dynamo_is_compiling() -> bool:
    """Return whether another thread is inside Dynamo, tracing or in a backend."""
    from torch._dynamo.convert_frame import compile_lock

    if is_free := compile_lock.acquire(blocking=False):
        compile_lock.release()
    return not is_free


def dynamo_errors() -> tuple[type[Exception], type[Exception]]:
    """Return Dynamo's errors for a graph break under ``fullgraph``, and for a failed trace."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.TorchDynamoException


class InThisContext:
    """True only inside :func:`as_if_compiling`. Torch has one flag for all threads."""

    is_inside = ContextVar("as if compiling", default=False)

    def __bool__(self) -> bool:
        return self.is_inside.get()


@contextmanager
def as_if_compiling() -> Iterator[None]:
    """Make ``torch.compiler.is_compiling()`` true, by which models avoid kernels of their own."""
    compiler: Any = torch.compiler
    flag, token = InThisContext(), InThisContext.is_inside.set(True)
    if compiler._is_compiling_flag is False:
        compiler._is_compiling_flag = flag
    try:
        yield
    finally:
        InThisContext.is_inside.reset(token)
        if compiler._is_compiling_flag is flag:  # Or else Dynamo has set it since.
            compiler._is_compiling_flag = False


def uncompiled(module: Any) -> Any:
    """Return the module inside ``torch.compile(module)``, or else ``module``."""
    return getattr(module, "_orig_mod", module)
