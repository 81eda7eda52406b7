"""The ComfyUI node, on mocks that have ComfyUI's habits."""

import copy
import os
import runpy
import subprocess
import sys
import threading
import tomllib
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxvae
from fxvae import targets
from tests.models.decoder import assert_exact, assert_split_and_exact, latent

ROOT = Path(__file__).parents[2]


class Chunked(nn.Module):
    """Keeps its caches by thread, and fills a buffer piece by piece, as ComfyUI's LTX does."""

    comfy_has_chunked_io = True

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.caches, self.fused_norm = nn.Conv2d(2, 2, 3, padding=1), {}, True

    def decode_output_shape(self, shape):
        return shape

    def decode(self, z, output_buffer):
        for start in (0, 2):
            self.caches[threading.get_ident()] = self.conv(z[:, start : start + 2])
            output_buffer[:, start : start + 2].copy_(self.caches.pop(threading.get_ident()))
        return output_buffer.add_(self.fused_norm)

    def encode(self, x, device=None):
        return self.conv(x[:, :2].to(device=device))


def comfy_vae(is_dynamic=False):
    patcher = mock.Mock(model=Chunked(), is_dynamic=lambda: is_dynamic)
    patcher.clone = lambda disable_dynamic: SimpleNamespace(model=copy.deepcopy(patcher.model))
    estimates = dict.fromkeys(("memory_used_decode", "memory_used_encode"), lambda: 8)
    settings = {"device": torch.device("cpu"), "vae_dtype": torch.float32, **estimates}
    return SimpleNamespace(patcher=patcher, throw_exception_if_invalid=lambda: None, **settings)


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setenv("FXVAE_OPTIONS", '{"compiler": "eager"}')
    return runpy.run_path(str(ROOT / "comfyui/__init__.py"))["NODE_CLASS_MAPPINGS"][
        "FxvaeSplitVae"
    ]()


@torch.inference_mode()
def test_a_vae_that_loads_on_demand_and_fills_a_buffer_is_split_in_one_graph(node):
    vae, z, out = comfy_vae(is_dynamic=True), latent(), torch.empty(1, 4, 9, 7)
    expected = vae.patcher.model.decode(z, out.clone()) - 1
    vae.patcher.model.double()  # As in the file.
    (split,) = node.split(vae, "cpu, cpu")
    model = split.first_stage_model
    assert assert_split_and_exact(model.decode, expected, z, output_buffer=out).graphs == 1
    assert_exact(out, expected)
    assert_split_and_exact(model.encode, expected[:, :2], z, device=vae.device)
    assert split.patcher.model.fused_norm
    assert vae.patcher.model.conv.weight.dtype == torch.float64


def test_weights_that_cannot_be_loaded_whole_are_refused(node):
    vae = comfy_vae(is_dynamic=True)
    vae.patcher.cached_patcher_init = None
    with pytest.raises(fxvae.InputError, match="--disable-dynamic-vram"):
        node.split(vae, "cpu")


def test_fused_kernels_are_split_by_their_reference_code(monkeypatch):
    def norm(x: Tensor) -> Tensor:
        return F.pad(F.silu(F.group_norm(x, 2)), (1, 1, 1, 1))

    def rotate(x: Tensor) -> None:
        x.copy_(x.flip(1))

    references = ModuleType("eager")
    references.group_norm_mock, references.apply_rope_mock = norm, lambda x: x.flip(1)
    monkeypatch.setitem(sys.modules, "comfy_kitchen.backends.eager", references)
    fused = torch.library.custom_op("comfy_kitchen::group_norm_mock", norm, mutates_args=())
    fused.register_fake(norm)
    in_place = torch.library.custom_op(
        "comfy_kitchen::apply_rope_mock_", rotate, mutates_args=["x"]
    )

    def decode(z):
        in_place(x := fused(z))
        return x

    options = {"world_size": 3, "compiler": "eager", "on_unsupported": "error"}
    assert_exact(fxvae.simulate(decode, latent(), **options), decode(latent()))


def test_the_node_pack_has_what_the_registry_asks_for():
    pack, own = (tomllib.loads((ROOT / x / "pyproject.toml").read_text()) for x in ("comfyui", ""))
    assert pack["project"]["version"] == own["project"]["version"]
    assert (
        pack["project"]["dependencies"] == (ROOT / "comfyui/requirements.txt").read_text().split()
    )
    assert pack["tool"]["comfy"].keys() >= {"PublisherId", "DisplayName"}


def test_on_windows_several_devices_are_refused_and_a_gpu_needs_no_triton(node, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(targets, "has_triton", lambda: False)
    with pytest.raises(fxvae.OptionError, match="Windows"):
        node.split(comfy_vae(), "cpu, cpu")
    assert targets._default_compiler(torch.device("cuda")) == "eager"


WITHOUT_POSIX = """
import os, signal, diffusers.hooks, torch._dynamo
for name in "fork register_at_fork killpg geteuid getuid sched_getaffinity".split():
    delattr(os, name)
del signal.SIGKILL
from fxvae.frameworks.comfyui import SplitVae
from tests.frameworks.test_comfyui import comfy_vae, latent
(split,) = SplitVae().split(comfy_vae(), "cpu")
with torch.inference_mode():
    assert split.first_stage_model.decode(latent()).shape == (1, 4, 9, 7)
"""


@pytest.mark.exhaustive
def test_one_device_needs_none_of_the_calls_that_windows_lacks():
    environment = os.environ | {"USERNAME": "user", "FXVAE_OPTIONS": '{"compiler": "eager"}'}
    command = [sys.executable, "-c", WITHOUT_POSIX]
    subprocess.run(command, check=True, cwd=ROOT, env=environment, timeout=300)
