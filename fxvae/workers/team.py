"""The leader's view of its followers: it sends each request to all, and collects their replies."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from fxvae.errors import MissingRankError
from fxvae.runtime.sync.store_exchange import LONGEST_COMPILE
from fxvae.support.messages import listed
from fxvae.workers.group import Seat
from fxvae.workers.link import Link, Message
from fxvae.workers.replies import error_of, has_lost_group

T = TypeVar("T")


class Team:
    """Followers that are ranks of a job. They have models of their own, and cannot be replaced."""

    def __init__(self, links: Mapping[int, Link], seat: Seat) -> None:
        self.seat = seat
        #: Counts the requests. A reply that comes too late has an earlier one.
        self.number = 0
        #: None unless the leader computes.
        self.group: dist.ProcessGroup | None = None
        #: Whether the process group can no longer be used.
        self.has_lost_group = False
        self._links = links
        self._replies = dict.fromkeys(links, Message({}))
        self._left: set[int] = set()
        self._dead: list[int] = []
        self._last_sign = 0.0
        self._changed = threading.Condition()
        for rank, link in links.items():
            link.listen(partial(self._hear, rank))

    def ask(
        self,
        header: Mapping[str, Any],
        tensors: Sequence[Tensor] = (),
        own: Callable[[], T] | None = None,
        timeout: float = 0,
    ) -> tuple[T | None, dict[int, Message]]:
        """Send a request, and run ``own`` meanwhile. Return its result, and the replies by rank.

        An error on any rank is raised here, once all have replied.
        """
        with self._changed:
            self._check_alive()
            self.number += 1
            self._replies, self._left = {}, set()
        result = failure = None
        try:
            for link in self._links.values():
                link.send({**header, "number": self.number}, tensors)
            result = own() if own else None
        except Exception as error:
            failure = error
            self.has_lost_group |= has_lost_group(error)
        if own or failure:
            self._note_left(self.seat.rank, self.number)
        replies = self._collect(max(timeout, self.seat.timeout))
        failed = {rank: r.header for rank, r in replies.items() if "failure" in r.header}
        self.has_lost_group |= any(each["has_lost_group"] for each in failed.values())
        if failed or failure:
            raise error_of(failed, failure, own is None and len(failed) == len(replies))
        return result, replies

    def gone(self) -> Set[int]:
        """Return the followers that take no part in the present request, or no longer."""
        with self._changed:
            return {*self._replies, *self._dead}

    def close(self) -> None:
        for link in self._links.values():
            link.send({"kind": "goodbye"})
        for link in self._links.values():
            link.close()

    def _collect(self, timeout: float) -> dict[int, Message]:
        start = time.monotonic()
        with self._changed:
            while absent := [rank for rank in self._links if rank not in self._replies]:
                self._check_alive()
                sign = min(max(start, self._last_sign), start + LONGEST_COMPILE)
                if (left := sign + timeout - time.monotonic()) <= 0:
                    raise self._silence(absent, timeout)
                self._changed.wait(left)
            replies, self._replies = self._replies, dict.fromkeys(self._links, Message({}))
        return dict(sorted(replies.items()))

    def _hear(self, rank: int, message: Message | None) -> None:
        if message and "is_compiling" in message.header:
            self._last_sign = time.monotonic()
            return
        with self._changed:
            if message and message.header["number"] != self.number:
                return
            if message:
                self._replies[rank] = message
            else:
                self._dead.append(rank)
            number = self.number
            self._changed.notify_all()
        if message is None:
            self._on_death()
        if message is None or "failure" in message.header:
            self._note_left(rank, number)

    def _note_left(self, rank: int, number: int) -> None:
        """Tell the followers not to wait for a rank."""
        with self._changed:
            if number != self.number:
                return
            self._left.add(rank)
            notice = {"kind": "left", "number": self.number, "ranks": list(self._left)}
        for link in self._links.values():
            link.send(notice)

    def _check_alive(self) -> None:
        if self._dead:
            raise self._death(self._dead[0])

    def _on_death(self) -> None:
        """Called from another thread, as soon as a link ends."""

    def _death(self, rank: int) -> MissingRankError:
        return MissingRankError(
            f"Rank {rank} has stopped serving: it died, or called remove(). Look for the cause in "
            "its log, and restart the job."
        )

    def _silence(self, ranks: Sequence[int], timeout: float) -> MissingRankError:
        self.has_lost_group = True
        return MissingRankError(
            f"{listed('rank', ranks).capitalize()} did not answer the leader within timeout="
            f"{timeout:g} s. Each rank but the first must call handle.serve(). If all do, one is "
            "stuck, or needs a longer timeout."
        )
