"""Start-up on Ascend, over the stand-in that ``make ascend-wheel`` builds.

Run it with ``--baseline c780170``. For the authors' own class, set UPSTREAM as for
``make test-upstream``.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STAND_IN = ROOT / ".vendor/ascend"
LARGEST_SHARE_OF_TIME, MOST_GRAPHS, LARGEST_SHARE_OF_NODES = 1 / 3, 6, 1 / 2

pytestmark = [
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not STAND_IN.exists(), reason="run make ascend-wheel first"),
]


def calls(source, cache, *arguments):
    """What ascend_start.py prints in a new process, with the fxvae in the folder ``source``."""
    environment = os.environ | {
        "PYTHONPATH": f"{source}:{STAND_IN / 'site'}",
        "LD_LIBRARY_PATH": str(STAND_IN / "lib"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", ROOT / "bench/ascend_start.py", *arguments]
    printed = subprocess.check_output(command, env=environment, text=True, timeout=1800)
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("code", ["diffusers", "authors"])
@pytest.mark.parametrize("model", ["wan2.1", "wan2.2"])
def test_a_long_clip(model, code, baseline, tmp_path, report):
    flags = ["--authors", f"{os.environ.get('UPSTREAM')}/Wan2.2"] if code == "authors" else []
    if flags and "UPSTREAM" not in os.environ:
        pytest.skip("UPSTREAM is not set")
    (before,) = calls(baseline, tmp_path, model, "21", *flags)
    first, shorter = calls(ROOT, tmp_path, model, "21", "13", *flags)
    (restart,) = calls(ROOT, tmp_path, model, "21", *flags)
    share = (first["seconds"] + restart["seconds"]) / 2 / before["seconds"]
    report(
        f"{model}, {code}: {first['seconds']:.0f} s and {len(first['graphs'])} graphs, against "
        f"{before['seconds']:.0f} s and {len(before['graphs'])}: {share:.2f} of the time. "
        f"Another length takes {shorter['seconds']:.1f} s."
    )
    assert len(first["graphs"]) <= MOST_GRAPHS
    assert not shorter["graphs"]
    assert restart["graphs"] == [graph | {"is_cached": True} for graph in first["graphs"]]
    assert share <= LARGEST_SHARE_OF_TIME


def test_the_nodes_of_flux(baseline, tmp_path, report):
    before, now = (
        sum(graph["nodes"] for graph in calls(source, tmp_path, "flux", "1")[0]["graphs"])
        for source in (baseline, ROOT)
    )
    report(f"flux: {now} GE nodes, against {before}")
    assert now <= LARGEST_SHARE_OF_NODES * before
