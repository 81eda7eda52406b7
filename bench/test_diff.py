"""How the time of ``fxvae diff`` grows with the clip."""

import resource
import statistics
import subprocess
import sys

import pytest

MOST_GROWTH = 1.5


def cpu_seconds(frames):
    """The command computes on one core, so its CPU time is its time on an idle machine."""
    flags = f"--model wan2.1 --size 1280x720 --frames {frames} --ranks 8"
    command = [sys.executable, "-m", "fxvae", "diff", *flags.split()]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True, timeout=1800)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.mark.timeout(3600)
def test_a_long_clip_costs_little_more_than_a_short_one(rounds, report):
    runs = [(cpu_seconds(21), cpu_seconds(81)) for _ in range(rounds)]
    short, long = map(statistics.median, zip(*runs, strict=True))
    report(
        f"fxvae diff of Wan at 720p on 8 ranks: {short:.1f} s of CPU for 21 frames and "
        f"{long:.1f} s for 81, {long / short:.2f}× as much"
    )
    assert long <= MOST_GROWTH * short
