"""The README's example, as it stands, under torchrun."""

import os
import re
import subprocess
import sys

import pytest

from tests.zoo import ZOO

CHECK = """
import fxvae
with torch.no_grad(), fxvae.observe() as seen:
    vae.decode(z)
    torch.testing.assert_close(image, AutoencoderKL.decode(vae, z).sample, rtol=1e-4, atol=1e-4)
assert seen.was_split
"""


@pytest.mark.slow
def test_the_example(tmp_path, pytestconfig):
    (example,) = re.findall(
        r"```python\n(.*?)```", (pytestconfig.rootpath / "README.md").read_text(), re.S
    )
    (model,) = re.findall(r'from_pretrained\("(.+?)"\)', example)
    ZOO["sd"].build().save_pretrained(tmp_path / model)  # A folder of that name comes first.
    (tmp_path / "example.py").write_text(example + CHECK)
    # With no C++ compiler to be found, the default compiler is eager.
    environment = {"CXX": str(tmp_path / "none"), "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *torchrun, "--nproc-per-node", "2", "example.py"],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
