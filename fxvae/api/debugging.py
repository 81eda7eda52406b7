"""Has running calls write a report of each plan, if ``FXVAE_DEBUG_DIR`` names a folder."""

from __future__ import annotations

import os

from fxvae.driver.partitioned import PartitionedProgram
from fxvae.runtime.loading import plan_listeners


def report_plans_on_request() -> None:
    """Watch the plans that this process compiles from now on."""
    plan_listeners.add(_report)


def _report(planned: PartitionedProgram) -> None:
    if folder := os.environ.get("FXVAE_DEBUG_DIR"):
        from fxvae.debug.live import write_report

        write_report(folder, planned)
