"""Weights that torchao has quantised. `make test-torchao` installs it and runs this file."""

import torch
import torch.distributed as dist
from torch import nn
from torchao import quantization

import fxvae
from tests.ranks import on_ranks
from tests.splitting import relative_error

CONFIGS = (
    "Int8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
    "Float8WeightOnlyConfig",
)


class Decoder(nn.Module):
    """The quantised layer comes first. After another, rounding could move an int8 by a step."""

    def __init__(self):
        super().__init__()
        self.mix, self.convolve = nn.Linear(32, 32), nn.Conv2d(32, 3, 3, padding=1)

    def decode(self, z):
        return self.convolve(self.mix(z.movedim(1, -1)).movedim(-1, 1))


def quantised(config):
    torch.manual_seed(0)
    quantization.quantize_(vae := Decoder(), getattr(quantization, config)())
    assert type(vae.mix.weight).__module__.startswith("torchao")
    return vae


def decode_with_each_config():
    for config in CONFIGS:
        vae, z = quantised(config), torch.randn(1, 32, 8, 6)
        expected = vae.decode(z)
        with fxvae.parallelize(vae, compiler="eager", on_unsupported="error") as handle:
            for _ in range(2):
                assert relative_error(vae.decode(z), expected) < 1e-5, config
            assert handle.explanation.graphs == 1
            assert handle.explanation.work_share < 1.05

    vae.mix.weight.scale.mul_(1 + dist.get_rank())
    try:
        fxvae.parallelize(vae, compiler="eager")
        vae.decode(z)
    except fxvae.MismatchError as error:
        return str(error)


def test_they_are_exact_and_split_and_compared_between_ranks():
    for refusal in on_ranks(2, decode_with_each_config):
        assert "mix" in refusal
