"""Starting ranks on this machine, as torchrun starts its processes.

The job, its outcome, the first failure and the ranks' store are files in a private folder: tensors
passed as arguments would need shared memory, of which a container has little.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import click
import torch
from accelerate.utils import patch_environment
from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    SignalException,
    start_processes,
)
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from fxvae.cli import console
from fxvae.cli.launch import devices
from fxvae.cli.launch.job import Job, Outcome
from fxvae.errors import GroupError
from fxvae.support.loopback import loopback_interface, store_in
from fxvae.support.scratch import scratch_folder, signals_held

_EXIT_SECONDS = 10


def launch(job: Job, device_type: str, ranks: int, timeout: timedelta) -> Outcome:
    """Run the job in ``ranks`` new processes. The first one to fail ends them all."""
    click.echo(f"starting {ranks} ranks ...", err=True)
    cores = torch.get_num_threads()
    threads = cores if "OMP_NUM_THREADS" in os.environ else max(1, cores // ranks)
    with scratch_folder("fxvae-") as folder, _contained():
        torch.save(job, folder / "job")
        processes = start_processes(
            "fxvae",
            _rank_main,
            args=dict.fromkeys(range(ranks), (folder, device_type, threads, timeout)),
            envs={rank: _environment(rank, ranks) for rank in range(ranks)},
            logs_specs=DefaultLogsSpecs(log_dir=str(folder)),
        )
        try:
            result = processes.wait(period=0.1)
        finally:
            processes.close()
        if result and result.failures:
            raise GroupError(_cause(next(iter(result.failures.values())), folder))
        outcome: Outcome = torch.load(folder / "outcome", weights_only=False)
    return outcome


def _environment(rank: int, ranks: int) -> dict[str, str]:
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return {name: str(number) for name, number in numbers.items()}


def _rank_main(folder: Path, device_type: str, threads: int, timeout: timedelta) -> None:
    # On Ctrl-C the parent speaks for all. A rank also gets this signal when the parent dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(threads)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface())
    try:
        store = store_in(folder, timeout)
        with console.plain_warnings(), devices.joined(device_type, timeout, store) as device:
            job: Job = torch.load(folder / "job", weights_only=False)
            if outcome := job.run(device):
                torch.save(outcome, folder / "outcome")
    except Exception as error:
        # Later failures are echoes of the first. A link appears whole, and only once.
        own = folder / f"failure-{os.environ['RANK']}"
        own.write_text(console.describe(error), "utf-8")
        with contextlib.suppress(FileExistsError):
            (folder / "failure").hardlink_to(own)
        sys.stderr.flush()
        os._exit(1)  # A normal exit would tear down the group, which can wait for other ranks.


def _cause(failure: ProcessFailure, folder: Path) -> str:
    rank = failure.local_rank
    if failure.exitcode < 0:
        hint = " The system may be out of memory." if failure.exitcode == -signal.SIGKILL else ""
        return f"Rank {rank} was ended by {failure.signal_name()}.{hint}"
    if (folder / "failure").exists():
        return (folder / "failure").read_text("utf-8")
    return f"Rank {rank} exited with status {failure.exitcode}."


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Silence the launcher's logs, and leave none of its ranks or signal handlers behind."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
    handlers = {number: signal.getsignal(number) for number in numbers}
    # Multiprocessing frees the locks of a rank that was killed, and then warns that it did.
    filters = os.environ.get("PYTHONWARNINGS", "") + ",ignore:resource_tracker"
    others = set(multiprocessing.active_children())
    logging.disable(logging.CRITICAL)
    caught = None
    try:
        with patch_environment(PYTHONWARNINGS=filters.lstrip(",")):
            yield
    except SignalException as error:
        caught = error.sigval
    finally:
        # The launcher loses track of ranks if a signal comes while it starts or stops them.
        with signals_held():
            for rank in set(multiprocessing.active_children()) - others:
                rank.kill()
                rank.join(_EXIT_SECONDS)
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught is not None:
        signal.raise_signal(caught)  # Now it has the effect that it has with one rank.
        raise click.Abort
