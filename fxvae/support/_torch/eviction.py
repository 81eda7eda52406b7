"""Drops graphs from Dynamo's caches, which by themselves only grow."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from fxvae.support._torch import explaining_missing_names

with explaining_missing_names():
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
    from torch._dynamo import convert_frame, eval_frame, utils
    from torch._dynamo.guards import CheckFunctionManager, DeletedGuardManagerWrapper


def forget_graphs(backend: Callable[..., Any]) -> None:
    """Drop all that ``torch.compile`` has traced for a backend. None of it may be running."""

    def is_its(wrapper: Any) -> bool:
        return getattr(wrapper, "compiler_fn", None) is backend

    codes = filter(None, [reference() for reference in convert_frame.input_codes.seen])
    entries = [e for code in codes for e in _debug_get_cache_entry_list(code) if is_its(e.backend)]
    guards = {id(entry.guard_manager) for entry in entries}
    _detach_finalizers(guards)
    for entry in entries:
        _drop(entry)
    for key, wrapper in list(eval_frame.cached_backends.items()):
        if is_its(wrapper):
            eval_frame.cached_backends.pop(key, None)


def _drop(entry: Any) -> None:
    # The graph is a global of the traced function's module, until the code that calls it dies.
    # Code that ends in a graph break never does.
    if entry.code in utils.CleanupManager.instance:
        utils.CleanupManager.instance._remove_id(id(entry.code))
    # Dynamo does this itself when a guarded object dies.
    entry.guard_manager.extra_state.invalidate(entry, DeletedGuardManagerWrapper("evicted"))


def _detach_finalizers(guards: set[int]) -> None:
    """Unhook guards from the objects they watch, which would keep them alive for ever."""
    for finalizer, pending in weakref.finalize._registry.copy().items():  # type: ignore[attr-defined]
        owner = getattr(getattr(pending.func, "func", None), "__self__", None)
        if type(owner) is CheckFunctionManager and id(vars(owner).get("guard_manager")) in guards:
            finalizer.detach()
