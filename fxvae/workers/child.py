"""A worker that the controller has started. It is the only kind that takes pickles.

They hold the compiler's options and the kernels of custom ops. They come from the worker's parent,
over a connection that no one else can reach.
"""

from __future__ import annotations

import socket
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from fxvae.errors import FxvaeWarning
from fxvae.options import Options
from fxvae.support.buffers import bytes_of
from fxvae.support.loopback import store_in
from fxvae.targets import choose_target, require_device
from fxvae.workers import custom_ops
from fxvae.workers.group import LONGEST_START, Rendezvous
from fxvae.workers.link import Link
from fxvae.workers.wire import decode
from fxvae.workers.worker import Worker


class _Child(Worker):
    def _on_ready(self, header: Any, tensors: Sequence[Tensor], inputs: Any) -> Any:
        self._options = Options.parse(cloudpickle.loads(bytes_of(tensors[0])))
        return super()._on_ready(header, tensors, inputs)

    def _on_define(self, header: Any, tensors: Sequence[Tensor], _: Any) -> None:
        custom_ops.define(header, bytes(bytes_of(tensors[0])))
        decode(["op", header["op"]], self._device)  # It raises if no import has brought the op.


def work(link: int, folder: str, device: str, threads: int, **settings: Any) -> None:
    """Serve the parent, through the socket whose file descriptor is ``link``.

    ``folder`` holds the store, and ``settings`` are the other fields of the rendezvous.
    """
    own, patience = torch.device(device), max(settings["timeout"], LONGEST_START)
    rendezvous = Rendezvous(store_in(folder, timedelta(seconds=patience)), **settings)
    torch.set_num_threads(threads)
    require_device(own.type)
    torch.get_device_module(own).set_device(own)
    warnings.simplefilter("ignore", FxvaeWarning)  # The controller plans too, and gives them all.
    connection = socket.socket(fileno=link)
    connection.set_inheritable(False)
    worker = _Child(Link(connection, patience), rendezvous, Options())
    choose_target(Options(), own)  # It imports the compiler while the controller still traces.
    worker.serve()
