"""The README's example, as it stands, under torchrun."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest

from tests.zoo import ZOO

CHECK = """
import fxvae
with torch.no_grad(), fxvae.observe() as seen:
    vae.decode(z)
    torch.testing.assert_close(image, AutoencoderKL.decode(vae, z).sample, rtol=1e-4, atol=1e-4)
assert seen.was_split
"""


def first_example(page):
    return re.search(r"```python\n(.*?)```", page.read_text(), re.S)[1]


@pytest.mark.parametrize(("kind", "backend"), [("cpu", "gloo"), ("cuda", "nccl"), ("npu", "hccl")])
def test_the_example_puts_model_input_and_group_on_the_ranks_device(
    kind, backend, monkeypatch, pytestconfig
):
    """Torch and diffusers are mocks that report one kind of machine."""
    torch, diffusers = mock.MagicMock(), mock.MagicMock()
    torch.cuda.is_available.return_value = kind == "cuda"
    if kind != "npu":
        del torch.npu
    torch.distributed.get_default_backend_for_device = {kind: backend}.get
    modules = {"torch": torch, "torch.distributed": torch.distributed, "diffusers": diffusers}
    monkeypatch.setenv("LOCAL_RANK", "1")
    with mock.patch.dict(sys.modules, modules):
        exec(first_example(pytestconfig.rootpath / "README.md"), {})
    assert mock.call.get_device_module(kind).set_device(1) in torch.mock_calls
    torch.distributed.init_process_group.assert_called_once_with(backend)
    diffusers.AutoencoderKL.from_pretrained().to.assert_called_once_with(kind)
    torch.randn().to.assert_called_once_with(kind)


@pytest.mark.slow
def test_the_example_runs(tmp_path, pytestconfig):
    example = first_example(pytestconfig.rootpath / "README.md")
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
