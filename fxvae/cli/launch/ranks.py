"""The ranks of a command: this process with any workers that it starts, or those of torchrun."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fxvae.cli import console, outputs
from fxvae.cli.flags import RunFlags, SplitFlags
from fxvae.errors import GroupError, OptionError
from fxvae.options import Options
from fxvae.support.messages import counted

if TYPE_CHECKING:
    import torch

    from fxvae.cli.launch.job import Job, Outcome


class Ranks:
    """Checks the flags that say where a job runs, and runs it there."""

    def __init__(self, split: SplitFlags, run: RunFlags) -> None:
        self._split, self._run = split, run
        self._options = Options.parse(split.options)
        self._is_in_torchrun = {"RANK", "WORLD_SIZE"} <= os.environ.keys()
        #: This process's device, and then those of the ranks that it starts.
        self.devices: list[torch.device] = []

    @contextlib.contextmanager
    def preparing(self, output: Path, inputs: Iterable[Path | None]) -> Iterator[None]:
        """Wrap the checks before ``run``. Under torchrun, one rank's failure is raised on all."""
        with self._join() if self._is_in_torchrun else contextlib.nullcontext():
            if console.is_first_rank():
                outputs.check_writable(output, inputs)
            yield

    def choose_devices(self) -> None:
        """Find a device for each rank. That imports torch, so quicker checks should come first."""
        from fxvae.runtime import devices

        if self._is_in_torchrun:
            return
        if not self._run.devices:
            count = self._split.world_size(default=1)
            kind = devices.choose(self._run.device, count)
            self.devices = [devices.numbered(kind, index) for index in range(count)]
            return
        self.devices = devices.chosen_devices(self._run.devices)
        count, kind = len(self.devices), self.devices[0].type
        if self._split.ranks not in (None, count) or self._run.device not in ("auto", kind):
            raise OptionError(
                f"--devices gives {counted(count, 'rank')} on {kind}. Leave out --ranks and "
                "--device, which say otherwise."
            )
        replace(self._split, ranks=count).world_size(count)

    def run(self, job: Job) -> Outcome | None:
        """Run the job on every rank. Under torchrun, only the first has an outcome."""
        import torch.distributed as dist

        from fxvae.cli.launch import launcher
        from fxvae.runtime.devices import claim

        first, *others = self.devices
        if others and job.needs_all_to_call():
            click.echo(f"starting {len(self.devices)} ranks ...", err=True)
            with launcher.launched(job, self.devices, self._options.timeout) as processes:
                processes.ask("run_as_rank", self.devices)
                launched: Outcome = processes.answer()
            return launched
        claim(first.type, first.index)
        outcome = job.run(self.devices)
        if self._is_in_torchrun:  # Not after a failure, when it could wait for a lost rank.
            dist.destroy_process_group()
        return outcome

    def _join(self) -> contextlib.AbstractContextManager[object]:
        """Join torchrun's ranks. Return a block that they all finish, or all raise in."""
        import torch.distributed as dist

        from fxvae.runtime import devices
        from fxvae.runtime.sync.consistency import sync_call
        from fxvae.runtime.sync.groups import find_group

        count = int(os.environ["WORLD_SIZE"])
        if self._run.devices:
            raise OptionError("--devices starts ranks of its own. Under torchrun, leave it out.")
        if self._split.ranks not in (None, count):
            raise OptionError(
                f"--ranks is {self._split.ranks}, but torchrun started {count}. Leave --ranks out."
            )
        self._options.check_grid(count)
        kind = devices.choose(self._run.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.devices = [devices.claim(kind, int(os.environ.get("LOCAL_RANK", 0)))]
        timeout = timedelta(seconds=self._options.timeout)
        try:
            store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
            # Torchrun's store still has the keys of the ranks that it started before a restart.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            store = dist.PrefixStore(f"fxvae-cli/{attempt}", store)
            devices.start_group(kind, store=store, rank=rank, world_size=count, timeout=timeout)
        except (RuntimeError, ValueError) as error:
            raise GroupError(
                f"RANK and WORLD_SIZE are set, but the ranks did not all meet: {error}"
            ) from error
        return sync_call(find_group(None), self._options.timeout)
