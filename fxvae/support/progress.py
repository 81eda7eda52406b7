"""Tells a listener, such as the command line, which long stage of compilation has begun."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: Seconds between two lines in the log.
_LOG_INTERVAL = 30.0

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


@contextmanager
def logged() -> Iterator[None]:
    """Log the stage of a long block at intervals, unless there is a listener."""
    if _listener.get():
        yield
        return
    stages, start, ended = ["tracing"], time.monotonic(), threading.Event()

    def watch() -> None:
        while not ended.wait(_LOG_INTERVAL):
            logging.getLogger("fxvae").warning(
                "fxvae is %s, %.0f s into this new shape.", stages[-1], time.monotonic() - start
            )

    threading.Thread(target=watch, name="fxvae-progress", daemon=True).start()
    try:
        with listen(stages.append):
            yield
    finally:
        ended.set()
