"""A connection between the leader and one follower, which carries JSON and tensors."""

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

_LENGTH = struct.Struct("!Q")


class Message(NamedTuple):
    header: Mapping[str, Any]
    #: They arrive contiguous, and on the CPU.
    tensors: Sequence[Tensor] = ()


class Link:
    """A message that has begun must arrive within ``timeout``. Between messages there is none."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        self._connection, self._sending = connection, threading.Lock()
        self._reader: threading.Thread | None = None
        _open.add(connection)

    def listen(self, deliver: Callable[[Message | None], None]) -> None:
        """Pass each message to ``deliver``, from a thread, and then None as the link ends."""

        def read() -> None:
            with suppress(OSError, ValueError), selectors.DefaultSelector() as selector:
                selector.register(self._connection, selectors.EVENT_READ)
                while selector.select():
                    deliver(self._receive())
            deliver(None)

        self._reader = threading.Thread(target=read, name="fxvae-link", daemon=True)
        self._reader.start()

    def send(self, header: Mapping[str, Any], tensors: Sequence[Tensor] = ()) -> None:
        """Send a message. If that fails the link ends, which both listeners then hear of."""
        plain = (x.detach().cpu().resolve_conj().resolve_neg() for x in tensors)
        buffers = [bytes_of(x.contiguous()) for x in plain]
        types = [(str(x.dtype).removeprefix("torch."), x.shape) for x in tensors]
        text = json.dumps([header, types]).encode()
        with self._sending:
            try:
                self._connection.sendall(_LENGTH.pack(len(text)) + text)
                for buffer in buffers:
                    self._connection.sendall(buffer)
            except OSError:
                self._shut_down()

    def close(self) -> None:
        self._shut_down()
        if self._reader and self._reader is not threading.current_thread():
            self._reader.join(self._connection.gettimeout())
        self._connection.close()

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> Message:
        self._fill(memoryview(length := bytearray(_LENGTH.size)))
        self._fill(memoryview(text := bytearray(*_LENGTH.unpack(length))))
        header, types = json.loads(text)
        tensors = [torch.empty(shape, dtype=getattr(torch, t), device="cpu") for t, shape in types]
        for tensor in tensors:
            self._fill(bytes_of(tensor))
        return Message(header, tensors)

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self._connection.recv_into(buffer)):
                raise ConnectionResetError
            buffer = buffer[count:]


def _close_in_child() -> None:
    """A forked child, such as a data loader's, would keep the link open past its parent's death."""
    for connection in list(_open):
        connection.close()


_open: WeakSet[socket.socket] = WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
