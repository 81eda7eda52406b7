"""ComfyUI loads the node, and its own nodes, model management and retry in tiles use the VAE."""

import asyncio
import gc
import sys
from unittest import mock

import pytest
import torch

import fxvae
from tests.models.served import misbehave
from tests.splitting import relative_error
from tests.upstream.frameworks.common import repository, split_over
from tests.workers.processes import assert_end, workers_of


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    sys.path.insert(0, str(repository("ComfyUI")))
    sys.modules["torchaudio"] = mock.MagicMock(__spec__=mock.Mock())
    from comfy.cli_args import args

    args.cpu = args.use_pytorch_cross_attention = True
    import nodes

    file = tmp_path_factory.mktemp("custom_nodes") / "fxvae_node.py"
    file.write_text("from fxvae.frameworks.comfyui import *\n")
    assert asyncio.run(nodes.load_custom_node(str(file)))
    return nodes


@pytest.fixture
def vae(nodes):
    import comfy.sd

    shape = {"ch": 32, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1, "attn_resolutions": []}
    shape |= {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3}
    made = comfy.sd.VAE({}, config={"params": {"embed_dim": 4, "ddconfig": shape}})
    torch.manual_seed(0)
    for weight in made.first_stage_model.parameters():
        torch.nn.init.normal_(weight, 0, 0.1)
    return made


def split(nodes, vae, devices):
    node = nodes.NODE_CLASS_MAPPINGS["FxvaeSplitVae"]()
    return getattr(node, node.FUNCTION)(vae=vae, devices=devices)[0]


@torch.inference_mode()
def test_the_node_gives_a_vae_that_is_split(nodes, vae):
    from comfy import model_management

    latents = {"samples": torch.randn(1, 4, 12, 8)}

    def decoded(vae):
        return nodes.VAEDecode().decode(vae, latents)[0]

    def check():
        with split_over(3):
            actual = decoded(ours)
        with fxvae.observe() as seen:
            assert relative_error(actual, decoded(vae)) < 1e-4
        assert not seen.was_split
        return actual

    ours = split(nodes, vae, "cpu, cpu, cpu")
    picture = check()
    assert vae.patcher in model_management.loaded_models()
    assert ours.get_sd().keys() == vae.get_sd().keys()
    torch.manual_seed(0)
    with split_over(3):
        actual = ours.encode(picture)
    torch.manual_seed(0)
    assert relative_error(actual, vae.encode(picture)) < 1e-4

    model_management.unload_all_models()
    name = "decoder.conv_in.weight"
    vae.patcher.add_patches({name: (torch.randn_like(vae.get_sd()[name]),)})
    assert relative_error(check(), picture) > 1e-2

    workers = workers_of()
    ours = None
    gc.collect()
    assert_end(workers)


@torch.inference_mode()
def test_a_worker_that_runs_out_of_memory_leads_to_the_retry_in_tiles(nodes, vae):
    def overflow(_, args):
        return misbehave(args[0], "memory", 1) if args[0].shape[-1] > 128 else args

    z = torch.randn(1, 4, 4, 130)
    vae.first_stage_model.decoder.register_forward_pre_hook(overflow)
    ours = split(nodes, vae, "cpu cpu")
    ours.decode_tiled_ = retry = mock.Mock(wraps=ours.decode_tiled_)
    with fxvae.observe() as seen:
        actual = ours.decode(z)
    retry.assert_called_once()
    assert seen.was_split
    assert relative_error(actual, vae.decode_tiled_(z).movedim(1, -1)) < 1e-4


@pytest.mark.parametrize("devices", ["", "gpu", "cuda:9", "cpu; rm"])
def test_bad_devices_are_refused(nodes, vae, devices):
    with pytest.raises(fxvae.OptionError):
        split(nodes, vae, devices)
