"""Keeps an object in new processes, and calls its methods there.

An artifact needs that, as each rank loads its own graphs. So does a contender of ``fxvae bench`` or
``fxvae check``, whose crash must not end the command. The object and the ranks' store are files in
a private folder. The processes write nothing else, so they can be killed at any time.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from fxvae.cli import console
from fxvae.errors import GroupError
from fxvae.runtime.devices import claim, start_group, threads_each
from fxvae.runtime.sync.failures import lacks_memory
from fxvae.support import progress
from fxvae.support.buffers import bytes_of, tensor_of
from fxvae.support.loopback import loopback_interface, store_in
from fxvae.support.scratch import scratch_folder, signals_held
from fxvae.workers.group import LONGEST_START
from fxvae.workers.link import Link
from fxvae.workers.pool import EXIT_SECONDS
from fxvae.workers.processes import AGAIN, ending, kill, start_child


class ProcessError(GroupError):
    """A process has raised an error, died, or not answered."""

    def __init__(self, message: str, lacks_memory: bool = False) -> None:
        super().__init__(message)
        self.lacks_memory = lacks_memory


class Processes:
    """One process for each rank. All make the same calls, as torchrun's do."""

    def __init__(self, processes: Sequence[subprocess.Popen[bytes]], links: Sequence[Link]) -> None:
        self._processes, self._links = processes, links

    def ask(self, method: str, *args: Any) -> None:
        """Have each process begin a call of its object's method."""
        for link in self._links:
            link.send({"method": method}, _pickled(args))

    def answer(
        self, patience: float | None = None, on_stage: Callable[[str], object] = lambda _: None
    ) -> Any:
        """Wait for all processes, and return the first one's result. Any failure ends them all.

        ``patience`` is the most seconds that may pass with no word from any. It can be left out
        if each limits its waits for the others.
        """
        results: dict[int, Any] = {}
        ranks = {link.connection: rank for rank, link in enumerate(self._links)}
        try:
            while len(results) < len(ranks):
                if not (ready := wait(list(ranks), patience)):
                    raise ProcessError(f"No answer in {patience:g} s. --timeout gives it longer.")
                heard = {r: self._links[r].receive() for c, r in ranks.items() if c in ready}
                # A rank that has died comes first, as the others fail because of that.
                for rank, message in sorted(heard.items(), key=lambda each: bool(each[1])):
                    if message is None:
                        raise self._death(rank)
                    if "failure" in message.header:
                        raise ProcessError(*message.header["failure"])
                    if "stage" not in message.header:
                        results[rank] = _unpickled(message.tensors)
                    elif rank == 0:
                        on_stage(message.header["stage"])
        except ProcessError:
            for process in self._processes:
                kill(process)
            raise
        return results[0]

    def dismiss(self) -> None:
        """Let the processes end in good order, if they do so soon."""
        for link in self._links:
            link.end()
        with suppress(subprocess.TimeoutExpired):
            for process in self._processes:
                process.wait(EXIT_SECONDS)

    def _death(self, rank: int) -> ProcessError:
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = self._processes[rank].wait(EXIT_SECONDS)
        who = f"Rank {rank}" if len(self._processes) > 1 else "Its process"
        return ProcessError(f"{who} {ending(status)}", lacks_memory=status == -signal.SIGKILL)


@contextmanager
def launched(held: object, devices: Sequence[torch.device], timeout: float) -> Iterator[Processes]:
    """Start a process with a copy of ``held`` on each device. Several form a process group."""
    with scratch_folder("fxvae-") as folder, ExitStack() as running:
        torch.save((held, devices, threads_each(len(devices)), timeout), folder / "job")
        processes, links = [], []
        with signals_held():
            for rank in range(len(devices)):
                ours, theirs = socket.socketpair()
                with theirs:
                    own = {"rank": rank, "descriptor": theirs.fileno()}
                    process = start_child(f"{__name__}:serve", str(folder), own, [theirs.fileno()])
                running.enter_context(ours)
                running.callback(process.wait, EXIT_SECONDS)
                running.callback(kill, process)
                processes.append(process)
                links.append(Link(ours, LONGEST_START))
        yield (started := Processes(processes, links))
        started.dismiss()


def serve(folder: str, rank: int, descriptor: int) -> NoReturn:
    """Answer the parent's calls of the object in ``folder``, until it hangs up."""
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    link = Link(connection, LONGEST_START)
    try:
        with console.plain_warnings(), progress.listen(lambda stage: link.send({"stage": stage})):
            held = _start(folder, rank)
            while wait([connection]) and (request := link.receive()):
                method = getattr(held, request.header["method"])
                link.send({}, _pickled(method(*_unpickled(request.tensors))))
        if dist.is_initialized():
            dist.destroy_process_group()
    except Exception as error:
        cause = console.describe(error).replace(AGAIN, "").strip()  # It makes no next call.
        link.send({"failure": [cause, lacks_memory(error)]})
        sys.stderr.flush()
        wait([connection], LONGEST_START)  # To end now would fail the other ranks, and hide this.
        os._exit(1)  # A normal exit would tear down the group, which can wait for other ranks.
    sys.exit(0)


def _start(folder: str, rank: int) -> Any:
    """Claim this rank's device, join any other ranks, and return the object."""
    held, devices, threads, seconds = torch.load(Path(folder, "job"), weights_only=False)
    torch.set_num_threads(threads)
    device = claim(devices[rank].type, devices[rank].index)
    if len(devices) > 1:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(devices)))
        for library in ("GLOO", "NCCL", "HCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", loopback_interface())
        timeout = timedelta(seconds=seconds)
        store = store_in(folder, timeout)
        start_group(device.type, store=store, rank=rank, world_size=len(devices), timeout=timeout)
    return held


def own_device(devices: Sequence[torch.device]) -> torch.device:
    """Return the one of a launch's devices that this process has claimed."""
    return devices[dist.get_rank() if dist.is_initialized() else 0]


def _pickled(value: Any) -> list[torch.Tensor]:
    return [tensor_of(pickle.dumps(value))]


def _unpickled(tensors: Sequence[torch.Tensor]) -> Any:
    """Only a command and the processes that it has started can reach their connection."""
    return pickle.loads(bytes_of(tensors[0]))
