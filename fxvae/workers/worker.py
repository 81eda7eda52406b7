"""A follower that gets its model from the process that started it."""

from __future__ import annotations

import socket
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from fxvae.errors import FxvaeWarning
from fxvae.support.loopback import store_in
from fxvae.targets import require_device
from fxvae.workers.follower import Follower
from fxvae.workers.group import LONGEST_START, Seat
from fxvae.workers.link import Link, Message
from fxvae.workers.shipping import unpackaged


class _Worker(Follower):
    def __init__(self, link: Link, seat: Seat, device: torch.device) -> None:
        self._own_device = device
        super().__init__(link, seat, None, (), {})

    def _on_model(self, header: Any, tensors: Sequence[Tensor]) -> Message:
        self._leave_group()
        self._vae = None  # Before the new one is loaded, so that there are never two.
        self._vae, self._options = unpackaged(tensors[0], header["device"], self._own_device)
        self._methods = header["methods"]
        return Message({})

    def _device(self) -> torch.device:
        return self._own_device


def work(
    link: int,
    folder: str,
    backends: str,
    ranks: Sequence[int],
    rank: int,
    device: str,
    threads: int,
    timeout: float,
) -> None:
    """Serve the parent, through the socket whose file descriptor is ``link``.

    ``folder`` holds the store.
    """
    own, patience = torch.device(device), max(timeout, LONGEST_START)
    torch.set_num_threads(threads)
    if own.type != "cpu":
        require_device(own.type)
        torch.accelerator.set_device_index(own.index)
    if rank != ranks[0]:  # One rank's warnings are enough.
        warnings.simplefilter("ignore", FxvaeWarning)
    connection = socket.socket(fileno=link)
    connection.set_inheritable(False)
    store = store_in(folder, timedelta(seconds=patience))
    _Worker(Link(connection, patience), Seat(store, backends, ranks, rank, timeout), own).serve()
