"""Keeps the ranks of a call consistent: all of them return, or all of them raise.

    with sync_call(group, timeout) as sync:  # What one rank raises in here is raised on all.
        sync.agree({"the shape of the input": "float32[1, 4, 64, 64]"})
        run = compile_it()
        sync.agree({"the plan": plan_digest(plan)})
        with sync.collectives(device, schedule):
            return run(x)

All ranks must take the same steps, and ``collectives`` must directly follow one of the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fxvae.errors import (
    GroupError,
    MismatchError,
    MissingRankError,
    RankFailedError,
)
from fxvae.ir.digest import digest
from fxvae.runtime.sync import recovery
from fxvae.runtime.sync.aborting import Abort
from fxvae.runtime.sync.call_order import CallTracker, order_advice
from fxvae.runtime.sync.failures import (
    IS_FINAL,
    failure_of,
    grouped,
    may_be_retried,
    rank_failure,
    who_failed,
)
from fxvae.runtime.sync.store_exchange import Epoch, StoreAllGather
from fxvae.support._torch.distributed import backend_name
from fxvae.support.group_info import GroupInfo
from fxvae.support.messages import listed

#: What ranks must have in common, as ``{"the option grid": "2×2"}``.
Facts = Mapping[str, str]

#: Seconds to wait, once a connection is lost, to learn which ranks are still there.
_ROLL_CALL = 1.0
_MOST_DIFFERENCES = 4
_NO_RESULT = "So this call has no result on any rank."
_NEW_GROUP = "The process group has lost its connections: make a new one, or restart the job."


@dataclass(frozen=True)
class Advice:
    """What a ``MismatchError`` tells the user to do."""

    remedy: str
    #: A way to switch the check off. It is not offered if the order of calls may be at fault.
    waiver: str = ""


#: How many times this thread has entered :func:`sync_call`.
syncs_started = ContextVar("syncs started", default=0)


@contextmanager
def sync_call(group: GroupInfo, timeout: float) -> Iterator[CallSync]:
    """Run a block on all ranks. They leave it together, and an error on one is raised on all."""
    if group.process_group is None or group.size == 1:
        yield CallSync(None, None, timeout)
        return
    syncs_started.set(syncs_started.get() + 1)
    with reaching_the_store():
        store = StoreAllGather.of(group.process_group)
    sync = CallSync(group.process_group, store, timeout)
    with store.lock:
        store.posted, is_ending = None, False
        try:
            try:
                with sync.asking_for_abort():
                    yield sync
            except Exception as error:
                is_ending = True
                sync.report(error)
                raise
            is_ending = True
            sync.last_words = sync.share(sync.last_words[0])
        except BaseException as error:
            # After Ctrl-C, this rank waits for nobody.
            if not (isinstance(error, Exception) or sync.is_cancelled):
                with suppress(RuntimeError):
                    store.abandon(type(error).__name__, has_more_epochs=not is_ending)
            if sync.abort and not sync.is_cancelled:
                sync.abort.carry_out()
            raise
        finally:
            if sync.last:
                store.leave(sync.last)


class CallSync:
    """The steps that the ranks of one call take together."""

    def __init__(
        self, group: dist.ProcessGroup | None, store: StoreAllGather | None, timeout: float
    ) -> None:
        self._group = group
        self._store = store
        self._timeout = timeout
        #: Whether all ranks know that the call has failed.
        self._is_over = False
        self._steps = 0
        #: Whether the ranks also meet between their collectives, and have agreed there to stop.
        self._has_checkpoints = self.is_cancelled = False
        self.last: Epoch | None = None
        #: Once collectives have begun that only an abort can end.
        self.abort: Abort | None = None
        #: Whether this rank makes the call again if memory runs out.
        self.will_retry = False
        #: A value to share as the call ends. After the block, that of each rank.
        self.last_words: list[Any] = [None]

    def share(self, value: Any) -> list[Any]:
        """All-gather a value that JSON can hold, and return that of each rank."""
        if self._store is None:
            return [value]
        self._is_over = True
        self._steps += 1
        ended = self._exchange({"step": self._steps, "value": value}, self._timeout)
        values = [note["value"] for note in ended.notes.values() if note.get("step") == self._steps]
        if len(values) == len(ended.notes) and not ended.missing:
            self._is_over = False
            return values
        if failures := _failures(ended):
            raise _rank_failure(ended, f"{failures}\n{_NO_RESULT}")
        if ended.missing:
            raise MissingRankError(self._absence(ended))
        raise MismatchError("A rank was interrupted in one call and has begun another.")

    def agree(self, facts: Facts, advice: Advice | str = "", extra: Any = None) -> list[Any]:
        """Raise ``MismatchError`` unless all ranks have these facts. Return every ``extra``."""
        return self.agree_on(digest(sorted(facts.items())), lambda: facts, advice, extra)

    def agree_on(
        self, summary: str, facts: Callable[[], Facts], advice: Advice | str, extra: Any
    ) -> list[Any]:
        """The same, given a summary that is equal just if the facts are. Only errors need those."""
        shared = self.share([summary, extra])
        if len({summary for summary, _ in shared}) == 1:
            return [extra for _, extra in shared]
        assert self._group is not None
        assert self._store is not None
        own = dict(facts()), CallTracker.of(self._group).origin()
        everyone, origins = zip(*self.share(own), strict=True)
        differences = _differences(dict(zip(self._store.ranks, everyone, strict=True)))
        advice = Advice(advice) if isinstance(advice, str) else advice
        order = order_advice(origins)
        what_to_do = f"{order} {advice.remedy}" if order else f"{advice.remedy} {advice.waiver}"
        message = f"The ranks disagree on this call.\n{differences}\n{what_to_do}"
        raise self.common(MismatchError(message.strip()))

    def go_on_after(self, work: Callable[[], None]) -> None:
        """Do this rank's work between two collectives. If any rank's raises, all stop here."""
        self._has_checkpoints = True
        try:
            work()
        except BaseException as error:
            self.share(failure_of(error)["failure"])
            self._is_over = self.is_cancelled = True
            raise
        causes = self.share(None)
        if self._store and any(causes):
            self._is_over = self.is_cancelled = True
            found = zip(self._store.ranks, causes, strict=True)
            who = who_failed({rank: f"its on_progress raised {x}" for rank, x in found if x})
            raise RankFailedError(f"{who}\n{_NO_RESULT}")

    def common(self, error: Exception) -> Exception:
        """Mark an error that all ranks raise at this step, so that none has to be told of it."""
        self._is_over = True
        return error

    def collectives(
        self, device: torch.device, schedule: Sequence[recovery.Collective] = ()
    ) -> AbstractContextManager[None]:
        """Guard a block that runs collectives. Given their schedule, the group survives errors."""
        if self._group is None:
            return nullcontext()
        if backend_name(self._group, device) == "hccl":
            assert self.last
            self.abort = self.abort or Abort(self._group, device, self.last.number)
            return self.abort.watching(self._others_go_on)
        return recovery.guarded(self._group, device, schedule, self._timeout, self._others_go_on)

    @contextmanager
    def asking_for_abort(self) -> Iterator[None]:
        """Wrap all of a call. Of the ranks that fail, those at fault ask."""
        try:
            yield
        except BaseException as error:
            if self.abort and not (self.is_cancelled or isinstance(error, RankFailedError)):
                self.abort.ask_of_all()
            raise

    def report(self, error: Exception) -> None:
        """Tell the others what this rank raised. If the fault is another rank's, raise that."""
        if self._is_over:
            return
        if not recovery.is_lost_connection(error):
            try:
                ended = self._exchange(self._note_of(error), self._timeout)
            except GroupError:
                setattr(error, IS_FINAL, True)
                return
            theirs = _rank_failure(ended, f"{_failures(ended)}\n{_NO_RESULT}")
            if may_be_retried(error) and type(theirs) is RankFailedError:  # It would retry alone.
                raise theirs from error
            if hasattr(theirs, IS_FINAL):
                setattr(error, IS_FINAL, True)
            return
        ended = self._exchange({"lost": True}, min(_ROLL_CALL, self._timeout))
        if failures := _failures(ended, lost=False):
            raise _rank_failure(ended, f"{failures}\n{_NEW_GROUP}") from error
        assert self._store is not None
        if self._store.rank in ended.missing:
            raise MissingRankError(
                f"The other ranks gave up on this call before rank {self._store.rank} had "
                f"finished it. Look for the cause in their logs. {_NEW_GROUP}\n"
                f"The transport said: {error}"
            ) from error
        raise MissingRankError(
            f"{_named(ended.missing).capitalize() or 'A rank'} died in the middle of this call, or "
            f"kept another waiting for more than timeout={self._timeout:g} s. {_NEW_GROUP}\n"
            f"The transport said: {error}"
        ) from error

    def _others_go_on(self, error: BaseException) -> bool:
        """Return whether the other ranks will go through the rest of their collectives.

        At a checkpoint they would wait for this rank, while it waits for them in one of those. So
        they find its failure there, and then all go through the rest with zeros.
        """
        if self._store and self._has_checkpoints and not self.is_cancelled:
            with suppress(RuntimeError):
                if not isinstance(error, Exception):
                    self._store.abandon(type(error).__name__, has_more_epochs=True)
                elif not self._is_over:
                    self._store.post(self._note_of(error), self.last)
        return not self.is_cancelled

    def _note_of(self, error: Exception) -> Mapping[str, Any]:
        return {**failure_of(error), "will_retry": self.will_retry}

    def _exchange(self, note: Mapping[str, Any], timeout: float) -> Epoch:
        assert self._store is not None
        with reaching_the_store():
            self.last = self._store.exchange(note, self.last, timeout)
        return self.last

    def _absence(self, ended: Epoch) -> str:
        assert self._store is not None
        if self._store.rank in ended.missing:
            return (
                f"Rank {self._store.rank} came after the others had given up on this call. If "
                "ranks may be that far apart, raise the option timeout."
            )
        if self._steps > 1:
            return (
                f"{_named(ended.missing).capitalize()} began this call, then gave no sign of life "
                f"for timeout={self._timeout:g} s. Look for the cause in the log there."
            )
        return (
            f"{_named(ended.missing).capitalize()} did not join this call within "
            f"timeout={self._timeout:g} s. All ranks of the group ({_named(self._store.ranks)}) "
            "must call the function, in the same order: do not put it under `if rank == 0`. To "
            'get the result on one rank only, pass output="first". If all do call, a rank has '
            "died or raised, or needs a longer timeout."
        )


@contextmanager
def reaching_the_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise MissingRankError(
            "The process group's store does not answer, so the process that hosts it has ended: "
            "rank 0, or torchrun. It must outlive the last call of every rank."
        ) from error


def _failures(ended: Epoch, lost: bool = True) -> str:
    """Describe each failure in one line, with the ranks that it happened on."""
    said = {rank: note["failure"] for rank, note in ended.notes.items() if "failure" in note}
    if ended.interruption:
        said |= dict.fromkeys(ended.missing, f"it was interrupted by {ended.interruption}.")
    if lost and not said:
        said = {rank: _NEW_GROUP for rank, note in ended.notes.items() if "lost" in note}
    return who_failed(said)


def _rank_failure(ended: Epoch, message: str) -> RankFailedError:
    failures = [note for note in ended.notes.values() if "failure" in note]
    error = rank_failure(() if ended.interruption else failures, message)
    if ended.missing or not all(each["will_retry"] for each in failures):
        setattr(error, IS_FINAL, True)
    return error


def _differences(facts: Mapping[int, Facts]) -> str:
    lines = []
    for name in dict.fromkeys(name for own in facts.values() for name in own):
        sides = grouped({rank: own.get(name, "none") for rank, own in facts.items()})
        if len(sides) > 1:
            found = "; ".join(f"{value} on {ranks}" for value, ranks in sides)
            lines.append(f"  {name}: {found}")
    if len(lines) > _MOST_DIFFERENCES:
        lines[_MOST_DIFFERENCES:] = [f"  and {len(lines) - _MOST_DIFFERENCES} more"]
    return "\n".join(lines)


def _named(ranks: Iterable[int]) -> str:
    return listed("rank", list(ranks))
