"""Finding a model, measuring its shapes, and scaling its latents."""

import json
import shutil
from pathlib import Path

import diffusers
import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

from fxvae.cli.models import conventions
from fxvae.cli.models.loading import locate
from fxvae.cli.models.presets import PRESETS, Architecture, build_preset
from fxvae.cli.models.shapes import Shapes
from fxvae.errors import InputError
from tests.zoo import ZOO

CPU = torch.device("cpu")


def apply_forward_hook(method):
    """As in diffusers 0.37, the wrapper does not take on the method's signature."""

    def wrapper(self, *args, **kwargs):
        return method(self, *args, **kwargs)

    return wrapper


def assert_loads_as(source, name):
    torch.testing.assert_close(
        source.load(torch.float32, CPU).state_dict(), ZOO[name].build().state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("name", "millions", "latent"),
    [
        ("sd", 84, (4, 32, 64)),
        ("flux", 84, (16, 32, 64)),
        ("flux2", 84, (32, 32, 64)),
        ("qwen-image", 127, (16, 1, 32, 64)),
        ("wan2.1", 127, (16, 1, 32, 64)),
        ("wan2.2", 705, (48, 1, 16, 32)),
        ("hunyuan-video", 246, (16, 1, 32, 64)),
        ("cogvideox", 216, (16, 1, 32, 64)),
        ("ltx", 419, (128, 1, 8, 16)),
    ],
)
def test_presets_have_the_released_size(name, millions, latent):
    skeleton = locate(name).skeleton(torch.float32)
    assert round(sum(p.numel() for p in skeleton.parameters()) / 1e6) == millions
    assert Shapes(skeleton).latent_shape(512, 256, None) == (1, *latent)


def test_preset_weights_depend_on_the_seed_alone(monkeypatch):
    monkeypatch.setitem(PRESETS, "small", Architecture("AutoencoderKL", ZOO["sd"].config))
    torch.manual_seed(1)
    first = build_preset("small")
    state = torch.manual_seed(2).get_state()
    second = build_preset("small")
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert 0.2 < first.decode(ZOO["sd"].latent(8, 8)).sample.std() < 1


# RAE's encoder needs transformers, and it decodes every latent to one size.
@pytest.mark.parametrize("name", sorted(ZOO.keys() - {"rae"}))
def test_shapes_are_measured(name, shapes):
    case, found = ZOO[name], shapes(name)
    assert (found.scale, found.latent_channels, found.pixel_channels, found.has_frames) == (
        case.scale,
        case.latent_channels,
        case.image_channels,
        case.frames is not None,
    )


@pytest.mark.parametrize(
    ("name", "frames", "latent_frames"),
    [("wan21", 9, 3), ("cogvideox", 16, 4), ("cogvideox", 17, 5), ("h3", 39, 12)],
)
def test_frames_become_latent_frames(name, frames, latent_frames, shapes):
    assert shapes(name).latent_shape(16, 16, frames)[2] == latent_frames


@pytest.mark.parametrize("name", ["ltx", "vidtok", "h3"])
def test_padded_videos_lose_no_frame(name, shapes):
    pixels, vae = torch.zeros(shapes(name).pixel_shape(9, 9, 6)), ZOO[name].build()
    with torch.no_grad():
        latents = conventions.encoder(vae)(pixels)
        assert conventions.decoder(vae)(latents).shape[2] >= 6


def test_decodes_keywords_are_found_behind_the_hook_of_an_older_diffusers():
    class Model:
        @apply_forward_hook
        def decode(self, z, num_frames): ...

    assert conventions.decode_keywords(Model())(torch.zeros(3, 4, 2, 2)) == {"num_frames": 3}


def test_scaling_by_factor_and_shift():
    vae, z = PRESETS["flux"].empty(), torch.randn(1, 16, 3, 5)
    torch.testing.assert_close(conventions.unscale_latents(vae, z), z / 0.3611 + 0.1159)
    torch.testing.assert_close(conventions.scale_latents(vae, z), (z - 0.1159) * 0.3611)


def test_scaling_by_statistics_in_the_config():
    vae, z = PRESETS["wan2.1"].empty(), torch.randn(1, 16, 2, 3, 5)
    mean, std = (
        torch.tensor(vae.config[f"latents_{n}"]).view(16, 1, 1, 1) for n in ("mean", "std")
    )
    torch.testing.assert_close(conventions.unscale_latents(vae, z), z * std + mean)


def test_scaling_by_statistics_in_buffers():
    vae, z = ZOO["ltx"].build(), ZOO["ltx"].latent(3, 5)
    mean, std = vae.latents_mean.normal_(), vae.latents_std.uniform_(1, 2)
    expected = z * std.view(4, 1, 1, 1) + mean.view(4, 1, 1, 1)
    torch.testing.assert_close(conventions.unscale_latents(vae, z), expected)


def test_scaling_by_statistics_of_patches():
    vae, z = ZOO["flux2"].build(), ZOO["flux2"].latent(4, 6)
    mean, variance = vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(1, 2)
    std = (variance + vae.config.batch_norm_eps).sqrt()
    patches = torch.pixel_unshuffle(z, 2) * std.view(-1, 1, 1) + mean.view(-1, 1, 1)
    torch.testing.assert_close(conventions.unscale_latents(vae, z), torch.pixel_shuffle(patches, 2))


def test_scaling_by_the_factor_of_a_scheduler():
    vae, z = ZOO["cosmos"].build(), ZOO["cosmos"].latent(2, 2)
    mean, std = (
        torch.tensor(vae.config[f"latents_{n}"]).view(4, -1, 1, 1)[:, :3] for n in ("mean", "std")
    )
    torch.testing.assert_close(conventions.unscale_latents(vae, z), z * std / 0.5 + mean)


def test_pipeline_folder_with_only_a_variant():
    ZOO["sd"].build().save_pretrained("pipe/vae", variant="fp16")
    assert_loads_as(locate("pipe"), "sd")


def test_hub_id_from_the_cache(saved, monkeypatch):
    repo, commit = Path("cache/models--acme--painter"), "0" * 40
    shutil.copytree(saved("sd"), repo / "snapshots" / commit / "vae")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repo.parent.resolve()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(diffusers.utils.hub_utils, "HF_HUB_OFFLINE", True)
    assert_loads_as(locate("acme/painter"), "sd")
    with pytest.raises(InputError, match="cache does not hold it"):
        locate("acme/sculptor")


def test_checkpoint_file_with_a_config(saved):
    weights = Path(saved("wan21"), "diffusion_pytorch_model.safetensors")
    assert_loads_as(locate(str(weights)), "wan21")
    torch.save({"state_dict": load_file(weights)}, "vae.ckpt")
    assert_loads_as(locate("vae.ckpt", config=saved("wan21")), "wan21")
    with pytest.raises(InputError, match="do not fit"):
        locate("vae.ckpt", config=saved("sd"))


def test_missing_weights_are_not_left_random(saved):
    shutil.copytree(saved("sd"), "vae")
    weights = load_file(f"{saved('sd')}/diffusion_pytorch_model.safetensors")
    del weights["decoder.conv_out.bias"]
    save_file(weights, "vae/diffusion_pytorch_model.safetensors")
    with pytest.raises(InputError, match=r"decoder\.conv_out\.bias"):
        locate("vae").load(torch.float32, CPU)


def test_other_models_are_refused():
    Path("config.json").write_text(json.dumps({"_class_name": "UNet2DModel"}))
    with pytest.raises(InputError, match="no autoencoder"):
        locate(".")
