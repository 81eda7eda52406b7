"""A connection between the controller and one worker, which carries JSON and small tensors."""

from __future__ import annotations

import json
import os
import selectors
import socket
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from fxvae.support.buffers import bytes_of

#: The most seconds between two ticks of a listener.
TICK = 0.2
_LENGTH = struct.Struct("!Q")


class Message(NamedTuple):
    header: Mapping[str, Any]
    #: They arrive contiguous, and on the CPU.
    tensors: Sequence[Tensor] = ()


class Link:
    """A message that has begun must arrive within ``timeout``. Between messages there is none."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        self.connection, self._sending = connection, threading.Lock()
        _open.add(connection)

    def send(self, header: Mapping[str, Any], tensors: Sequence[Tensor] = ()) -> None:
        """Send a message. If that fails the link ends, which both listeners then hear of."""
        self.write(packed(header, tensors))

    def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        """Send a message that :func:`packed` has made."""
        with self._sending:
            try:
                for buffer in buffers:
                    self.connection.sendall(buffer)
            except OSError:
                self.end()

    def receive(self) -> Message | None:
        """Return the next message, or None if the link has ended."""
        try:
            self._fill(memoryview(length := bytearray(_LENGTH.size)))
            self._fill(memoryview(text := bytearray(*_LENGTH.unpack(length))))
            header, types = json.loads(text)
            tensors = [torch.empty(n, dtype=getattr(torch, t), device="cpu") for t, n in types]
            for tensor in tensors:
                self._fill(bytes_of(tensor))
        except (OSError, ValueError):
            return None
        return Message(header, tensors)

    def end(self) -> None:
        """End the link for both sides. Its listener then closes the socket."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self.connection.recv_into(buffer)):
                raise ConnectionResetError
            buffer = buffer[count:]


def packed(header: Mapping[str, Any], tensors: Sequence[Tensor]) -> list[bytes | memoryview]:
    plain = (x.detach().cpu().resolve_conj().resolve_neg() for x in tensors)
    types = [(str(x.dtype).removeprefix("torch."), x.shape) for x in tensors]
    text = json.dumps([header, types]).encode()
    return [_LENGTH.pack(len(text)) + text, *(bytes_of(x.contiguous()) for x in plain)]


def listen(
    links: Mapping[int, Link],
    hear: Callable[[int, Message | None], None],
    tick: Callable[[], None],
) -> threading.Thread:
    """Start a thread that passes on each rank's messages, and None as its link ends.

    It also calls ``tick`` a few times a second. It ends with the last link.
    """

    def read() -> None:
        with selectors.DefaultSelector() as selector:
            for rank, link in links.items():
                selector.register(link.connection, selectors.EVENT_READ, rank)
            while selector.get_map():
                for key, _ in selector.select(TICK):
                    link = links[key.data]
                    if (message := link.receive()) is None:
                        selector.unregister(link.connection)
                        link.connection.close()
                    hear(key.data, message)
                    del message  # It holds tensors, and the next may be long in coming.
                tick()

    thread = threading.Thread(target=read, name="fxvae-links", daemon=True)
    thread.start()
    return thread


def _close_in_child() -> None:
    """Close the links in a forked child, which would keep them open past its parent's death."""
    for connection in list(_open):
        connection.close()


_open: WeakSet[socket.socket] = WeakSet()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_close_in_child)
