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

from tests.manual.pages import ROOT, block, blocks
from tests.zoo import ZOO

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LOCAL = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
#: With no C++ compiler to be found, the default compiler is eager.
NO_COMPILER = LOCAL | {"CXX": "no-compiler"}
#: What a call says when it takes long to compile.
PROGRESS = r"fxvae is .*, \d+ s into this new shape"
UNDER_TORCHRUN = block("multi-gpu.md", "init_process_group")
CHECK = """
import fxvae
with torch.no_grad(), fxvae.observe() as seen:
    vae.decode(z)
    torch.testing.assert_close(image, AutoencoderKL.decode(vae, z).sample, rtol=1e-4, atol=1e-4)
assert seen.was_split
"""
CHECK_KERNELS = """
from fxvae.targets.schedule import kernel_cache
assert seen.explanation.kernels and kernel_cache._loaded
"""


@pytest.mark.parametrize(("kind", "backend"), [("cpu", "gloo"), ("cuda", "nccl"), ("npu", "hccl")])
def test_the_example_puts_model_input_and_group_on_the_ranks_device(kind, backend, monkeypatch):
    """Torch and diffusers are mocks that report one kind of machine."""
    torch, diffusers = mock.MagicMock(), mock.MagicMock()
    torch.cuda.is_available.return_value = kind == "cuda"
    if kind != "npu":
        del torch.npu
    torch.distributed.get_default_backend_for_device = {kind: backend}.get
    modules = {"torch": torch, "torch.distributed": torch.distributed, "diffusers": diffusers}
    monkeypatch.setenv("LOCAL_RANK", "1")
    with mock.patch.dict(sys.modules, modules):
        exec(UNDER_TORCHRUN, {})
    assert mock.call.get_device_module(kind).set_device(1) in torch.mock_calls
    torch.distributed.init_process_group.assert_called_once_with(backend)
    diffusers.AutoencoderKL.from_pretrained().to.assert_called_once_with(kind)
    torch.randn().to.assert_called_once_with(kind)


def run_example(example, folder, ending, environment, launcher=()):
    (model,) = re.findall(r'from_pretrained\("(.+?)"\)', example)
    ZOO["sd"].build().save_pretrained(folder / model)  # A folder of that name comes first.
    (folder / "example.py").write_text(example + ending)
    done = subprocess.run(
        [sys.executable, *launcher, "example.py"],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.mark.slow
def test_the_first_example_runs_compiled_kernels_and_warns_of_nothing(tmp_path):
    said = run_example(blocks("README.md")[0], tmp_path, CHECK + CHECK_KERNELS, LOCAL)
    assert not [line for line in said.splitlines() if not re.match(PROGRESS, line)]


@pytest.mark.slow
def test_the_example_for_torchrun_runs_with_no_compiler(tmp_path):
    run_example(UNDER_TORCHRUN, tmp_path, CHECK, NO_COMPILER, [*TORCHRUN, "--nproc-per-node=2"])


@pytest.mark.slow
@torch.no_grad()
def test_the_streaming_server_runs(tmp_path):
    example = (ROOT / "examples/streaming_server.py").read_text()
    case = ZOO["wan21"]
    (model,) = re.findall(r'from_pretrained\("(.+?)"', example)
    vae, z = case.build(), case.latent(8, 6, 3)
    vae.save_pretrained(tmp_path / model / "vae")
    script = example.replace("ThreadingHTTPServer((", "server = ThreadingHTTPServer((")
    script = script.replace("8000), Clips)", "0), Clips); print(server.server_port); server")
    command, environment = [sys.executable, "-uc", script], os.environ | NO_COMPILER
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
