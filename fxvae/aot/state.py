"""Refuses a function that keeps state for a later call, which an artifact would drop.

Where Dynamo traces the function whole, ``support/_torch/assignments.py`` finds that state. Any
other function, and a long clip, runs in a sandbox.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from fxvae.aot.owners import function_name
from fxvae.capture.direct import Recording, record
from fxvae.capture.dry_run import dry_run
from fxvae.chunking.chunks import NotCausal
from fxvae.errors import CaptureError
from fxvae.frontend.replay import Replay
from fxvae.frontend.sandbox import Sandbox, Stateful
from fxvae.ir.digest import program_digest
from fxvae.partition.registry import has_rule
from fxvae.support._torch.dispatch import tree_flatten

_UNNAMED = "whatever makes its second call differ"


def check_stateless(fn: Callable[..., Any], state: Sequence[object]) -> None:
    """Raise if a function keeps anything, given the names under which it does."""
    if state:
        raise CaptureError(
            f"Cannot export {function_name(fn)}: it assigns state ({state[0]}), which an artifact "
            "cannot keep between calls. Pass the state in and return it, clear it before "
            "returning, or update a buffer in place. If only a first call assigns it, as to fill a "
            "cache, make that call before the export."
        )


def state_of_replay(replay: Replay) -> list[str]:
    """Name the state of a replayed call. That can only be a new attribute that the next reads."""
    args, kwargs = replay.call.with_frames(replay.call.frames)

    def repeats(copy: Callable[..., Any]) -> bool:
        return dry_run(copy, args, kwargs).key == dry_run(copy, args, kwargs).key

    return [] if replay.sandbox.run(repeats)[0] else [_UNNAMED]


def record_with_state(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    models: Sequence[nn.Module],
) -> tuple[Recording | None, list[object]]:
    """Record a call without Dynamo, and name its state. With any, there may be no recording."""
    sandbox, state = Sandbox(fn, models), list[object]()
    try:  # Only a dry run finds and undoes the writes to globals.
        may_differ = bool(sandbox.dry_run(args, kwargs).additions)
    except Stateful as error:
        return None, [error.name]
    except NotCausal:  # Such as for a hook. A recording takes that, and has its own errors.
        may_differ = True

    def call(copy: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, _ = tree_flatten((args, kwargs))
        result = copy(*args, **kwargs)
        if list(map(id, before)) != list(map(id, tree_flatten((args, kwargs))[0])):
            state.append("an argument")
        return result

    def once(copy: Callable[..., Any]) -> Recording:
        return record(partial(call, copy), args, kwargs, has_rule, models)

    def repeats(copy: Callable[..., Any]) -> bool:
        return program_digest(once(copy).program) == program_digest(once(copy).program)

    recording, kept = sandbox.run(once)
    state += kept
    # A new attribute is harmless, unless the next call asks for it.
    if may_differ and not state and not sandbox.run(repeats)[0]:
        state.append(_UNNAMED)
    return recording, state
