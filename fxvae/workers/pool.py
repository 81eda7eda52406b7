"""The workers of a controller, as the links to them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fxvae.support.messages import listed
from fxvae.workers.group import Rendezvous
from fxvae.workers.link import Link, Message, listen

#: The seconds that a thread or a worker gets to end.
EXIT_SECONDS = 10.0


class Listener(Protocol):
    def hear(self, rank: int, message: Message | None) -> None: ...

    def tick(self) -> None: ...


class Pool:
    """Workers that are ranks of a job. They have the user's program, and cannot be replaced."""

    #: The controller's device. Under torchrun only the first program tells.
    device: torch.device | None = None
    #: The controller's share of the CPU's threads, if the ranks share them.
    threads: int | None = None
    #: Whether the workers take pickles. Only those do that this process has started.
    takes_pickles = False
    #: What each worker gets with the first request of a session.
    greeting: Sequence[Tensor] = ()

    def __init__(self, links: Mapping[int, Link], rendezvous: Rendezvous) -> None:
        self.links, self.rendezvous = links, rendezvous
        #: Numbers the requests of all sessions, so that a late reply is never taken for another.
        self.numbers = itertools.count(1)
        #: The ranks whose links have ended, in that order.
        self.dead: list[int] = []
        self.listener: Listener | None = None
        self._reader = listen(links, self._hear, self._tick)

    def interrupt(self) -> None:
        """Make the workers give up what they are doing. It is called once a session has failed."""
        for link in self.links.values():
            link.send({"kind": "abort"})

    def close(self, wait: bool = True) -> None:
        """Dismiss the workers."""
        self.listener = None
        for link in self.links.values():
            link.send({"kind": "goodbye"})
            link.end()
        if wait and self._reader is not threading.current_thread():
            self._reader.join(EXIT_SECONDS)

    def renewed(self) -> Pool:
        """Return the workers for the session after one that has failed."""
        return self

    def death(self, rank: int) -> str:
        """Word the error for a worker whose link has ended."""
        return (
            f"Rank {rank} has stopped serving: it died, or called remove(). Look for the cause in "
            "its log, and restart the job."
        )

    def silence(self, ranks: Sequence[int], timeout: float) -> str:
        """Word the error for workers that make no progress."""
        return (
            f"{listed('rank', ranks).capitalize()} did not answer the leader within timeout="
            f"{timeout:g} s. Each rank but the first must call handle.serve(). If all do, one is "
            "stuck, or needs a longer timeout."
        )

    def _hear(self, rank: int, message: Message | None) -> None:
        if message is None:
            self.dead.append(rank)
        if listener := self.listener:
            listener.hear(rank, message)

    def _tick(self) -> None:
        if listener := self.listener:
            listener.tick()
