import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_pipelines_under_torchrun_give_what_one_device_does():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    with subprocess.Popen(
        [sys.executable, *torchrun, "--nproc-per-node", "2", "-m", "tests.frontend.pipelines"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=500)
        finally:
            process.terminate()  # Torchrun then stops its ranks.
    assert process.returncode == 0, output
    for check in ("text_to_image", "image_to_video"):
        assert all(f"{check} holds on rank {rank}" in output for rank in range(2)), output
