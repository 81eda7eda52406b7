"""The manual's whole programs, as they stand."""

import os
import re
import subprocess
import sys
from http.client import HTTPConnection
from unittest import mock

import pytest
import torch
from safetensors.torch import load, save

from tests.zoo import ZOO

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
#: With no C++ compiler to be found, the default compiler is eager.
ENVIRONMENT = {"CXX": "no-compiler", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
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
        exec(first_example(pytestconfig.rootpath / "docs/usage.md"), {})
    assert mock.call.get_device_module(kind).set_device(1) in torch.mock_calls
    torch.distributed.init_process_group.assert_called_once_with(backend)
    diffusers.AutoencoderKL.from_pretrained().to.assert_called_once_with(kind)
    torch.randn().to.assert_called_once_with(kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "launcher"), [("README.md", []), ("docs/usage.md", [*TORCHRUN, "--nproc-per-node=2"])]
)
def test_the_example_runs(tmp_path, pytestconfig, page, launcher):
    example = first_example(pytestconfig.rootpath / page)
    (model,) = re.findall(r'from_pretrained\("(.+?)"\)', example)
    ZOO["sd"].build().save_pretrained(tmp_path / model)  # A folder of that name comes first.
    (tmp_path / "example.py").write_text(example + CHECK)
    done = subprocess.run(
        [sys.executable, *launcher, "example.py"],
        cwd=tmp_path,
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
@torch.no_grad()
def test_the_streaming_server_runs(tmp_path, pytestconfig):
    example, case = first_example(pytestconfig.rootpath / "docs/streaming.md"), ZOO["wan21"]
    (model,) = re.findall(r'from_pretrained\("(.+?)"', example)
    vae, z = case.build(), case.latent(8, 6, 3)
    vae.save_pretrained(tmp_path / model / "vae")
    script = example.replace("ThreadingHTTPServer((", "server = ThreadingHTTPServer((")
    script = script.replace("8000), Clips)", "0), Clips); print(server.server_port); server")
    command, environment = [sys.executable, "-uc", script], os.environ | ENVIRONMENT
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())

            def ask(method, piece=None):
                connection = HTTPConnection("127.0.0.1", port, timeout=300)
                body = None if piece is None else save({"latents": piece.contiguous()})
                connection.request(method, "/clip", body)
                response = connection.getresponse()
                return (
                    load(response.read())["frames"] if response.status == 200 else response.status
                )

            first = ask("POST", z[:, :, :1])
            assert ask("POST", z[:, :, 1:, :4]) == 400
            frames = torch.cat([first, ask("POST", z[:, :, 1:])], 2)
            assert ask("DELETE") == 204
        finally:
            server.kill()
    torch.testing.assert_close(frames, vae.decode(z).sample, rtol=1e-4, atol=1e-4)
