"""Checkpoint files as their authors, ComfyUI and trainers save them."""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fxvae.cli.models import checkpoints, loading
from fxvae.cli.models.loading import locate
from fxvae.cli.models.presets import PRESETS, Architecture
from fxvae.errors import InputError
from tests.cli.models import originals
from tests.zoo import ZOO

CPU = torch.device("cpu")
#: The layout of each preset's single files.
LAYOUTS = {
    **dict.fromkeys(["sd", "sdxl", "flux", "sd3"], originals.as_latent_diffusion),
    **dict.fromkeys(["hunyuan-video", "cogvideox", "cogvideox-5b"], originals.as_latent_diffusion),
    **dict.fromkeys(["wan2.1", "wan2.2", "qwen-image"], originals.as_wan),
    "flux2": originals.as_flux2,
    "ltx": originals.as_ltx,
}


def variant(name, **config):
    return replace(ZOO[name], config={**ZOO[name].config, **config})


def prefixed(prefix, weights):
    return {prefix + name: x for name, x in weights.items()}


def assert_loads_as(source, vae):
    loaded = source.load(torch.float32, CPU)
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0)


@pytest.fixture
def small_presets(monkeypatch):
    small = {name: Architecture("AutoencoderKL", ZOO[name].config) for name in ("sd", "flux")}
    small["sdxl"] = Architecture("AutoencoderKL", variant("sd", scaling_factor=0.13025).config)
    monkeypatch.setattr(loading, "PRESETS", small)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_loads_from_its_original_file_at_full_size(name):
    """Each weight is one number of its own, repeated, so that it takes no room."""
    vae = PRESETS[name].empty()
    weights = {
        key: torch.tensor(index, dtype=x.dtype).expand(x.shape)
        for index, (key, x) in enumerate(vae.state_dict().items())
        if x.is_floating_point()
    }
    vae.load_state_dict(weights, strict=False, assign=True)
    torch.save(LAYOUTS[name](vae), path := Path("vae.pt"))
    loaded = checkpoints.load(path, PRESETS[name]).state_dict()
    for key, x in weights.items():
        corner = (0,) * x.ndim
        assert (loaded[key].shape, loaded[key][corner]) == (x.shape, x[corner])


def test_presets_that_scale_alike_need_no_config():
    vae = PRESETS["qwen-image"].empty()
    weights = {key: torch.zeros(()).expand(x.shape) for key, x in originals.as_wan(vae).items()}
    torch.save(weights, "qwen_image_vae.pt")
    source = locate("qwen_image_vae.pt")
    source.require_scaling()
    assert source.skeleton(torch.float32).config.latents_std == vae.config.latents_std


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (ZOO["sd"], originals.as_older_diffusers),
        (
            variant("sd", up_block_types=("AttnUpDecoderBlock2D",) * 3),
            originals.as_latent_diffusion,
        ),
        (ZOO["hunyuanvideo"], originals.as_latent_diffusion),
        (ZOO["flux2"], originals.as_flux2),
        (ZOO["wan21"], originals.as_wan),
        (ZOO["wan22"], originals.as_wan),
        (ZOO["qwenimage21"], originals.as_wan),
    ],
)
def test_other_depths_load_with_a_config(case, layout):
    if not case.available:
        pytest.skip(f"This diffusers has no {case.class_name}.")
    (vae := case.build()).save_config("like")
    torch.save(layout(vae), "vae.pth")
    assert_loads_as(locate("vae.pth", config="like"), vae)


def test_a_folder_with_the_names_of_an_older_diffusers():
    (vae := ZOO["sd"].build()).save_config("vae")
    save_file(originals.as_older_diffusers(vae), "vae/diffusion_pytorch_model.safetensors")
    assert_loads_as(locate("vae"), vae)


def test_the_folder_that_tencent_publishes():
    (vae := ZOO["hunyuanvideo"].build()).save_config("vae")
    config = json.loads(Path("vae/config.json").read_text()) | {
        "_class_name": "AutoencoderKLCausal3D",
        "down_block_types": ["DownEncoderBlockCausal3D"] * 4,
        "up_block_types": ["UpDecoderBlockCausal3D"] * 4,
        "sample_tsize": 64,
    }
    config["time_compression_ratio"] = config.pop("temporal_compression_ratio")
    Path("vae/config.json").write_text(json.dumps(config))
    state = prefixed("vae.", vae.state_dict()) | {"loss.logvar": torch.zeros(())}
    torch.save({"state_dict": state}, "vae/pytorch_model.pt")
    assert_loads_as(locate("vae"), vae)
    assert_loads_as(locate("vae/pytorch_model.pt", config="vae/config.json"), vae)


class ModelCheckpoint:
    """Lightning keys the state of a callback by its class."""


class AttributeDict(dict):
    pass


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.usefixtures("small_presets")
def test_what_a_trainer_saves_beside_the_weights_is_passed_over():
    vae, one = ZOO["sd"].build(), torch.ones(1)
    state = originals.as_latent_diffusion(vae)
    state |= {"loss.discriminator.main.0.weight": one, "model_ema.decay": one}
    checkpoint = {
        "state_dict": state,
        "callbacks": {ModelCheckpoint: {"best_model_score": one, "other": np.float64(1)}},
        "hyper_parameters": AttributeDict(options=argparse.Namespace(root=Path("data"))),
        "optimizer_states": [{"state": {0: {"exp_avg": one}}}],
        "note": Touch(),
    }
    torch.save(checkpoint, "anime.vae.pt")
    assert_loads_as(locate("anime.vae.pt"), vae)
    assert not Path("ran").exists()
    with pytest.raises(Exception, match="GLOBAL"):  # The stand-ins are gone again.
        torch.load("anime.vae.pt", weights_only=True)


@pytest.mark.parametrize("value", [Touch(), torch.nn.Conv2d(1, 1, 1)])
def test_a_pickle_of_objects_alone_is_refused(value):
    torch.save(value, "vae.pt")
    with pytest.raises(InputError, match="pickled"):
        locate("vae.pt")
    assert not Path("ran").exists()


@pytest.mark.usefixtures("small_presets")
@pytest.mark.parametrize("layout", [originals.as_latent_diffusion, torch.nn.Module.state_dict])
@pytest.mark.parametrize("prefix", ["", "first_stage_model."])
@pytest.mark.parametrize(
    ("case", "example"),
    [
        (variant("sd", latent_channels=16), "quant_conv"),
        (variant("sd", up_block_types=("AttnUpDecoderBlock2D",) * 3), r"decoder\.up.*att"),
        (variant("sd", layers_per_block=2), r"encoder\.down"),
    ],
)
def test_a_weight_that_no_layer_takes_is_an_error(case, example, prefix, layout):
    torch.save(prefixed(prefix, layout(case.build())), "vae.ckpt")
    with pytest.raises(InputError, match=rf"no layer takes \d+ .* such as {example}.*--config"):
        locate("vae.ckpt")


@pytest.mark.usefixtures("small_presets")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"decoder.conv_in.weight_scale": torch.ones(())}, "no layer takes 1 .*weight_scale"),
        ({"decoder.mid.attn_1.q.weight": torch.ones(16, 16, 3, 3)}, r"mid\.attn_1\.q\.weight"),
        ({"decoder.conv_out.bias": torch.ones(4)}, r"conv_out\.bias is \[4\], and should be \[3\]"),
        ({"decoder.conv_out.bias": None}, r"lacks 1 weight, such as decoder\.conv_out\.bias"),
    ],
)
def test_the_error_names_the_weight_that_differs(change, cause):
    torch.save(originals.as_latent_diffusion(ZOO["sd"].build()) | change, "vae.pt")
    with pytest.raises(InputError, match=f"do not fit sd, the nearest preset: .*{cause}"):
        locate("vae.pt")


def test_a_file_of_another_kind_is_not_blamed_on_its_config(saved):
    save_file({"blocks.0.attention.weight": torch.ones(2)}, "other.safetensors")
    with pytest.raises(InputError, match=r"blocks\.0\.attention\.weight") as failure:
        locate("other.safetensors", config=saved("sd"))
    assert "--config" not in str(failure.value)


def test_a_folder_with_more_weights_than_its_config_is_an_error(saved):
    shutil.copytree(saved("flux"), "vae")
    weights = load_file(f"{saved('flux')}/diffusion_pytorch_model.safetensors")
    weights["post_quant_conv.bias"] = torch.ones(16)
    save_file(weights, "vae/diffusion_pytorch_model.safetensors")
    with pytest.raises(InputError, match=r"No layer takes 1 .* post_quant_conv\.bias"):
        locate("vae").load(torch.float32, CPU)


@pytest.mark.usefixtures("small_presets")
@pytest.mark.parametrize(
    ("beside", "factor"),
    [
        ("cond_stage_model.transformer.text_model.final_layer_norm.bias", 0.18215),
        ("conditioner.embedders.1.model.transformer.resblocks.9.mlp.c_proj.bias", 0.13025),
    ],
)
def test_a_whole_pipeline_says_how_its_latents_are_scaled(beside, factor):
    vae = ZOO["sd"].build()
    weights = prefixed("first_stage_model.", originals.as_latent_diffusion(vae))
    save_file(weights | {beside: torch.ones(1), "betas": torch.ones(9)}, "all.safetensors")
    (source := locate("all.safetensors")).require_scaling()
    assert source.skeleton(torch.float32).config.scaling_factor == factor
    assert_loads_as(source, vae)


@pytest.mark.usefixtures("small_presets", "unsplit")
def test_a_scaling_is_never_guessed(fxvae, refused):
    vae, z = ZOO["sd"].build().requires_grad_(False), ZOO["sd"].latent(2, 3)
    save_file(originals.as_latent_diffusion(vae), "vae.safetensors"), torch.save(z, "z.pt")
    made_up = fxvae("decode -m vae.safetensors --size 8x8 -o a.png").stdout
    assert "as for sd; pass --config if it is sdxl" in made_up
    for line in ("decode z.pt -o b.png", "encode a.png -o b.pt", "export -o b"):
        assert "--config sd or --config sdxl" in refused(f"{line} -m vae.safetensors")
    for flag, factor in (("--unscaled", 1), ("--config sdxl", 0.13025)):
        fxvae(f"decode z.pt -m vae.safetensors {flag} -o b.pt")
        torch.testing.assert_close(torch.load("b.pt"), vae.decode(z / factor).sample / 2 + 0.5)
