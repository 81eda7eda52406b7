"""How the ranks of a call stay together: all of them return, or all of them raise.

    with meet(team, timeout) as meeting:    # What one rank raises in here is raised on all.
        meeting.agree({"the shape of the input": "float32[1, 4, 64, 64]"})
        run = compile_it()
        meeting.agree({"the plan": plan_digest(plan)})
        with meeting.collectives(device, schedule):
            return run(x)

All ranks must take the same steps, and ``collectives`` must directly follow one of the others.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fxvae.errors import (
    GroupError,
    MemoryLimitError,
    MismatchError,
    MissingRankError,
    RankFailedError,
)
from fxvae.ir.digest import digest
from fxvae.runtime.sync import recovery
from fxvae.runtime.sync.call_order import Traffic, order_advice
from fxvae.runtime.sync.store_exchange import Epoch, StoreAllGather
from fxvae.support.group_info import GroupInfo
from fxvae.support.messages import listed

#: What ranks must have in common, as ``{"the option grid": "2×2"}``.
Facts = Mapping[str, str]

#: Seconds to wait, once a connection is lost, to learn which ranks are still there.
_ROLL_CALL = 1.0
_MOST_DIFFERENCES = 4
_LONGEST_FAILURE = 2000
_NO_RESULT = "So this call has no result on any rank."
_NEW_GROUP = "The process group has lost its connections: make a new one, or restart the job."


class RankOutOfMemoryError(RankFailedError, torch.OutOfMemoryError):
    """Another rank ran out of memory. Code that catches that, to retry, does so on all ranks."""


class RankMemoryLimitError(RankFailedError, MemoryLimitError):
    """Another rank cannot meet ``memory_limit``. All ranks can retry with ``smallest``."""


@dataclass(frozen=True)
class Advice:
    """What a ``MismatchError`` tells the user to do."""

    remedy: str
    #: A way to switch the check off. It is not offered if the order of calls may be at fault.
    waiver: str = ""


class _Count(threading.local):
    meetings = 0


_held = _Count()


def syncs_started() -> int:
    """How many meetings this thread has begun."""
    return _held.meetings


@contextmanager
def sync_call(team: GroupInfo, timeout: float) -> Iterator[CallSync]:
    """Leave this block together with the other ranks. A rank alone never waits."""
    if team.group is None or team.size == 1:
        yield CallSync(None, None, timeout)
        return
    _held.meetings += 1
    with _reaching_the_store():
        board = StoreAllGather.of(team.group)
    meeting = CallSync(team.group, board, timeout)
    with board.lock:
        board.posted, is_ending = None, False
        try:
            try:
                yield meeting
            except Exception as error:
                is_ending = True
                meeting.report(error)
                raise
            is_ending = True
            meeting.share(None)
        except BaseException as error:
            if not isinstance(error, Exception):  # After Ctrl-C, this rank waits for nobody.
                with suppress(RuntimeError):
                    board.abandon(type(error).__name__, has_more_rounds=not is_ending)
            raise
        finally:
            if meeting.last:
                board.leave(meeting.last)


class CallSync:
    """The steps that the ranks of one call take together."""

    def __init__(
        self, group: dist.ProcessGroup | None, board: StoreAllGather | None, timeout: float
    ) -> None:
        self._group = group
        self._board = board
        self._timeout = timeout
        #: Whether all ranks know that the call has failed.
        self._is_over = False
        self._steps = 0
        self.last: Epoch | None = None

    def share(self, value: Any) -> list[Any]:
        """Give a value that JSON can hold, and get that of each rank."""
        if self._board is None:
            return [value]
        self._is_over = True
        self._steps += 1
        ended = self._exchange({"step": self._steps, "value": value}, self._timeout)
        if failures := _failures(ended):
            raise _failed(ended, f"{failures}\n{_NO_RESULT}")
        if ended.missing:
            raise MissingRankError(self._absence(ended))
        if any(note["step"] != self._steps for note in ended.notes.values()):
            raise MismatchError("A rank was interrupted in one call and has begun another.")
        self._is_over = False
        return [note["value"] for note in ended.notes.values()]

    def agree(self, facts: Facts, advice: Advice | str = "", aside: Any = None) -> list[Any]:
        """Raise ``MismatchError`` unless all ranks have these facts. Return every ``aside``."""
        shared = self.share([digest(sorted(facts.items())), aside])
        if len({summary for summary, _ in shared}) == 1:
            return [aside for _, aside in shared]
        assert self._group is not None
        assert self._board is not None
        own = dict(facts), Traffic.of(self._group).origin()
        everyone, origins = zip(*self.share(own), strict=True)
        differences = _differences(dict(zip(self._board.ranks, everyone, strict=True)))
        advice = Advice(advice) if isinstance(advice, str) else advice
        order = order_advice(origins)
        what_to_do = f"{order} {advice.remedy}" if order else f"{advice.remedy} {advice.waiver}"
        message = f"The ranks disagree on this call.\n{differences}\n{what_to_do}"
        raise self.common(MismatchError(message.strip()))

    def common(self, error: Exception) -> Exception:
        """Mark an error that all ranks raise at this step, so that none has to be told of it."""
        self._is_over = True
        return error

    def collectives(
        self, device: torch.device, schedule: Sequence[recovery.Exchange] = ()
    ) -> AbstractContextManager[None]:
        """The block that runs collectives. With their schedule, the group survives an error."""
        if self._group is None:
            return nullcontext()
        return recovery.guarded(self._group, device, schedule, self._timeout)

    def report(self, error: Exception) -> None:
        """Tell the others what this rank raised. If the fault is another rank's, raise that."""
        if self._is_over:
            return
        if not recovery.is_lost_connection(error):
            try:
                ended = self._exchange(_note_of(error), self._timeout)
            except GroupError:
                return
            theirs = _failed(ended, f"{_failures(ended)}\n{_NO_RESULT}")
            may_retry = isinstance(error, torch.OutOfMemoryError | MemoryLimitError)
            if may_retry and type(theirs) is RankFailedError:  # This rank would retry alone.
                raise theirs from error
            return
        ended = self._exchange({"lost": True}, min(_ROLL_CALL, self._timeout))
        if failures := _failures(ended, lost=False):
            raise _failed(ended, f"{failures}\n{_NEW_GROUP}") from error
        assert self._board is not None
        if self._board.rank in ended.missing:
            raise MissingRankError(
                f"The other ranks gave up on this call before rank {self._board.rank} had "
                f"finished it. Look for the cause in their logs. {_NEW_GROUP}\n"
                f"The transport said: {error}"
            ) from error
        raise MissingRankError(
            f"{_names(ended.missing).capitalize() or 'A rank'} died in the middle of this call, or "
            f"kept another waiting for more than timeout={self._timeout:g} s. {_NEW_GROUP}\n"
            f"The transport said: {error}"
        ) from error

    def _exchange(self, note: dict[str, Any], timeout: float) -> Epoch:
        assert self._board is not None
        with _reaching_the_store():
            self.last = self._board.exchange(note, self.last, timeout)
        return self.last

    def _absence(self, ended: Epoch) -> str:
        assert self._board is not None
        if self._board.rank in ended.missing:
            return (
                f"Rank {self._board.rank} came after the others had given up on this call. If "
                "ranks may be that far apart, raise the option timeout."
            )
        if self._steps > 1:
            return (
                f"{_names(ended.missing).capitalize()} began this call, then gave no sign of life "
                f"for timeout={self._timeout:g} s. Look for the cause in the log there."
            )
        return (
            f"{_names(ended.missing).capitalize()} did not join this call within "
            f"timeout={self._timeout:g} s. All ranks of the group ({_names(self._board.ranks)}) "
            "must call the function, in the same order: do not put it under `if rank == 0`. To "
            'get the result on one rank only, pass output="first". If all do call, a rank has '
            "died or raised, or needs a longer timeout."
        )


@contextmanager
def _reaching_the_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise MissingRankError(
            "The process group's store does not answer, so the process that hosts it has ended: "
            "rank 0, or torchrun. It must outlive the last call of every rank."
        ) from error


def _failures(ended: Epoch, lost: bool = True) -> str:
    """A line for each thing that went wrong on some ranks."""
    said = {rank: note["failure"] for rank, note in ended.notes.items() if "failure" in note}
    if ended.excuse:
        said |= dict.fromkeys(ended.missing, f"it was interrupted by {ended.excuse}.")
    if lost and not said:
        said = {rank: _NEW_GROUP for rank, note in ended.notes.items() if "lost" in note}
    return "\n".join(f"{_names(ranks).capitalize()} failed: {text}" for text, ranks in _by(said))


def _note_of(error: Exception) -> dict[str, Any]:
    return {
        "failure": f"{type(error).__name__}: {error}"[:_LONGEST_FAILURE],
        "out of memory": isinstance(error, torch.OutOfMemoryError),
        "smallest": error.smallest if isinstance(error, MemoryLimitError) else None,
    }


def _failed(ended: Epoch, message: str) -> RankFailedError:
    """The error is also one to retry after, if it is that on every rank that failed."""
    notes = [note for note in ended.notes.values() if "failure" in note]
    if notes and not ended.excuse:
        if all(note["out of memory"] for note in notes):
            return RankOutOfMemoryError(message)
        if all(note["smallest"] is not None for note in notes):
            return RankMemoryLimitError(message, max(note["smallest"] for note in notes))
    return RankFailedError(message)


def _differences(facts: Mapping[int, Facts]) -> str:
    lines = []
    for name in dict.fromkeys(name for own in facts.values() for name in own):
        sides = _by({rank: own.get(name, "none") for rank, own in facts.items()})
        if len(sides) > 1:
            found = "; ".join(f"{value} on {_names(ranks)}" for value, ranks in sides)
            lines.append(f"  {name}: {found}")
    if len(lines) > _MOST_DIFFERENCES:
        lines[_MOST_DIFFERENCES:] = [f"  and {len(lines) - _MOST_DIFFERENCES} more"]
    return "\n".join(lines)


def _by(values: Mapping[int, str]) -> list[tuple[str, list[int]]]:
    """Each value, with the ranks that have it."""
    distinct = dict.fromkeys(values.values())
    return [(value, [rank for rank in values if values[rank] == value]) for value in distinct]


def _names(ranks: Iterable[int]) -> str:
    return listed("rank", list(ranks))
