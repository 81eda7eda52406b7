"""Gives the calls of all threads one order, and bounds how many may wait."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from fxvae.errors import InputError, QueueFullError

REMOVED = "This handle has been removed. Parallelize the VAE again."


class Queue:
    """Each call runs on its own thread, in turn. At most ``capacity`` wait behind the first.

    A wait for a turn has no timeout, as each step of the calls ahead has its own.
    """

    def __init__(self, capacity: int, timeout: float) -> None:
        self._capacity, self._timeout = capacity, timeout
        self._line: deque[object] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        #: The thread whose turn it is. Its further calls are part of that turn.
        self._holder: threading.Thread | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until all earlier calls have ended, and keep later ones out of the block."""
        if self._holder is threading.current_thread():
            yield
            return
        with self._turn_of(self._enter(object())):
            yield

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        """Queue a call that a new thread makes. The future's callbacks are part of its turn."""
        future: Future[Any] = self._enter(Future())
        future.add_done_callback(lambda done: self._leave(done) if done.cancelled() else None)

        def run() -> None:
            with self._turn_of(future):
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(work())
                    except BaseException as error:
                        future.set_exception(error)

        try:
            threading.Thread(target=run, name="fxvae-request", daemon=False).start()
        except RuntimeError:
            future.cancel()
            raise
        return future

    def close(self) -> None:
        """Take no more calls, and wait for those that have been taken."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            if self._holder is not threading.current_thread():
                self._changed.wait_for(lambda: not self._line)

    def _enter(self, ticket: Any) -> Any:
        # No call ends while this thread has the turn, so then it cannot wait for room.
        timeout = 0 if self._holder is threading.current_thread() else self._timeout
        with self._changed:
            has_room = self._changed.wait_for(lambda: len(self._line) <= self._capacity, timeout)
            if self._is_closed:
                raise InputError(REMOVED)
            if not has_room:
                raise QueueFullError(
                    f"The leader's queue is full: max_queued={self._capacity} requests have waited "
                    f"for timeout={self._timeout:g} s. Send fewer at once, or raise one of the two."
                )
            self._line.append(ticket)
        return ticket

    @contextmanager
    def _turn_of(self, ticket: object) -> Iterator[None]:
        """Wait for a ticket's turn, or until it has been cancelled."""
        try:
            with self._changed:
                self._changed.wait_for(lambda: ticket not in self._line or self._line[0] is ticket)
                if ticket in self._line:
                    self._holder = threading.current_thread()
            yield
        finally:
            self._leave(ticket)

    def _leave(self, ticket: object) -> None:
        with self._changed, suppress(ValueError):
            if self._line and self._line[0] is ticket:
                self._holder = None
            self._line.remove(ticket)
            self._changed.notify_all()
