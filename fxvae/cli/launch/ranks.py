"""The ranks of a command: this process alone, one of torchrun's, or ones that it starts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from fxvae.cli import console, outputs
from fxvae.cli.flags import SplitFlags
from fxvae.errors import GroupError, OptionError
from fxvae.options import Options

if TYPE_CHECKING:
    from torch.distributed import Store

    from fxvae.cli.launch.job import Job, Outcome


class Ranks:
    def __init__(self, flags: SplitFlags) -> None:
        self._flags = flags
        self._store: Store | None = None
        self._launched = {"RANK", "WORLD_SIZE"} <= os.environ.keys()
        self._count = int(os.environ["WORLD_SIZE"]) if self._launched else 1
        self._timeout = timedelta(seconds=Options().timeout)

    @contextlib.contextmanager
    def preparing(self, output: Path, inputs: Iterable[Path | None]) -> Iterator[None]:
        """Wrap the checks before ``run``. Under torchrun, one rank's failure is raised on all."""
        try:
            self._check_flags()
            if console.is_first_rank():
                outputs.check_writable(output, inputs)
            yield
        except Exception as error:
            if self._launched:
                with contextlib.suppress(GroupError):
                    self._agree(console.describe(error))
            raise
        if self._launched:
            self._agree("")

    def device_type(self, requested: str) -> str:
        from fxvae.cli.launch import devices

        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self._launched else self._count
        return devices.choose(requested, local)

    def run(self, job: Job, device_type: str) -> Outcome | None:
        """Run the job on every rank. Under torchrun, only the first has an outcome."""
        from fxvae.cli.launch import devices, launcher

        if self._launched:
            with devices.joined(device_type, self._timeout, self._store) as device:
                return job.run(device)
        if self._count == 1:
            return job.run(devices.claim(device_type, 0))
        return launcher.launch(job, device_type, self._count, self._timeout)

    def _check_flags(self) -> None:
        options = Options.parse(self._flags.options)
        self._timeout = timedelta(seconds=options.timeout)
        if not self._launched:
            self._count = self._flags.world_size(default=1)
        elif self._flags.ranks not in (None, self._count):
            raise OptionError(
                f"--ranks is {self._flags.ranks}, but torchrun started {self._count}. "
                "Leave --ranks out."
            )
        options.check_grid(self._count)

    def _agree(self, failure: str) -> None:
        """Tell the other ranks how preparation went, and raise if it went badly on any."""
        import torch.distributed as dist

        try:
            store, rank, count = next(dist.rendezvous("env://", timeout=self._timeout))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = dist.PrefixStore(f"fxvae-cli/{attempt}", store)
            self._store.set(f"prepared/{rank}", failure)
            failures = [self._store.get(f"prepared/{other}").decode() for other in range(count)]
        except (RuntimeError, ValueError) as error:
            raise GroupError(
                f"RANK and WORLD_SIZE are set, but the ranks did not all meet: {error}"
            ) from error
        for other, message in enumerate(failures):
            if message:
                raise GroupError(f"On rank {other}: {message}")
