"""Exchanges between the CPU ranks of one machine, over a Unix socket to each other rank.

Gloo hands each collective to a thread, and each message to another. With a rank on every core,
those must first take a core from a rank. Here a rank sends and receives by itself, and waits only
for the ranks that it needs something from.

The sockets have no file, so nothing outlives the processes, and one that dies closes its own. Both
ends check that the other is the same user's.
"""

from __future__ import annotations

import os
import secrets
import select
import socket
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.support._torch.distributed import before_groups_end, functional_collectives
from fxvae.support._torch.inductor import has_cpp_compiler

#: What a rank may send before the other comes to read it, unless Linux is set to allow less.
_BUFFER_BYTES = 2**22
#: Connecting waits for no other rank, so this is ample.
_CONNECT_SECONDS = 10.0
_RANK, _CREDENTIALS = struct.Struct("I"), struct.Struct("iII")


@dataclass
class _Message:
    """Some bytes to send to one rank, or to receive from it."""

    rank: int
    data: memoryview
    is_sent: bool
    #: How many bytes each call has moved so far.
    moved: list[int] = field(default_factory=list)

    @property
    def rest(self) -> memoryview:
        return self.data[sum(self.moved) :]

    def advance(self, peer: socket.socket) -> None:
        with suppress(BlockingIOError):
            # In one call of C, so that Ctrl-C cannot come between moving bytes and counting them.
            self.moved.extend(map(peer.send if self.is_sent else peer.recv_into, [self.rest]))
            if not self.moved[-1]:
                raise ConnectionResetError("it has closed the connection")


class _Exchange(NamedTuple):
    number: int
    messages: list[_Message]


class LocalMesh:
    """One rank's connections to all others of a group. It serves one exchange at a time."""

    def __init__(self, group: dist.ProcessGroup, peers: dict[int, socket.socket]) -> None:
        self.group_name, self._rank, self._peers = group.group_name, group.rank(), peers
        self._last, self._timeout = _Exchange(0, []), 0.0
        self.close = finalize(self, _close, list(peers.values()))

    @property
    def started(self) -> int:
        """How many exchanges this rank has begun."""
        return self._last.number

    @contextmanager
    def carrying(self, timeout: float) -> Iterator[None]:
        """Take this thread's collectives of the group. A silence of ``timeout`` s is an error."""
        self._timeout, token = timeout, _carrier.set(self)
        try:
            yield
        finally:
            _carrier.reset(token)

    def exchange(self, parts: Sequence[memoryview], places: Sequence[memoryview]) -> None:
        """Send ``parts[r]`` to each rank r, and receive its part into ``places[r]``."""
        self.finish()
        places[self._rank][:] = parts[self._rank]
        sent = [_Message(rank, parts[rank], is_sent=True) for rank in self._peers]
        received = [_Message(rank, places[rank], is_sent=False) for rank in self._peers]
        self._last = _Exchange(self.started + 1, [*sent, *received])
        self.finish()

    def finish(self) -> None:
        """Wait for the end of the last exchange. After Ctrl-C, another call takes it up again."""
        while waiting := self._advance():
            events: dict[int, int] = {}
            for message in waiting:
                event = select.POLLOUT if message.is_sent else select.POLLIN
                events[message.rank] = events.get(message.rank, 0) | event
            poll = select.poll()
            for rank, event in events.items():
                poll.register(self._peers[rank], event)
            if not poll.poll(1000 * self._timeout):
                raise self._lost(waiting[0].rank, f"it has been silent for {self._timeout:g} s")

    def _advance(self) -> list[_Message]:
        """Move what can be moved without waiting, and return the messages that are unfinished."""
        messages = self._last.messages
        for message in messages:
            try:
                if message.rest:
                    message.advance(self._peers[message.rank])
            except OSError as error:
                raise self._lost(message.rank, error) from None
        messages[:] = (message for message in messages if message.rest)
        return messages

    def _lost(self, rank: int, why: object) -> Exception:
        """Close all connections, so that no other rank waits for this one."""
        self.close()
        return dist.DistNetworkError(f"Lost the connection to rank {rank} of the group: {why}.")


_meshes: WeakKeyDictionary[dist.ProcessGroup, LocalMesh] = WeakKeyDictionary()
_carrier: ContextVar[LocalMesh | None] = ContextVar("the carrier of collectives", default=None)


def mesh_of(group: dist.ProcessGroup) -> LocalMesh | None:
    return _meshes.get(group)


def connect_mesh(group: dist.ProcessGroup, share: Callable[[Any], Sequence[Any]]) -> None:
    """Give a group a mesh, if it has none and its ranks are one user's on one Linux machine.

    All ranks call this. ``share`` all-gathers a value that JSON can hold.
    """
    rank, peers = group.rank(), dict[int, socket.socket]()
    with ExitStack() as listening, ExitStack() as connected:
        address = None
        # Only schedules use a mesh. A rank with no compiler has none, and so needs all on gloo.
        if sys.platform == "linux" and has_cpp_compiler():
            listener = listening.enter_context(_new_socket())
            listener.bind(address := f"\0fxvae-{secrets.token_hex(16)}")
            listener.listen()
        addresses, have_meshes = zip(*share([address, group in _meshes]), strict=True)
        if all(have_meshes) or not all(addresses):
            return
        with suppress(OSError):  # No other machine has such an address.
            for earlier in range(rank):
                peer = connected.enter_context(_new_socket())
                peer.connect(addresses[earlier])
                if _is_own_user(peer):
                    peer.sendall(_RANK.pack(rank))
                    peers[earlier] = peer
        if not all(share(len(peers) == rank)):
            return
        while len(peers) < group.size() - 1:
            peer = connected.enter_context(listener.accept()[0])
            peer.settimeout(_CONNECT_SECONDS)
            if _is_own_user(peer):
                peers[_RANK.unpack(peer.recv(_RANK.size))[0]] = peer
            else:
                peer.close()
        for peer in peers.values():
            peer.setblocking(False)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        _end_meshes_with_groups()
        _meshes[group] = LocalMesh(group, peers)
        connected.pop_all()


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX)
    made.settimeout(_CONNECT_SECONDS)
    return made


def _is_own_user(peer: socket.socket) -> bool:
    found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(found)
    return bool(user == os.geteuid())


def _close(peers: Sequence[socket.socket]) -> None:
    for peer in peers:
        peer.close()


@cache
def _end_meshes_with_groups() -> None:
    def end(group: dist.ProcessGroup) -> None:
        if mesh := mesh_of(group):
            mesh.close()

    before_groups_end(end)


# These stand in for torch's functional collectives, and call those unless a mesh is carrying.
# If one is, they leave nothing to wait for.


def all_to_all(x: Tensor, receives: Sequence[int], sends: Sequence[int], group_name: str) -> Any:
    if not (mesh := _carrier.get()) or mesh.group_name != group_name:
        return functional_collectives.all_to_all_single.default(x, receives, sends, group_name)
    result = x.new_empty(sum(receives), *x.shape[1:])
    mesh.exchange(_split(x, sends), _split(result, receives))
    return result


def all_gather(x: Tensor, ranks: int, group_name: str) -> Any:
    if not (mesh := _carrier.get()) or mesh.group_name != group_name:
        return functional_collectives.all_gather_into_tensor.default(x, ranks, group_name)
    result = x.new_empty(ranks * len(x), *x.shape[1:])
    mesh.exchange(_split(x, [len(x)]) * ranks, _split(result, [len(x)] * ranks))
    return result


def finish() -> None:
    """Complete an exchange that Ctrl-C has interrupted, if a mesh is carrying."""
    if mesh := _carrier.get():
        mesh.finish()


def _split(x: Tensor, counts: Sequence[int]) -> list[memoryview]:
    """The bytes of a dense tensor, in parts with so many of its rows. They keep it alive."""
    data = x.view(-1).view(torch.uint8).numpy().data
    row = x.nbytes // max(len(x), 1)
    stops = accumulate(counts)
    return [data[(stop - n) * row : stop * row] for n, stop in zip(counts, stops, strict=True)]
