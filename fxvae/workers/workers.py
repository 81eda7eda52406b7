"""Followers that the leader starts on this machine, and that end with it."""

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

import torch
import torch.distributed as dist

from fxvae.errors import MissingRankError
from fxvae.support.loopback import loopback_interface, store_in
from fxvae.support.messages import listed
from fxvae.workers.group import LONGEST_START, Seat, leave
from fxvae.workers.link import Link
from fxvae.workers.shipping import packaged
from fxvae.workers.team import Team

#: A launcher has set these for this process, and a worker is none of its ranks.
_OF_A_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_AGAIN = "The next call starts new workers."
#: The seconds that a worker's end may take once its link has closed.
_EXIT = 10.0


class Workers(Team):
    """A worker for each of ``devices`` but the first. They live and die together."""

    def __init__(
        self, devices: Sequence[torch.device], leader_computes: bool, timeout: float
    ) -> None:
        self.devices = devices
        #: Whether a caller has been told that the workers have ended.
        self.has_reported_end = False
        self._have_ended = False
        kind, patience = devices[0].type, max(timeout, LONGEST_START)
        store: dist.Store = dist.HashStore()
        #: Holds the store. If this process is killed, the workers remove it.
        self._folder = None
        if len(devices) > 1:
            self._folder = tempfile.mkdtemp(prefix="fxvae-")
            store = store_in(self._folder, timedelta(seconds=patience))
        ranks = list(range(0 if leader_computes else 1, len(devices)))
        backends = f"{kind}:{dist.get_default_backend_for_device(kind)}"
        #: Each rank's share of the threads that this process would use alone.
        self.threads = torch.get_num_threads()
        if "OMP_NUM_THREADS" not in os.environ:
            self.threads = max(1, self.threads // len(devices))
        common = {"folder": self._folder, "backends": backends, "ranks": ranks, "timeout": timeout}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        links = {}
        for rank, device in list(enumerate(devices))[1:]:
            ours, theirs = socket.socketpair()
            with theirs:
                own = {"rank": rank, "device": str(device), "threads": self.threads}
                self._processes[rank] = _start(theirs, common | own)
            links[rank] = Link(ours, patience)
        super().__init__(links, Seat(store, backends, ranks, 0, timeout, is_local=True))

    def give(
        self, vae: Any, methods: Sequence[str], options: Mapping[str, Any], home: torch.device
    ) -> None:
        """Give the workers a copy of the model, in place of any that they have."""
        if self._processes:
            header = {"kind": "model", "methods": methods, "device": home.type}
            self.ask(header, [packaged(vae, options, home)], timeout=LONGEST_START)

    def close(self) -> None:
        self._end_all()
        super().close()
        for process in self._processes.values():
            process.wait(_EXIT)
        if self.group:
            leave(self.group)
        if self._folder:
            # A late reader would wait for the store's file to come back.
            self.seat.store.set_timeout(timedelta(milliseconds=1))
            shutil.rmtree(self._folder, ignore_errors=True)

    def _end_all(self) -> None:
        if self._have_ended:
            return
        self._have_ended = True
        for process in self._processes.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # With any compiler that it has started.

    def _on_death(self) -> None:
        if self._have_ended:
            return
        with suppress(subprocess.TimeoutExpired):  # Its own exit status says more than ours would.
            self._processes[self._dead[0]].wait(_EXIT)
        self._end_all()
        if self.group and self.devices[0].type != "cpu":  # Only gloo notices a closed connection.
            self.group.abort()

    def _death(self, rank: int) -> MissingRankError:
        self.has_reported_end, status = True, None
        with suppress(subprocess.TimeoutExpired):
            status = self._processes[rank].wait(_EXIT)
        self._end_all()
        if status is None or status >= 0:
            cause = f"exited with status {status}. Its output says why."
        else:
            hint = " The system may be out of memory." if -status == signal.SIGKILL else ""
            cause = f"was ended by {signal.Signals(-status).name}.{hint}"
        return MissingRankError(
            f"The worker of rank {rank}, on {self.devices[rank]}, {cause} {_AGAIN}"
        )

    def _silence(self, ranks: Sequence[int], timeout: float) -> MissingRankError:
        self.has_reported_end = True
        self._end_all()
        return MissingRankError(
            f"The worker of {listed('rank', ranks)} did not answer within timeout={timeout:g} s, "
            f"and was ended. {_AGAIN} If a call may take that long, raise the option timeout."
        )


def _start(connection: socket.socket, settings: Mapping[str, Any]) -> subprocess.Popen[bytes]:
    """Start a fresh interpreter, which never imports the caller's script."""
    own = {"link": connection.fileno(), "parent": os.getpid()}
    environment = {name: value for name, value in os.environ.items() if name not in _OF_A_JOB}
    environment["PYTHONPATH"] = os.pathsep.join(str(path) or os.curdir for path in sys.path)
    for library in ("GLOO", "NCCL", "HCCL"):
        environment[f"{library}_SOCKET_IFNAME"] = loopback_interface()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "fxvae.workers.worker_main", json.dumps({**settings, **own})],
        stdin=subprocess.DEVNULL,
        env=environment,
        pass_fds=[connection.fileno()],
        start_new_session=True,  # Ctrl-C in a terminal or a notebook is not for a worker.
    )
