"""The leader's queue, which gives the calls of all threads one order.

One thread of its own runs them. A caller only waits for a future, so Ctrl-C never interrupts the
ranks in the middle of a call.
"""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from fxvae.errors import GroupError, InputError, QueueFullError
from fxvae.support.trees import tensors_in
from fxvae.workers.leader import Leader
from fxvae.workers.modes import modes_of_thread
from fxvae.workers.part import Action, Returned


class Requests:
    """At most ``capacity`` requests wait behind the one that runs."""

    def __init__(self, leader: Leader, capacity: int, timeout: float) -> None:
        self._leader, self._capacity, self._timeout = leader, capacity, timeout
        self._room = threading.Semaphore(capacity + 1)
        self._is_runner = threading.local()
        mark = partial(setattr, self._is_runner, "value", True)
        self._runner = ThreadPoolExecutor(1, "fxvae-leader", mark)
        self._process = os.getpid()

    def submit(
        self,
        action: Action,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        finish: Callable[[Returned], Any] = lambda returned: returned.value,
    ) -> Future[Any]:
        """Queue a request, whose future gives what ``finish`` makes of the ranks' answer."""
        if os.getpid() != self._process:
            raise GroupError("This process is a fork of the leader, and has none of its ranks.")
        work = [self._bound(action, args, kwargs or {}, finish)]
        # A callback of a future runs on the queue's thread, which cannot wait for room.
        if not self._room.acquire(timeout=0 if self._is_on_runner else self._timeout):
            raise QueueFullError(
                f"The leader's queue is full: max_queued={self._capacity} requests have waited for "
                f"timeout={self._timeout:g} s. Send fewer at once, or raise one of the two."
            )

        def release(_: object) -> None:
            work.clear()  # A request that is cancelled lets go of its tensors at once.
            self._room.release()

        try:
            future = self._runner.submit(lambda: work[0]())
        except RuntimeError:
            self._room.release()
            raise InputError("This handle has been removed. Parallelize the VAE again.") from None
        future.add_done_callback(release)
        return future

    def call(
        self,
        action: Action,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        finish: Callable[[Returned], Any] = lambda returned: returned.value,
        on_abandoned: Callable[[], None] = lambda: None,
    ) -> Any:
        """Like :meth:`submit`, but wait. Each step of the requests ahead has its own timeout.

        ``on_abandoned`` is called if the wait is interrupted, as by Ctrl-C, after the ranks began.
        """
        if self._is_on_runner:
            return self._bound(action, args, kwargs or {}, finish)()
        future = self.submit(action, args, kwargs, finish)
        try:
            return future.result()
        except BaseException as error:
            if not future.cancel() and not (future.done() and future.exception() is error):
                on_abandoned()
            raise
        finally:
            del future  # Its error refers to this frame, and so would keep the tensors in a cycle.

    def drop(self, number: int) -> None:
        """Let the ranks free a stream or a generator, with the next request."""
        self._leader.dropped.append(number)

    def close(self) -> None:
        """Finish the requests that have been accepted, and then dismiss the followers."""
        if self._is_on_runner:
            self._runner.submit(self._leader.close)
            self._runner.shutdown(wait=False)
        else:
            self._runner.shutdown()
            self._leader.close()

    @property
    def _is_on_runner(self) -> bool:
        return hasattr(self._is_runner, "value")

    def _bound(
        self,
        action: Action,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        finish: Callable[[Returned], Any],
    ) -> Callable[[], Any]:
        """Return a function that runs the request as this thread would."""
        modes, stream = modes_of_thread(), _current_stream(args, kwargs)

        def run() -> Any:
            with stream:
                return finish(self._leader.run(action, args, kwargs, modes))

        return partial(contextvars.copy_context().run, run)


def _current_stream(args: Sequence[Any], kwargs: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Return the accelerator's stream on which this thread has computed the arguments."""
    devices = (x.device for x in tensors_in((args, kwargs)) if not (x.is_cpu or x.is_meta))
    device = next(devices, None)
    return nullcontext() if device is None else torch.accelerator.current_stream(device.index)
