"""The manual's fragments that need a process group, or a process of their own."""

from contextlib import chdir
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fxvae
from tests.manual.pages import assert_same, run
from tests.ranks import on_ranks
from tests.smallest import SMALLEST
from tests.targets.schedule.interpreter import interpreted
from tests.zoo import ZOO

#: With the fewest blocks, as each fragment traces it again.
SD = replace(
    ZOO["sd"], config={**ZOO["sd"].config, "block_out_channels": (8, 8, 8), "layers_per_block": 0}
)

pytestmark = pytest.mark.slow


def model():
    vae, z = SD.build(), SD.latent(12, 10)
    with torch.no_grad():
        return vae, z, vae.decode(z).sample


def options_of_a_pipeline():
    vae, z, expected = model()
    pipe = mock.Mock(spec=["vae", "to"], vae=vae)
    pipe.side_effect = lambda *_, **__: SimpleNamespace(images=[vae.decode(z).sample])
    ran = run("multi-gpu.md", "# on every rank", pipe=pipe, device="cpu", prompt="")
    assert ran.handle.was_split
    assert_same(ran.image, expected)
    for page, holding in [
        ("reference.md", 'state="sharded"'),
        ("frameworks.md", "parallelize_decoder"),
    ]:
        run(page, holding, vae=vae, group=dist.group.WORLD)
        with fxvae.observe() as seen:
            assert_same(vae.decode(z).sample, expected)
        assert seen.was_split


def training():
    (vae, z, image), (alone, _, _) = model(), model()
    with torch.enable_grad():
        batches = [(z, image.flip(-1))]
        run("reference.md", "optimiser", vae=vae, batches=batches, perceptual_loss=F.mse_loss)
        F.mse_loss(alone.decode(z).sample, image.flip(-1)).backward()
    assert_same(vae.decoder.conv_in.weight.grad, alone.decoder.conv_in.weight.grad)


def a_server():
    vae, z, expected = model()

    def run_server(vae):
        assert_same(vae.decode(z).sample, expected)

    run("serving.md", "run_server", vae=vae, run_server=run_server)


def count_schedules(fragments):
    with interpreted() as schedules:
        fragments()
    return len(schedules)


@pytest.mark.parametrize("fragments", [options_of_a_pipeline, training, a_server])
def test_under_torchrun(fragments):
    assert all(on_ranks(2, count_schedules, fragments))


def load_and_decode(folder, z):
    with chdir(folder):
        return run("reference.md", "fxvae.load", z=z).image


def test_export(tmp_path):
    vae, z = SMALLEST["sd"].build(), SMALLEST["sd"].latent(32, 32)
    with chdir(tmp_path):
        run("reference.md", "fxvae.export", vae=vae)
    for image in on_ranks(2, load_and_decode, tmp_path, z):
        assert_same(image, vae.decode(z).sample)


def rules():
    @torch.library.custom_op("mylib::rms_norm", mutates_args=())
    def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x * weight[:, None, None] * x.square().mean(1, keepdim=True).rsqrt()

    @torch.library.custom_op("mylib::blur", mutates_args=())
    def blur(x: torch.Tensor, radius: int) -> torch.Tensor:
        return F.avg_pool2d(x, 2 * radius + 1, 1, radius)

    @torch.library.custom_op("mylib::fused_group_norm_silu", mutates_args=())
    def fused(
        x: torch.Tensor, groups: int, weight: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        return F.silu(F.group_norm(x, groups, weight, bias))

    for op in (rms_norm, blur, fused):
        op.register_fake(lambda x, *_: torch.empty_like(x))
    run("reference.md", "fxvae.Local")
    run("reference.md", "fused_group_norm_silu")

    def function(x, w):
        return fused(blur(rms_norm(x, w), 2), 2, w, w)

    args = torch.randn(1, 4, 12, 10), torch.randn(4)
    split = fxvae.simulate(function, *args, world_size=4, on_unsupported="error")
    return (split - function(*args)).abs().max().item()


def test_rules_for_ops_of_ones_own():
    (error,) = on_ranks(1, rules, fresh=True)  # Ops stay registered.
    assert error < 1e-5
