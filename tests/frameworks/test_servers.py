"""The recipes for SGLang, vLLM-Omni and xDiT, on mocks that have those frameworks' habits."""

import enum
import functools
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fxvae
from fxvae.frameworks import sglang
from fxvae.frameworks.omni_loading import splitting_decode
from fxvae.frontend.methods import SplitMethod
from tests.models.decoder import assert_exact, assert_split_and_exact
from tests.models.looping import Looping, latents
from tests.ranks import on_ranks


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("FXVAE_OPTIONS", '{"compiler": "eager", "timeout": 120}')


class Vae(Looping):
    """Its tiles are off by one."""

    supports_decode_on_frames, use_tiling = True, False

    def decode(self, z, on_frames=None):
        return super().decode(z) + self.use_tiling

    def encode(self, x):
        return self.conv(x) + self.use_tiling

    def encode_tile_split(self):
        """vLLM-Omni shares the encode of a VAE that has this."""

    def decode_with_chunks(self, z, *, on_chunk):
        raise AssertionError("It would run on one rank.")


def loaded_by_sglang(explicit, residency=None):
    pipeline = SimpleNamespace(vae_config=SimpleNamespace(), vae_tiling=True)
    args = mock.Mock(pipeline_config=pipeline, is_arg_explicitly_set=explicit.__contains__)
    args.explicit_residency_mode.return_value = residency
    loader, distributed = mock.Mock(structural_component_type=str), mock.Mock()
    distributed.get_decode_parallel_group_coordinator().device_group = None
    with mock.patch.dict(sys.modules, {"sglang.multimodal_gen.runtime.distributed": distributed}):
        vae, _ = sglang._load(lambda *_: (Vae(), 0), loader, "", args, "vae")
    vae.use_tiling = True  # As each of its stages does by default.
    return vae, args


@torch.no_grad()
def test_sglang_keeps_the_vae_resident_and_untiled_unless_the_user_asks():
    z, expected = latents(2), Vae().decode(latents(2))
    vae, args = loaded_by_sglang([])
    args.require_component_resident.assert_called_once()
    assert_exact(vae.decode(z), expected)
    assert vae.use_tiling  # Its encode is not split, and so may need the tiles.
    vae, args = loaded_by_sglang(["vae_tiling"], "layerwise-offload")
    args.require_component_resident.assert_not_called()
    assert_exact(vae.decode(z), expected + 1)


def test_sglang_sends_refined_latents_to_all_ranks_that_decode():
    ways = enum.Enum("Way", "REPLICATED MAIN_RANK_ONLY MAIN_RANK_ONLY_AND_SEND_TO_OTHERS")
    found = [sglang._sent_to_every_rank(lambda _, way: way, None, way).value for way in ways]
    assert found == [1, 3, 3]


def _sglang_hands_on_frames():
    (vae, _), z, early = loaded_by_sglang([]), latents(7), []
    expected = Vae().decode(z)
    with fxvae.observe() as seen:

        def on_frames(frames):
            early.append((frames, sum(seen.explanation.work)))

        assert_exact(vae.decode(z, on_frames=None if dist.get_rank() else on_frames), expected)
    assert seen.was_split
    if not dist.get_rank():
        assert_exact(torch.cat([frames for frames, _ in early], 2), expected)
        assert early[0][1] < early[-1][1]


class Staged:
    """A pipeline of vLLM-Omni's with pipeline parallelism."""

    def __init__(self):
        self.vae = Vae()
        self.vae.use_tiling, self.vae.is_distributed_enabled = True, lambda: True
        self._wrapped_vae_decode()

    def _wrapped_vae_decode(self):
        vae, decode = self.vae, self.vae.decode

        @functools.wraps(decode)
        def on_the_first_stage(z):
            return decode(z) if vae.is_distributed_enabled() or not dist.get_rank() else (None,)

        vae.decode = on_the_first_stage


def _vllm_omni_in_stages():
    sizes = {"data_parallel_size": 1, "vae_patch_parallel_size": 2, "pipeline_parallel_size": 2}
    config = SimpleNamespace(parallel_config=SimpleNamespace(**sizes), vae_use_tiling=False)
    runner, z, chunks = SimpleNamespace(), latents(7), []
    with splitting_decode(runner, config, {"compiler": "eager", "timeout": 120}):
        runner.pipeline = Staged()
    vae, expected = runner.pipeline.vae, Vae().decode(z)
    assert_split_and_exact(vae.decode, expected[:, :, :2], z[:, :, :2])
    assert_split_and_exact(vae.encode, Vae().encode(z), z)
    with fxvae.observe() as seen:
        vae.decode_with_chunks(z, on_chunk=chunks.append)
    assert seen.was_split
    if dist.get_rank():
        assert not chunks
    else:
        assert len(chunks) > 1
        assert_exact(torch.cat(chunks, 2), expected)


def _on_two_ranks():
    _sglang_hands_on_frames()
    _vllm_omni_in_stages()


def test_all_ranks_take_part_and_frames_leave_as_they_are_made():
    on_ranks(2, _on_two_ranks)


class Wrapper:
    """A pipeline of xDiT's own, as FLUX.2's under PipeFusion."""

    def __init__(self):
        self.vae = Vae()

    def use_naive_forward(self):
        return False

    def __call__(self, z):
        return self.vae.decode(z) if self.is_dp_last_group() else None


class Sharing(Wrapper):
    def __call__(self, z):
        return self.vae.decode(self.gather_broadcast_latents(z))


class Model:
    capabilities = SimpleNamespace(use_parallel_vae_encoder=True)

    def __init__(self, config):
        self.decode_pipe = mock.Mock()

    def _decoding_vaes(self):
        return [self.pipe.vae]

    def _enable_options(self):
        pass


@pytest.fixture
def xdit_model(monkeypatch):
    xfuser = mock.Mock(xFuserPipelineBaseWrapper=Wrapper)
    xfuser.get_model_replica_group().device_group = None
    for name in ("models.runner_models.base_model", "pipelines.base_pipeline"):
        monkeypatch.setitem(sys.modules, f"xfuser.model_executor.{name}", xfuser)
    monkeypatch.setitem(sys.modules, "xfuser.core.distributed", xfuser)
    xdit = importlib.import_module("fxvae.frameworks.xdit")

    def made(pipe, use_parallel_vae):
        config = SimpleNamespace(vae_parallel_size=0, use_parallel_vae=use_parallel_vae)
        model = type("Flux2", (xdit._SplitDecode, Model), {})(config)
        model.pipe = pipe
        model._enable_options()
        return model

    yield made
    del sys.modules[xdit.__name__]


@pytest.mark.parametrize("is_asked", [False, True])
def test_xdit_loses_none_of_the_work_that_it_would_share(xdit_model, is_asked):
    model = xdit_model(Sharing(), is_asked)
    assert isinstance(model.pipe.vae.decode, SplitMethod)
    assert isinstance(model.pipe.vae.encode, SplitMethod) == is_asked
    assert (model.decode_pipe.diffusion_decoder._parallel_decode is True) == is_asked


def test_xdit_leaves_a_decode_on_one_rank_alone_and_says_so(xdit_model):
    with pytest.warns(fxvae.FxvaeWarning, match="splits nothing in Flux2"):
        model = xdit_model(Wrapper(), False)
    assert not isinstance(model.pipe.vae.decode, SplitMethod)
