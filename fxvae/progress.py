"""Tells a listener, such as the command line, which long stage of compilation has begun."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], object] | None] = ContextVar("listener", default=None)


@contextmanager
def listen(callback: Callable[[str], object]) -> Iterator[None]:
    """Call ``callback`` with the name of each stage that begins inside this block."""
    token = _listener.set(callback)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(stage: str) -> None:
    if callback := _listener.get():
        callback(stage)
