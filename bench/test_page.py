"""The page of a full clip on 8 ranks: how long it takes to open, and to answer."""

import statistics
import subprocess
import sys
import time

import pytest

from tests.debug.chromium import chromium

MOST_SECONDS = 1.5
#: Resolves once the browser has painted what is pending.
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


@pytest.mark.timeout(3600)
def test_a_full_clip(tmp_path, rounds, report):
    path, start = tmp_path / "diff.html", time.perf_counter()
    flags = "--model wan2.1 --size 1280x720 --frames 81 --ranks 8"
    command = [sys.executable, "-m", "fxvae", "diff", *flags.split(), "--html", path]
    subprocess.run(command, check=True, capture_output=True, timeout=1800)
    report(
        f"a page of {path.stat().st_size / 1e6:.0f} MB, made in {time.perf_counter() - start:.0f} s"
    )
    actions = {
        "open": lambda page: page.goto(path.as_uri()),
        "go to the peak": lambda page: page.click("#peak-after"),
        "change the rank": lambda page: page.click("#show-0-5"),
        "change the stage": lambda page: page.select_option("#after-stage", "compiled"),
        "search": lambda page: page.fill("#search", "conv2"),
        "filter": lambda page: page.click("#chip-0-2"),
    }
    times = {name: [] for name in actions}
    with chromium() as browser:
        for _ in range(rounds):
            page = browser.new_page(viewport={"width": 1440, "height": 900}, offline=True)
            for name, act in actions.items():
                start = time.perf_counter()
                act(page)
                page.evaluate(PAINTED)
                times[name].append(time.perf_counter() - start)
            page.close()
    medians = {name: statistics.median(each) for name, each in times.items()}
    report(", ".join(f"{name} {seconds:.2f} s" for name, seconds in medians.items()))
    assert max(medians.values()) <= MOST_SECONDS
