"""Workers that the controller starts on this machine, and that end with it."""

from __future__ import annotations

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import cloudpickle
import torch

from fxvae.errors import OptionError
from fxvae.options import WORKER_OPTIONS, Options
from fxvae.runtime.devices import backends_for, threads_each
from fxvae.support.buffers import tensor_of
from fxvae.support.loopback import store_in
from fxvae.support.messages import listed
from fxvae.workers.group import LONGEST_START, Rendezvous
from fxvae.workers.link import Link
from fxvae.workers.pool import EXIT_SECONDS, Pool

#: A launcher has set these for this process, and a worker is none of its ranks.
_OF_A_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_WORK = "fxvae.workers.child:work"
AGAIN = "The next call starts new workers."


class ProcessPool(Pool):
    """A worker for each of ``devices`` but the first. They live and die together."""

    takes_pickles = True

    def __init__(
        self, devices: Sequence[torch.device], controller_computes: bool, options: Options
    ) -> None:
        if sys.platform == "win32":
            raise OptionError(
                f"fxvae cannot start workers on Windows, so it cannot use {len(devices)} devices "
                "there. Name one device, which still fits a call into its memory, or use WSL."
            )
        self._devices, self._options, self.device = devices, options, devices[0]
        self.greeting = [_pickled(options)]
        self.threads = threads_each(len(devices))
        #: Holds the store. If this process is killed, the workers remove it.
        self._folder = tempfile.mkdtemp(prefix="fxvae-")
        patience = max(options.timeout, LONGEST_START)
        shared: dict[str, Any] = {
            "backends": backends_for(self.device.type),
            "ranks": list(range(len(devices))),
            "controller_computes": controller_computes,
            "timeout": options.timeout,
            "is_local": True,
        }
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._are_killed = False
        links = {}
        for rank, device in list(enumerate(devices))[1:]:
            ours, theirs = socket.socketpair()
            with theirs:
                link = theirs.fileno()
                own = {"link": link, "device": str(device), "threads": self.threads, "rank": rank}
                self._processes[rank] = start_child(_WORK, self._folder, own | shared, [link])
            links[rank] = Link(ours, patience)
        store = store_in(self._folder, timedelta(seconds=patience))
        super().__init__(links, Rendezvous(store, rank=0, **shared))

    def interrupt(self) -> None:
        """Kill the workers, with any compiler that they have started."""
        were_killed, self._are_killed = self._are_killed, True
        for process in () if were_killed else self._processes.values():
            kill(process)

    def close(self, wait: bool = True) -> None:
        self.listener = None
        self.interrupt()
        super().close(wait)
        for rank in self._processes:
            self._status(rank)
        # A late reader would wait for the store's file to come back.
        self.rendezvous.store.set_timeout(timedelta(milliseconds=1))
        shutil.rmtree(self._folder, ignore_errors=True)

    def renewed(self) -> Pool:
        self.close()
        return ProcessPool(self._devices, self.rendezvous.controller_computes, self._options)

    def death(self, rank: int) -> str:
        cause = ending(self._status(rank))
        return f"The worker of rank {rank}, on {self._devices[rank]}, {cause} {AGAIN}"

    def silence(self, ranks: Sequence[int], timeout: float) -> str:
        return (
            f"The worker of {listed('rank', ranks)} did not answer within timeout={timeout:g} s, "
            f"and was ended. {AGAIN} If a step may take that long, raise the option timeout."
        )

    def _status(self, rank: int) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._processes[rank].wait(EXIT_SECONDS)
        return None


def _pickled(options: Options) -> torch.Tensor:
    """Pickle the options that each rank has for itself, as a compiler may be a function."""
    try:
        own = options.plain(*WORKER_OPTIONS)
        return tensor_of(cloudpickle.dumps(own))
    except Exception as error:
        raise OptionError(f"The compiler or its options cannot go to a worker: {error}") from error


def start_child(
    function: str, folder: str, keywords: Mapping[str, Any], descriptors: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Start a fresh interpreter, which never imports the caller's script, and ends with the caller.

    It calls ``function``, which is named as ``module:name``, with ``folder`` and the keywords. If
    the caller dies, it removes the folder.
    """
    settings = {**keywords, "function": function, "folder": folder, "parent": os.getpid()}
    environment = {name: value for name, value in os.environ.items() if name not in _OF_A_JOB}
    environment["PYTHONPATH"] = os.pathsep.join(str(path) or os.curdir for path in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "fxvae.workers.worker_main", json.dumps(settings)],
        stdin=subprocess.DEVNULL,
        env=environment,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C in a terminal or a notebook is not for a worker.
    )


def kill(child: subprocess.Popen[bytes]) -> None:
    """Kill a process of :func:`start_child`, with any compiler that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


def ending(status: int | None) -> str:
    """Say how a process ended, as the rest of a sentence that names it."""
    if status is None or status >= 0:
        return f"exited with status {status}. Its output says why."
    hint = " The system may be out of memory." if -status == signal.SIGKILL else ""
    return f"was ended by {signal.Signals(-status).name}.{hint}"
