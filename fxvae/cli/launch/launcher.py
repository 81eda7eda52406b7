"""Starting ranks on this machine, through the launcher that torchrun uses.

The job, its outcome and the first failure travel as files in a private folder: tensors passed as
arguments would need shared memory, of which a container has little.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import click
import torch
from accelerate.utils import patch_environment
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from fxvae.cli import console
from fxvae.cli.launch import devices
from fxvae.cli.launch.job import Job, Outcome
from fxvae.errors import GroupError
from fxvae.support.loopback import LOOPBACK, loopback_interface, loopback_store


def launch(job: Job, device_type: str, ranks: int, timeout: timedelta) -> Outcome:
    """Run the job in ``ranks`` new processes. The first one to fail ends them all."""
    click.echo(f"starting {ranks} ranks ...", err=True)
    cores = torch.get_num_threads()
    threads = cores if "OMP_NUM_THREADS" in os.environ else max(1, cores // ranks)
    with tempfile.TemporaryDirectory(prefix="fxvae-") as name, _contained():
        folder = Path(name)
        torch.save(job, folder / "job")
        store = loopback_store(timeout)  # The launcher shares it.
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=folder.name,
            rdzv_backend="static",
            rdzv_endpoint=f"{LOOPBACK}:{store.port}",
            rdzv_configs={"rank": 0},
            local_addr=LOOPBACK,
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=name),
        )
        try:
            elastic_launch(config, _rank_main)(folder, device_type, threads, timeout)
        except ChildFailedError as error:
            raise GroupError(_cause(error, folder)) from None
        except SignalException:
            raise click.Abort from None
        outcome: Outcome = torch.load(folder / "outcome", weights_only=False)
    return outcome


def _rank_main(folder: Path, device_type: str, threads: int, timeout: timedelta) -> None:
    # On Ctrl-C the parent speaks for all. A rank also gets this signal when the parent dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(threads)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface())
    try:
        with console.plain_warnings(), devices.joined(device_type, timeout) as device:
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


def _cause(error: ChildFailedError, folder: Path) -> str:
    rank, failure = error.get_first_failure()
    if failure.exitcode < 0:
        hint = " The system may be out of memory." if failure.exitcode == -signal.SIGKILL else ""
        return f"Rank {rank} was ended by {failure.signal_name()}.{hint}"
    if (folder / "failure").exists():
        return (folder / "failure").read_text("utf-8")
    return f"Rank {rank} exited with status {failure.exitcode}."


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Silence the launcher's logs, and undo its signal handlers afterwards."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
    handlers = {number: signal.getsignal(number) for number in numbers}
    # Multiprocessing frees the locks of a rank that was killed, and then warns that it did.
    filters = os.environ.get("PYTHONWARNINGS", "") + ",ignore:resource_tracker"
    logging.disable(logging.CRITICAL)
    try:
        with patch_environment(PYTHONWARNINGS=filters.lstrip(",")):
            yield
    finally:
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)
