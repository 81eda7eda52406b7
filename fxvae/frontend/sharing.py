"""Temporary changes to a model that calls from several threads share.

The first call to arrive makes a change, and the last to leave undoes it. No call waits for another
to end: ranks that took a lock in different orders would each wait for the other.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

T = TypeVar("T")


@dataclass
class _Change:
    undo: ExitStack
    result: Any
    users: int = 0


_changes: dict[Hashable, _Change] = {}
#: Held only while a change is made or undone, which involves no other rank.
_lock = threading.RLock()


@contextmanager
def shared(key: Hashable, make: Callable[[ExitStack], T]) -> Iterator[T]:
    """Yield the result of ``make``, which runs only for the first of the users of ``key``.

    ``make`` gets an ``ExitStack`` for its clean-up, which runs when the last user leaves.
    """
    with _lock:
        if key not in _changes:
            with ExitStack() as undo:
                result = make(undo)
                _changes[key] = _Change(undo.pop_all(), result)
        change = _changes[key]
        change.users += 1
    try:
        yield cast(T, change.result)
    finally:
        with _lock:
            change.users -= 1
            if not change.users:
                del _changes[key]
                change.undo.close()


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute of an instance until ``undo`` closes. A value that is set later stays."""
    attributes, absent = vars(owner), object()
    before = attributes.get(name, absent)

    def restore() -> None:
        if attributes.get(name) is not value:
            return
        if before is absent:
            del attributes[name]
        else:
            attributes[name] = before

    attributes[name] = value
    undo.callback(restore)
