"""What Dynamo does with the Python frames of a call that fxvae compiles.

A backend hears only of graphs that have ops. It is not told of a break before a frame's first op,
of a frame that Dynamo gives up, or of the end of the call. Dynamo's callbacks and the stack tell.
"""

from __future__ import annotations

import inspect
import logging
import re
import sys
import sysconfig
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

import torch

from fxvae.support._torch import explaining_missing_names

with explaining_missing_names():
    from torch._dynamo import convert_frame, eval_frame, exc, utils
    from torch._dynamo.callback import callback_handler

#: Each is called with the cause, when Dynamo leaves code out of a graph.
listeners: list[Callable[[str], None]] = []

#: Why a function is not one graph, by its file, name and line. Dynamo's rewritten code keeps those.
_causes: dict[tuple[str, str, int], str] = {}
#: For each ``torch.compile`` that has reached its limit of recompiles, where it did.
_exhausted: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
#: Dynamo's tallies of breaks, refusals and compiled frames, as the current frame began.
_before: tuple[int, Counter[str], int] = 0, Counter(), 0

_PLUMBING = tuple(f"{path}/" for path in (torch.__path__[0], PurePath(__file__).parents[2]))


@explaining_missing_names()
def watch() -> None:
    """Follow the frames that Dynamo compiles for fxvae, until ``torch.compiler.reset()``."""
    if _on_start not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_on_start)
        callback_handler.register_end_callback(_on_end)
        logging.getLogger(convert_frame.__name__).addFilter(_on_log)
        _note_tallies()  # A backend starts this in the middle of a frame.


def raise_recompile_limits() -> None:
    config: Any = torch._dynamo.config
    for name in ("recompile_limit", "accumulated_recompile_limit"):
        # An assignment holds for this thread alone; the default reaches a server's other threads.
        limit = getattr(config, name) + 1
        config._config[name].default += 1
        if getattr(config, name) < limit:
            setattr(config, name, limit)


def describe_break(reason: str, stack: Sequence[traceback.FrameSummary] | None) -> str:
    """Shorten Dynamo's account of a graph break, as to ``Dynamo cannot trace print (a.py:8)``."""
    explained = re.search(r"Explanation: (?!Dynamo does not support this\.)(.+)", reason)
    text = explained[1] if explained else reason.strip().partition("\n")[0]
    sentence = text.replace(".` ", "`. ").split(". ")[0]
    sentence = re.sub(r" at 0x\w+| in file `.*?`", "", sentence).rstrip(". ")
    # After a break Dynamo compiles a library's function by itself, and knows none of its callers.
    lines = ((frame, frame.f_lineno) for frame in reversed(_callers()))
    place = user_place([*traceback.StackSummary.extract(lines, lookup_lines=False), *(stack or ())])
    return f"{sentence} ({place})" if place else sentence


def _callers() -> list[FrameType]:
    """Return the frames between ``torch.compile`` and what Dynamo is compiling, innermost first."""
    callers: list[FrameType] = []
    for frame in _stack():
        package = frame.f_globals.get("__name__", "")
        if _is_compiled_call(frame):
            return callers
        if package == convert_frame.__name__:
            callers.clear()  # All so far was Dynamo calling the backend.
        elif not package.startswith("torch."):
            callers.append(frame)
    return []


def cause_around() -> str | None:
    """Return why the frame that Dynamo is compiling is called from outside a graph, if it is."""
    callers = _callers()
    callers = [frame for frame in callers if _is_models(frame.f_code.co_filename)] or callers
    for code in (frame.f_code for frame in callers):
        if code.co_flags & inspect.CO_GENERATOR:
            return f"{code.co_name}() is a generator ({_start_of(code)})"
        if cause := _causes.get(_key(code)):
            return cause
    if not callers:
        return None
    code = callers[0].f_code
    return f"part of {_name(code)}() runs outside the graph ({_start_of(code)})"


def after_compiled_call(action: Callable[[bool], None]) -> None:
    """Call ``action(succeeded)`` as the compiled function that is running ends."""
    frame = next(filter(_is_compiled_call, _stack()))

    def cleanup() -> None:
        passing = sys.exc_info()[2]
        action(passing is None or not _is_compiled_call(passing.tb_frame))

    frame.f_locals["cleanups"].append(cleanup)


def compiled_function() -> str | None:
    """Return the name of the compiled function that is running, if one is."""
    frame = next(filter(_is_compiled_call, _stack()), None)
    if frame is None:
        return None
    function = inspect.unwrap(frame.f_locals["fn"])
    name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    return f"The lambda at {_start_of(function.__code__)}" if name == "<lambda>" else name


def exhausted_limit() -> str | None:
    """Return where the running compiled function reached its recompile limit, if it did."""
    frame = next(filter(_is_compiled_call, _stack()), None) if _exhausted else None
    return _exhausted.get(frame.f_locals["self"]) if frame else None


def refused_generators() -> int:
    """Count the generator functions that were given to ``torch.compile``, which skips them."""
    references = list(eval_frame.always_optimize_code_objects.refs.values())
    given = (reference() for reference in references)
    if not any(code and code.co_flags & inspect.CO_GENERATOR for code in given):
        return 0
    refusals = utils.counters["unimplemented"].copy()
    return sum(count for reason, count in refusals.items() if "to trace generator" in reason)


def _on_start(_: object) -> None:
    if _frame_of_ours():
        # A frame counts towards the limit even if its graph is empty, and the backend never called.
        raise_recompile_limits()
        _note_tallies()


def _note_tallies() -> None:
    global _before
    refusals = utils.counters["unimplemented"].copy()
    _before = len(utils.graph_break_reasons), refusals, len(convert_frame.output_codes.seen)


def _on_end(_: object) -> None:
    if not (code := _frame_of_ours()):
        return
    breaks, refusals, compiled = _before
    error = sys.exception()
    if len(convert_frame.output_codes.seen) > compiled:
        reasons = utils.graph_break_reasons[breaks:][-1:]
        if not reasons or not user_place(reasons[0].user_stack or ()):
            return
        cause = describe_break(reasons[0].reason, reasons[0].user_stack)
    elif code.co_filename.startswith(_PLUMBING):
        return
    elif isinstance(error, exc.Unsupported):
        first = error.__cause__ if isinstance(error.__cause__, exc.Unsupported) else error
        cause = _skipped(code, describe_break(first.msg, first.real_stack))
    elif error is None and (new := utils.counters["unimplemented"] - refusals):
        cause = _skipped(code, describe_break(next(iter(new)), None))  # Torch 2.10 raises none.
    else:
        return
    _causes[_key(code)] = cause
    _tell(cause)


def _on_log(record: logging.LogRecord) -> bool:
    """Notice a frame past the recompile limit. Dynamo logs it, but runs no callback."""
    if str(record.msg).startswith("torch._dynamo hit config") and (code := _frame_of_ours()):
        cause = f"{_name(code)}() reached Dynamo's limit of recompiles ({_start_of(code)})"
        if frame := next(filter(_is_compiled_call, _stack()), None):
            _exhausted[frame.f_locals["self"]] = cause
        _tell(cause)
    return True


def _tell(cause: str) -> None:
    for listener in listeners:
        listener(cause)


def _frame_of_ours() -> CodeType | None:
    """Return the code that Dynamo is compiling, if the backend is fxvae's."""
    frames = (frame for frame in _stack() if frame.f_code is convert_frame._compile.__code__)
    if (frame := next(frames, None)) is None:
        return None
    backend = frame.f_locals["compiler_fn"]
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    backend = getattr(backend, "compiler_fn", backend)
    is_ours = str(getattr(backend, "__module__", "")).startswith("fxvae.")
    return frame.f_locals["code"] if is_ours else None


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_compiled_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and (
        frame.f_globals.get("__name__") == eval_frame.__name__
    )


def _skipped(code: CodeType, cause: str) -> str:
    if not _is_models(code.co_filename):
        return cause
    return f"{cause}, for which Dynamo skips {_name(code)}() from {_start_of(code)} on"


def user_place(stack: Sequence[traceback.FrameSummary]) -> str:
    """Return the innermost line of the model's code, or else of a library other than torch."""
    outside = [frame for frame in reversed(stack) if not _is_plumbing(frame.filename)]
    if not outside:
        return ""
    frame = next((frame for frame in outside if _is_models(frame.filename)), outside[0])
    return f"{PurePath(frame.filename).name}:{frame.lineno}"


def _is_plumbing(file: str) -> bool:
    """Whether a file belongs to torch, fxvae or the standard library."""
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return file.startswith(_PLUMBING) or (is_standard and "-packages" not in file)


def _is_models(file: str) -> bool:
    """Whether a file is the user's own, or else defines layers, as a model in diffusers does."""
    if _is_plumbing(file):
        return False
    if "-packages" not in file:
        return True
    pending: list[type] = [torch.nn.Module]
    while pending:
        kind = pending.pop()
        if getattr(sys.modules.get(kind.__module__), "__file__", None) == file:
            return True
        pending += type.__subclasses__(kind)
    return False


def _name(code: CodeType) -> str:
    """Return a function's name, also for the frame that resumes it after a graph break."""
    return re.sub(r"torch_dynamo_resume_in_(.+)_at_\d+", r"\1", code.co_name)


def _start_of(code: CodeType) -> str:
    return f"{PurePath(code.co_filename).name}:{code.co_firstlineno}"


def _key(code: CodeType) -> tuple[str, str, int]:
    return code.co_filename, code.co_name, code.co_firstlineno
