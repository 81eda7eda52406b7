"""Runs a job in new processes that all call, as torchrun's do.

An artifact needs that, as each rank loads its own graphs. So does a trial of ``fxvae check``, whose
crash must not end the command. The job, its outcome, the first failure and the ranks' store are
files in a private folder. The ranks write nothing else, so they can be killed at any time.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import click
import torch
import torch.distributed as dist

from fxvae.cli import console
from fxvae.cli.launch.job import Job, Outcome
from fxvae.errors import GroupError
from fxvae.runtime.devices import claim, start_group, threads_each
from fxvae.support.loopback import loopback_interface, store_in
from fxvae.support.scratch import scratch_folder, signals_held
from fxvae.workers.pool import EXIT_SECONDS
from fxvae.workers.processes import ending, kill, start_child


def launch(job: Job, devices: Sequence[torch.device], timeout: float) -> Outcome:
    """Run the job in a new process for each device. The first one to fail ends them all."""
    click.echo(f"starting {len(devices)} ranks ...", err=True)
    with scratch_folder("fxvae-") as folder, ExitStack() as running:
        torch.save((job, devices, threads_each(len(devices)), timeout), folder / "job")
        processes = []
        with signals_held():
            for rank in range(len(devices)):
                process = start_child(f"{__name__}:run_rank", str(folder), {"rank": rank})
                running.callback(process.wait, EXIT_SECONDS)
                running.callback(kill, process)
                processes.append(process)
        _watch(processes, folder / "failure")
        outcome: Outcome = torch.load(folder / "outcome", weights_only=False)
    return outcome


def _watch(processes: Sequence[subprocess.Popen[bytes]], failure: Path) -> None:
    """Wait until all ranks have succeeded, or one has not. Each limits its waits for the others."""
    while set(statuses := [process.poll() for process in processes]) != {0}:
        # A rank that a signal has ended comes first, as the others fail because of that.
        if failed := [(status, rank) for rank, status in enumerate(statuses) if status]:
            status, rank = min(failed)
            if status > 0 and failure.exists():
                raise GroupError(failure.read_text("utf-8"))
            raise GroupError(f"Rank {rank} {ending(status)}")
        time.sleep(0.1)


def run_rank(folder: str, rank: int) -> NoReturn:
    """Do one rank's part of the job in ``folder``, and exit."""
    try:
        job, devices, threads, seconds = torch.load(Path(folder, "job"), weights_only=False)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(devices)))
        for library in ("GLOO", "NCCL", "HCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", loopback_interface())
        torch.set_num_threads(threads)
        device, timeout = claim(devices[rank].type, devices[rank].index), timedelta(seconds=seconds)
        store = store_in(folder, timeout)
        start_group(device.type, store=store, rank=rank, world_size=len(devices), timeout=timeout)
        with console.plain_warnings():
            if outcome := job.run([device]):
                torch.save(outcome, Path(folder, "outcome"))
        dist.destroy_process_group()
    except Exception as error:
        # Later failures are echoes of the first. A link appears whole, and only once.
        own = Path(folder, f"failure-{rank}")
        with suppress(FileExistsError, FileNotFoundError):
            own.write_text(console.describe(error), "utf-8")
            Path(folder, "failure").hardlink_to(own)
        sys.stderr.flush()
        os._exit(1)  # A normal exit would tear down the group, which can wait for other ranks.
    sys.exit(0)
