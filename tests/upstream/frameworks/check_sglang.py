"""SGLang finds the plugin, and its own loader and decoding stage give a split decode."""

import json
import os

import torch
from diffusers import AutoencoderKLWan

import fxvae
from tests.ranks import on_ranks
from tests.splitting import relative_error
from tests.upstream.frameworks.common import as_under_torchrun, split_over


def decode_in_a_stage(folder):
    from sglang.multimodal_gen.runtime.platforms.plugins import (
        HookRegistry,
        apply_plugin_hooks,
        load_plugins,
    )

    load_plugins()
    apply_plugin_hooks()
    from sglang.multimodal_gen.configs.pipeline_configs.wan import WanT2V480PConfig
    from sglang.multimodal_gen.runtime import distributed
    from sglang.multimodal_gen.runtime.loader.component_loaders.vae_loader import VAELoader
    from sglang.multimodal_gen.runtime.pipelines_core.stages.decoding import DecodingStage
    from sglang.multimodal_gen.runtime.server_args import ServerArgs, set_global_server_args

    rank, size = as_under_torchrun()
    distributed.maybe_init_distributed_environment_and_model_parallel(1, 1, cfg_degree=size)
    config = WanT2V480PConfig(vae_precision="fp32", vae_decode_precision="fp32")
    args = ServerArgs(str(folder), pipeline_config=config)
    args.num_gpus, args.enable_cfg_parallel = size, True  # It would refuse them on a CPU.
    set_global_server_args(args)
    vae, _ = VAELoader().load(str(folder / "vae"), args, "vae", "diffusers")
    stage = DecodingStage(vae)
    z = torch.randn(1, 16, 7, 9, 6, generator=torch.Generator().manual_seed(0))
    if "FXVAE_SGLANG" not in os.environ:
        with fxvae.observe() as seen:
            video = stage.decode(z, args, vae_dtype=torch.float32)
        assert not seen.was_split
        assert vae.use_parallel_decode
        return video
    assert not vae.use_parallel_decode
    assert stage.parallelism_type.name == "REPLICATED"
    assert "vae" in args._required_resident_components
    args.enable_torch_compile, frames = True, []
    with split_over(size):
        video = stage.decode(
            z, args, vae_dtype=torch.float32, on_frames=None if rank else frames.append
        )
    assert rank or (len(frames) > 1 and torch.equal(torch.cat(frames, 2), video))
    assert not HookRegistry._hooks.keys() - HookRegistry._patched
    return video


def test_the_plugin_splits_the_decode_only_when_asked(tmp_path, monkeypatch):
    AutoencoderKLWan(base_dim=8).save_pretrained(tmp_path / "vae")
    index = {"_class_name": "WanPipeline", "_diffusers_version": "0.33.0"}
    index["vae"] = ["diffusers", "AutoencoderKLWan"]
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    expected, _ = on_ranks(2, decode_in_a_stage, tmp_path, seconds=900, fresh=True)
    monkeypatch.setenv("FXVAE_SGLANG", "1")
    for actual in on_ranks(2, decode_in_a_stage, tmp_path, seconds=900, fresh=True):
        assert relative_error(actual, expected) < 1e-4
