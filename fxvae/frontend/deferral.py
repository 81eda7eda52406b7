"""Makes one graph of a call whose graph breaks are harmless, such as a log line or a progress bar.

A break is harmless if the code at it needs no tensor's values and keeps no tensor. Then the model's
Python can run first, on blanks, and its ops afterwards. That Python is the call's own, and what it
writes stands. If a break turns out not to be harmless, its writes are undone, so that Dynamo can
make the call from the start.
"""

from __future__ import annotations

import contextvars
import dis
import gc
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fxvae.capture.deferred import DeferredCall, NotDeferrable
from fxvae.capture.dry_run import Blank
from fxvae.capture.trace import DynamoGraph
from fxvae.frontend.clip_call import is_plain_argument
from fxvae.frontend.derivatives import records_gradients
from fxvae.frontend.models import models_of
from fxvae.frontend.snapshot import Globals, Snapshot, is_library_module
from fxvae.runtime.cache import Budget, Cache
from fxvae.support._torch.dispatch import tree_leaves, without_autocast
from fxvae.support._torch.dynamo import asks_for_break
from fxvae.support._torch.modes import without_function_modes
from fxvae.support._torch.modules import CALL_WITH_HOOKS, parameters_of
from fxvae.support.trees import leaves, map_tensors, tensors_in

Function = Callable[..., list[Any]]

#: The code that wants values.
_READERS = frozenset(map(id, (CALL_WITH_HOOKS, Blank.__repr__.__code__, Blank.data_ptr.__code__)))
#: A run on blanks would answer these otherwise than eager.
_QUESTIONS = frozenset(("untyped_storage", "is_inference", "is_inference_mode_enabled"))
#: These packages hand what they are given to a reader that cannot be called back.
_MESSENGERS = frozenset(
    ("asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading")
)
#: Code that names one of these may assign any attribute.
_ASSIGNERS = frozenset(
    ("setattr", "vars", "globals", "__dict__", "register_buffer", "train", "eval")
)


class Deferrer:
    """Defers the calls of one ``method`` of ``owner``, and keeps their graphs."""

    def __init__(
        self, method: Callable[..., Any], owner: Any, compile_: Callable[[DynamoGraph], Function]
    ) -> None:
        self._method, self._owner, self._compile = method, owner, compile_
        self._functions = Cache[Function](Budget())

    def defer(
        self, modules: Sequence[nn.Module], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[], Any] | None:
        """Run a call's Python, and return what runs its ops. None if the two cannot be parted."""
        call, context = DeferredCall(models_of(self._owner)), contextvars.copy_context()
        snapshots = [Snapshot((self._owner, self._method), set(map(id, modules)))]
        codes: dict[int, CodeType] = {}
        try:
            with _watching(call, snapshots, codes):
                context.run(call.run, self._method, args, kwargs)
            if records_gradients(call.weights) or _keeps_blanks(call, snapshots):
                call.refuse()
        except BaseException as error:
            _undo(snapshots, codes.values())
            if isinstance(error, Exception | NotDeferrable):
                return None
            raise
        for variable, value in context.items():
            if variable.get(context) is not value:
                variable.set(value)
        return partial(self._run, call)

    def clear(self) -> None:
        self._functions.clear()

    def _run(self, call: DeferredCall) -> Any:
        def compiled() -> Function:
            return self._compile(DynamoGraph(call.graph(), call.inputs, is_deferred=True))

        # The ops that these modes call for are in the graph.
        with without_autocast(), without_function_modes():
            outputs = self._functions.made(call.key, compiled)(*call.inputs)
        values = dict(zip(map(id, call.outputs), outputs, strict=True))
        return map_tensors(lambda x: values.get(id(x), x), call.result)


def is_worth_trying(
    modules: Sequence[nn.Module], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether a call might be deferred, as far as that shows without running the model's code."""
    given = tree_leaves((args, kwargs))
    trains = records_gradients([*leaves(given, Tensor), *parameters_of(modules)])
    return not trains and all(map(is_plain_argument, given))


@contextmanager
def _watching(
    call: DeferredCall, snapshots: list[Snapshot], codes: dict[int, CodeType]
) -> Iterator[None]:
    """Stop the model before a step that could not be undone.

    Its code is added to ``codes`` before it runs, and the globals of that to ``snapshots``.
    """

    def watch(frame: FrameType, event: str, callee: Any) -> None:
        if call.is_answering:
            return
        if event == "c_call":
            owner, name = getattr(callee, "__self__", None), callee.__name__
            # A draw that is deferred would come after the next seed.
            if isinstance(owner, torch.Generator | SimpleQueue):
                call.refuse()
            if name in _QUESTIONS and (isinstance(owner, Blank) or id(frame.f_code) in codes):
                call.refuse()
        elif event == "call":
            code, module = frame.f_code, frame.f_globals.get("__name__", "")
            if id(code) in _READERS or asks_for_break(frame):
                call.refuse()
            if module.partition(".")[0] in _MESSENGERS and leaves(dict(frame.f_locals), Blank):
                call.refuse()
            if id(code) not in codes and not is_library_module(module):
                codes[id(code)] = code
                snapshots.append(Snapshot(Globals(frame.f_globals, code.co_names)))

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before)


def _keeps_blanks(call: DeferredCall, snapshots: Sequence[Snapshot]) -> bool:
    """Whether the model has stored a blank. One in a cache or in garbage does not count."""
    if call.has_kept_blanks:
        _clear_caches(snapshots)
    for generation in range(3):
        if call.has_kept_blanks:
            gc.collect(generation)
    return call.has_kept_blanks


def _undo(snapshots: Sequence[Snapshot], codes: Collection[CodeType]) -> None:
    """Put back what has changed. An attribute that this code never assigns is another thread's."""
    steps = (step for code in codes for step in dis.get_instructions(code))
    assigned = {step.argval for step in steps if step.opname.startswith(("STORE_", "DELETE_"))}
    assigns_any = any(not _ASSIGNERS.isdisjoint(code.co_names) for code in codes)
    _clear_caches(snapshots)
    for change in (each for snapshot in snapshots[::-1] for each in snapshot.changes()[::-1]):
        is_attribute = isinstance(change.before.holder, nn.Module | Globals | ModuleType)
        if not is_attribute or assigns_any or change.name in assigned:
            change.before.put_back(change.name)


def _clear_caches(snapshots: Sequence[Snapshot]) -> None:
    for cache in (cache for each in snapshots for cache in each.caches):
        if any(isinstance(x, Blank) for x in tensors_in(gc.get_referents(cache))):
            cache.cache_clear()
