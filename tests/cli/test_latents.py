"""Latent files in the forms that people have them."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fxvae.cli.flags import SizeFlags
from fxvae.cli.io import latents
from fxvae.cli.models import conventions
from fxvae.errors import InputError
from tests.zoo import ZOO

IMAGE = torch.arange(4 * 6 * 10.0).reshape(1, 4, 6, 10)
VIDEO = torch.arange(4 * 3 * 6 * 10.0).reshape(1, 4, 3, 6, 10)


@pytest.fixture
def read(shapes):
    def read(model="sd", area=None, frames=None, key=None):
        return latents.read(Path("z.npy"), shapes(model), SizeFlags(area, frames), key)[0]

    return read


@pytest.mark.parametrize(
    "save",
    [
        lambda path: save_file({"anything": IMAGE}, path),
        lambda path: save_file({"latents": IMAGE, "noise": -IMAGE}, path),
        lambda path: torch.save(IMAGE.half(), path),
        lambda path: torch.save(IMAGE[0].clone().requires_grad_(), path),
        lambda path: torch.save({"samples": IMAGE, "steps": 20}, path),
        lambda path: torch.save([IMAGE], path, _use_new_zipfile_serialization=False),
        lambda path: np.save(path, IMAGE.numpy().astype(">f8")),
        lambda path: np.save(path, np.asfortranarray(IMAGE[0].numpy())),
        lambda path: np.savez("a.npz", IMAGE.numpy()) or Path("a.npz").rename(path),
        lambda path: (
            np.savez_compressed("a.npz", latents=IMAGE.numpy(), prompt="a cat", seed=3)
            or Path("a.npz").rename(path)
        ),
    ],
)
def test_files_are_read_by_content(save, read):
    save("z.npy")
    torch.testing.assert_close(read(), IMAGE)


@pytest.mark.parametrize(
    ("stored", "frames", "expected"),
    [
        (VIDEO[0], None, VIDEO),
        (VIDEO.transpose(1, 2), None, VIDEO),
        (IMAGE, None, IMAGE[:, :, None]),
        (IMAGE[0], None, IMAGE[:, :, None]),
        (VIDEO[0].transpose(0, 1), 9, VIDEO),
        (VIDEO[0].transpose(0, 1), 1, VIDEO.transpose(0, 2)),
    ],
)
def test_axes_of_video_latents(stored, frames, expected, read):
    torch.save(stored, "z.npy")
    torch.testing.assert_close(read("wan21", frames=frames), expected)


@pytest.mark.parametrize(
    ("field", "value"),
    [("width", 0), ("width", "20"), ("height", -8), ("frames", 1.5), ("fps", 0), ("scaled", "no")],
)
def test_each_field_of_the_metadata_is_checked(field, value, read):
    save_file({"latents": IMAGE}, "z.npy", {"fxvae": json.dumps({field: value})})
    with pytest.raises(InputError, match=rf"z\.npy is damaged: its {field} is"):
        read()


def test_packed_tokens_are_laid_out(read):
    torch.save(torch.pixel_unshuffle(IMAGE, 2).flatten(2).mT, "z.npy")
    torch.testing.assert_close(read(area=(40, 24)), IMAGE)
    with pytest.raises(InputError, match="pass --size"):
        read()
    torch.save(VIDEO.flatten(2).mT, "z.npy")
    torch.testing.assert_close(read("wan21", area=(40, 24), frames=9), VIDEO)


def test_patches_folded_into_channels_are_laid_out(read):
    for stored in (torch.pixel_unshuffle(IMAGE, 2), torch.pixel_unshuffle(IMAGE[0], 2)):
        torch.save(stored, "z.npy")
        torch.testing.assert_close(read("flux2"), IMAGE)
        with pytest.raises(InputError, match="4 channels"):
            read("sd")


def save_as_comfyui(z, path="z.npy"):
    save_file({"latent_tensor": z.contiguous(), "latent_format_version_0": torch.tensor([])}, path)


def by_channel(vae, z):
    mean, std = vae.latents_mean.normal_(), vae.latents_std.uniform_(1, 2)
    return (z - mean.view(-1, 1, 1, 1)) / std.view(-1, 1, 1, 1)


def by_patch(vae, z):
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(1, 2)
    return vae.bn(torch.pixel_unshuffle(z, 2))


def by_config(vae, z):
    vae.register_to_config(latents_mean=[0.5] * 4, latents_std=[3.0] * 4)
    return (z - 0.5) / 3


def by_frame(vae, z):
    vae.register_to_config(latents_mean=[1.0, 2.0] * 4, latents_std=[3.0, 4.0] * 4)
    mean, std = torch.tensor([[1, 2, 1], [3, 4, 3]]).view(2, 3, 1, 1)
    return (z - mean) / std * 0.5


def as_it_is(vae, z):
    if "latents_std" in vae.config:
        vae.register_to_config(latents_std=[3.0] * z.shape[1])
    return z


@pytest.mark.parametrize(
    ("name", "comfyui_encodes"),
    [
        *[(name, as_it_is) for name in ("sd", "flux", "wan21", "wan22", "qwenimage")],
        *[(name, as_it_is) for name in ("hunyuanvideo", "cogvideox", "mochi")],
        ("ltx", by_channel),
        ("ltx2", by_channel),
        ("flux2", by_patch),
        ("h3image", by_config),
        ("cosmos", by_frame),
    ],
)
def test_comfyui_latents_reach_the_decoder_unscaled(name, comfyui_encodes, shapes):
    measured = copy.copy(shapes(name))
    measured.model, z = ZOO[name].build(), ZOO[name].latent(4, 6)
    save_as_comfyui(comfyui_encodes(measured.model, z))
    found, record = latents.read(Path("z.npy"), measured, SizeFlags(None, None), None)
    if record.scaled:
        found = conventions.unscale_latents(measured.model, found)
    torch.testing.assert_close(found, z)


def test_comfyuis_stills_are_a_batch_for_a_model_with_frames(read):
    save_as_comfyui(stills := IMAGE.expand(4, -1, -1, -1))
    torch.testing.assert_close(read("qwenimage"), stills[:, :, None])


def test_comfyuis_latents_are_not_for_a_tiny_autoencoder(read):
    save_as_comfyui(IMAGE)
    with pytest.raises(InputError, match="Pass the full VAE"):
        read("tiny")


def test_stored_latents_without_the_schedulers_factor_still_decode(read):
    save_file({"latents": VIDEO}, "z.npy", {"fxvae": json.dumps({"scaled": True})})
    torch.testing.assert_close(read("cosmos"), VIDEO * 0.5)
    torch.testing.assert_close(read("wan21"), VIDEO)
    latents.write(path := Path("z.safetensors"), VIDEO, latents.Record())
    path.replace("z.npy")
    torch.testing.assert_close(read("cosmos"), VIDEO)


def test_key_picks_among_tensors(read):
    torch.save({"a": -IMAGE, "b": {"c": IMAGE}}, "z.npy")
    torch.testing.assert_close(read(key="b.c"), IMAGE)
    with pytest.raises(InputError, match=r"a, b\.c\. Pick one with --key"):
        read()


@pytest.mark.parametrize(
    ("stored", "flags", "message"),
    [
        (torch.zeros(1, 16, 6, 10), {}, "4 channels"),
        (IMAGE / 0, {}, "NaN or infinite"),
        (IMAGE.long(), {}, "floating-point"),
        (IMAGE[:0], {}, "not empty"),
        ({"steps": 20}, {}, "no tensor"),
        (IMAGE, {"area": (64, 64)}, "decodes to 40x24"),
        (torch.zeros(4, 4, 6, 10), {"model": "wan21"}, "Pass --frames"),
    ],
)
def test_unusable_latents_are_refused(stored, flags, message, read):
    torch.save(stored, "z.npy")
    with pytest.raises(InputError, match=message):
        read(**flags)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npy"])
def test_truncated_files_are_refused(suffix, read):
    latents.write(whole := Path(f"whole{suffix}"), IMAGE, latents.Record())
    Path("z.npy").write_bytes(whole.read_bytes())
    torch.testing.assert_close(read(), IMAGE)
    Path("z.npy").write_bytes(whole.read_bytes()[:-300])
    with pytest.raises(InputError, match="truncated"):
        read()


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: np.save(path, np.array([value]))])
def test_pickled_code_never_runs(save, read):
    save(Touch(), "z.npy")
    with pytest.raises(InputError, match="pickled"):
        read()
    assert not Path("ran").exists()
