"""ComfyUI loads the node, and its own nodes, model management and retry in tiles use the VAE."""

import asyncio
import copy
import gc
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fxvae
from tests.models.served import misbehave
from tests.splitting import relative_error
from tests.upstream.frameworks.common import repository, split_over, unbroken_bytes
from tests.workers.processes import assert_end, workers_of


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    sys.path.insert(0, str(repository("ComfyUI")))
    for name in ("torchaudio", "torchaudio.functional", "torchaudio.transforms"):
        sys.modules[name] = mock.MagicMock(__spec__=mock.Mock())
    from comfy.cli_args import args

    args.cpu = args.use_pytorch_cross_attention = args.disable_api_nodes = True
    import nodes

    pack = tmp_path_factory.mktemp("custom_nodes") / "comfyui-fxvae"
    shutil.copytree(Path(__file__).parents[3] / "comfyui", pack)
    assert asyncio.run(nodes.load_custom_node(str(pack)))
    return nodes


@pytest.fixture
def vae(nodes):
    import comfy.sd

    shape = {"ch": 32, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1, "attn_resolutions": []}
    shape |= {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3}
    made = comfy.sd.VAE({}, config={"params": {"embed_dim": 4, "ddconfig": shape}})
    randomised(made.first_stage_model)
    return made


def randomised(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 0, 0.1)
    return model.eval().requires_grad_(False)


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


def narrow_ltx(vae, monkeypatch):
    """Put LTX-2's layers into a VAE, with chunks so small that the decoder makes several."""
    from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx

    block = ["res_x", {"num_layers": 1}]
    config = {"dims": 3, "latent_channels": 128, "norm_layer": "pixel_norm", "patch_size": 2}
    config |= {"encoder_base_channels": 8, "decoder_base_channels": 8, "latent_log_var": "uniform"}
    config["encoder_blocks"] = [block, ["compress_all_res", {"multiplier": 2}]]
    config["decoder_blocks"] = [block, ["compress_all", {"residual": True, "multiplier": 2}], block]
    model = randomised(ltx.VideoVAE(config=config))
    for statistic in model.per_channel_statistics.buffers():
        statistic.fill_(1)
    for name in ("MIN_CHUNK_SIZE", "MAX_CHUNK_SIZE"):
        monkeypatch.setattr(ltx, name, 2**15)
    vae.first_stage_model, vae.latent_dim = model, 3
    vae.patcher = type(vae.patcher)(model, vae.device, vae.device)
    return vae


@torch.inference_mode()
def test_ltx_fills_its_buffer_from_one_graph(nodes, vae, monkeypatch):
    vae, z = narrow_ltx(vae, monkeypatch), torch.randn(1, 128, 5, 12, 8)
    ours = split(nodes, vae, "cpu, cpu, cpu")
    for method, given in (("decode", z), ("encode", torch.rand(9, 48, 32, 3))):
        with split_over(3) as seen:
            actual = getattr(ours, method)(given)
        assert relative_error(actual, getattr(vae, method)(given)) < 1e-4
        assert seen.explanation.graphs == 1


@torch.inference_mode()
@pytest.mark.parametrize("name", ["ltx", "split attention", "taehv"])
def test_its_graph_breaks_cost_no_traffic(nodes, vae, monkeypatch, name):
    from comfy.ldm.modules.diffusionmodules.model import normal_attention
    from comfy.taesd import taehv

    if name == "ltx":
        model, z = narrow_ltx(vae, monkeypatch).first_stage_model, torch.randn(1, 128, 5, 12, 8)
    elif name == "split attention":
        model, z = vae.first_stage_model, torch.randn(1, 4, 12, 8)
        model.decoder.mid.attn_1.optimized_attention = normal_attention
    else:
        model, z = randomised(taehv.TAEHV(16)), torch.randn(1, 16, 2, 12, 8)
    plan = fxvae.explain(model.decode, z, world_size=3)
    unbroken = unbroken_bytes(model, z, 3)
    print(f"{name}: {plan.graphs} graphs, {max(plan.bytes_received) / unbroken:.2f}× the bytes")
    assert max(plan.bytes_received) <= 2 * unbroken
    assert plan.graphs == 1
    assert plan.work_share < 1.3
    assert not plan.warnings
    if name == "split attention":
        actual = fxvae.simulate(model.decode, z, world_size=3, compiler="eager")
        assert relative_error(actual, model.decode(z)) < 1e-4


@torch.inference_mode()
def test_a_vae_that_loads_on_demand_gets_weights_of_its_own(nodes, vae):
    from comfy.model_patcher import ModelPatcher

    class Dynamic(ModelPatcher):
        """ComfyUI's own needs a GPU."""

        def is_dynamic(self):
            return True

    def load(disable_dynamic=False):
        return Dynamic(copy.deepcopy(vae.first_stage_model).double(), vae.device, vae.device)

    given, z = copy.copy(vae), torch.randn(1, 4, 12, 8)
    given.patcher = load()
    given.patcher.cached_patcher_init = load, ()
    ours = split(nodes, given, "cpu")
    assert type(ours.patcher) is ModelPatcher
    assert relative_error(ours.decode(z), vae.decode(z)) < 1e-4


def fused_block(x, gain, kernel, angles):
    import comfy_kitchen as ck

    stats = ck.group_norm_stats3d(x, 2)
    y = ck.group_norm_silu_pad3d(x, gain, gain, 2, pad=(1, 1, 1, 1, 2), zero_pad=True, stats=stats)
    y = ck.fp16_conv3d(y, kernel, gain, x)
    y = ck.group_norm_silu_pad3d(y, gain, None, 2, pad=(1, 1, 1, 1, 2))
    tokens = ck.rms_adaln(ck.fp16_conv3d(y, kernel).movedim(1, -1), gain, gain).flatten(1, 3)
    q, k = tokens[:, :, None] * 2, tokens[:, :, None] + 1
    ck.rms_rope_(q, k, angles, gain)
    return sum(ck.apply_rope_split_half(q, k, angles)).reshape(1, 2, 9, 7, 8).movedim(-1, 1)


@torch.no_grad()
def test_the_fused_kernels_of_comfy_kitchen_are_split():
    shapes = (1, 8, 2, 9, 7), (8,), (8, 8, 3, 3, 3), (1, 126, 1, 4, 2, 2)
    x, *weights = map(torch.randn, shapes)
    weights = [torch.nn.Parameter(each, requires_grad=False) for each in weights]
    options = {"world_size": 3, "on_unsupported": "error", "compiler": "eager"}
    actual = fxvae.simulate(lambda x: fused_block(x, *weights), x, **options)
    assert relative_error(actual, fused_block(x, *weights)) < 1e-4
    assert fxvae.explain(lambda x: fused_block(x, *weights), x, **options).work_share < 1.3


def test_comfyui_reads_the_metadata_of_the_node_pack(nodes):
    from comfy_config.config_parser import extract_node_configuration

    found = extract_node_configuration(str(Path(__file__).parents[3] / "comfyui"))
    assert (found.project.name, found.tool_comfy.publisher_id) == ("comfyui-fxvae", "fxvae")
