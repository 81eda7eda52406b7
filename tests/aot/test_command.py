"""``fxvae export``, and its result as the ``--model`` of other commands."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.cli.conftest import _in_scratch_folder, fxvae, refused, saved  # noqa: F401
from tests.models.exported import assert_exact
from tests.zoo import ZOO

# ruff: noqa: F811


def test_export_then_decode(fxvae, refused, saved):
    model = saved("tiny")
    written = fxvae(f"export -m {model} --size 24x16 --ranks 1 -o art").stdout
    assert "x=float32[1, 4, 4, 6], grid 1x1" in written
    assert "exported" in fxvae("decode -m art --check -o ours.safetensors").stdout
    fxvae(f"decode -m {model} --size 24x16 --compiler eager -o theirs.safetensors")
    assert_exact(*(next(iter(load_file(f"{n}.safetensors").values())) for n in ("ours", "theirs")))

    assert "[1, 4, 4, 6]" in refused("decode -m art --size 32x32 -o out.png")
    assert "cannot encode" in refused("encode -m art -o out.pt")
    assert "an artifact already" in refused("export -m art -o again")
    assert "Will not replace" in refused(f"export -m sd -o {model}")


def test_an_artifact_of_no_diffusers_method_is_refused(refused, exported):
    assert "Run it with fxvae.load" in refused(f"decode -m {exported} -o out.png")


@pytest.mark.exhaustive
def test_ranks_dtype_and_scaling_come_from_the_artifact(fxvae, tmp_path):
    """FLUX.2 scales its latents by buffers that its decoder does not read."""
    case = ZOO["flux2"]
    vae, z = case.build(), case.latent(4, 6)
    vae.bn.running_mean.fill_(0.5)
    vae.bn.running_var.fill_(4.0)
    vae.save_pretrained("model")
    save_file({"latents": z}, "z.safetensors")
    fxvae("export -m model --size 24x16 --dtype bf16 --ranks 2 -o art")
    report = fxvae("decode z.safetensors -m art --check -o out.safetensors").stdout
    assert "2 on cpu, bfloat16" in report
    (image,) = load_file("out.safetensors").values()
    with torch.no_grad():
        expected = vae.decode(z * 2 + 0.5).sample / 2 + 0.5
    torch.testing.assert_close(image, expected, rtol=0, atol=0.05)
