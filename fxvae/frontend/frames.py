"""Hands out the frames of a clip as they are finished.

A clip that can be replayed runs one chunk at a time, each as a call of the ranks, with the state
in a cursor. The first call proves the replay and fixes its inputs, and the later ones run no code
of the model's. Any other clip is one ordinary call.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae.frontend.levels import Delivery, Form
from fxvae.frontend.ranks import RealRanks
from fxvae.frontend.replay import Replay
from fxvae.frontend.threads import as_this_thread
from fxvae.ir.metadata import type_of
from fxvae.options import Options
from fxvae.runtime import progress
from fxvae.runtime.chunked import Cursor
from fxvae.runtime.loading import ControlledGroup
from fxvae.runtime.sync.groups import find_group
from fxvae.runtime.sync.meeting import Meeting
from fxvae.support.trees import map_tensors, tensors_in
from fxvae.workers.queue import Queue

Frames = Generator[Tensor, None, None]
_END = object()


class Pieces:
    """A replay that has begun. :meth:`decode` runs its next chunk."""

    def __init__(self, replay: Replay, options: Options, form: Form) -> None:
        self._form, self._result = form, replay.result
        self.options, self.total = options, len(replay.plan.chunks)
        self._plan, self._dim = replay.plan, replay.call.dim
        self.cursor, self._start = Cursor(), 0
        # Between two pieces the caller may write to its arguments, and move or cast its weights.
        given = replay.call.tensors
        self._inputs = [*map(Tensor.clone, given), *map(Tensor.detach, replay.inputs[len(given) :])]
        self.device = tensors_in(replay.result)[0].device
        progress.Progress.current().stop_at(1 / self.total)
        self.first = self.decode()

    def decode(self) -> Delivery:
        chunk, (clip, *others) = self._plan.chunks[self.cursor.chunks], self._inputs
        length = type_of(chunk.program.inputs[0]).shape[self._dim]
        latents = clip.narrow(self._dim, self._start, length).contiguous()
        frames, *_ = self._plan.recorded.function([chunk], [latents, *others], self.cursor)
        self._start += length
        return self._form.deliver(map_tensors(lambda _: frames, self._result))


class PiecewiseRanks(RealRanks):
    """Only begins a replay, and returns its :class:`Pieces` in place of the result."""

    wants_pieces = True

    def __init__(self, form: Form) -> None:
        self._form = form

    def replay(self, replay: Replay, options: Options) -> Any:
        is_one_clip = [x.ndim for x in tensors_in(replay.result)] == [5]
        if is_one_clip and replay.plan.chunks[0].dims == (2,):
            return Pieces(replay, options, self._form)
        return super().replay(replay, options)


def frames_of(
    call: Callable[[], Any],
    form: Form,
    resuming: Callable[[], AbstractContextManager[object]],
    queue: Queue,
) -> Frames:
    """Make the ``call``, and yield its frames. ``resuming`` sets up a replay's later pieces."""
    result = _without_gradients(call)
    if isinstance(result, Pieces):
        yield from _in_pieces(result, resuming, queue)
    elif isinstance(result, Iterator):  # The method makes pieces of its own.
        while (item := _without_gradients(partial(next, result, _END))) is not _END:
            yield form.deliver(form(item)).wait()
    else:
        yield form.deliver(result).wait()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _without_gradients(work: Callable[[], Any]) -> Any:
    with torch.no_grad():
        return work()


def _in_pieces(
    pieces: Pieces, resuming: Callable[[], AbstractContextManager[object]], queue: Queue
) -> Frames:
    """Yield each piece, and have the next one decoded meanwhile where that is possible.

    Listeners hear of a piece from this thread, once its frames are on the host.
    """
    group, listeners = find_group(pieces.options.group), progress.listeners.get()
    meeting = Meeting(group, pieces.options.timeout)

    def decode() -> Delivery:
        with progress.setting(progress.listeners, ()), resuming(), queue.turn():
            meeting.attend(str(pieces.cursor.identity))
            return pieces.decode()

    is_cpu = pieces.device.type == "cpu"
    work = as_this_thread(partial(_without_gradients, decode), None if is_cpu else pieces.device)
    # A call on an accelerator only launches, unless it waits for workers. Any other needs a thread,
    # which peers cannot have: its collectives would race with those of the caller's loop.
    has_thread = isinstance(group, ControlledGroup) or (is_cpu and group.size == 1)
    copy, ahead = pieces.first, None
    try:
        for done in range(1, pieces.total + 1):
            is_last, launched = done == pieces.total, None
            if not (is_last or has_thread or is_cpu):
                launched = work()
            frames = copy.wait()
            for listener in listeners if done > 1 else ():
                listener(done / pieces.total)
            if has_thread and not is_last:
                ahead = queue.submit(work)
            yield frames
            if not is_last:
                copy = launched or _result_of(ahead, work)
    finally:
        if ahead:
            ahead.cancel()
        if pieces.cursor.identity:
            meeting.decline(pieces.cursor.identity)


def _result_of(ahead: Future[Delivery] | None, work: Callable[[], Delivery]) -> Delivery:
    """Wait for work that has begun, or else do it here: this thread may have the queue's turn."""
    return work() if ahead is None or ahead.cancel() else ahead.result()
