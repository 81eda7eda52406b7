"""Weights that torchao has quantised. `make test-torchao` installs it and runs this file."""

import torch
import torch.distributed as dist
from diffusers import AutoencoderKL
from torchao import quantization

import fxvae
from tests.ranks import on_ranks
from tests.splitting import relative_error

CONFIGS = (
    "Int8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
    "Float8WeightOnlyConfig",
)


def quantised(config):
    torch.manual_seed(0)
    vae = AutoencoderKL(block_out_channels=[32], norm_num_groups=4).eval()
    quantization.quantize_(vae, getattr(quantization, config)())
    assert type(vae.decoder.mid_block.attentions[0].to_q.weight).__module__.startswith("torchao")
    return vae


def decode_with_each_config():
    for config in CONFIGS:
        vae, z = quantised(config), torch.randn(1, 4, 8, 6)
        expected = vae.decode(z).sample
        with fxvae.parallelize(vae, compiler="eager", on_unsupported="error") as handle:
            for _ in range(2):
                assert relative_error(vae.decode(z).sample, expected) < 1e-4, config
            assert handle.explanation.graphs == 1
            assert handle.explanation.work_share < 1.05

    vae.decoder.mid_block.attentions[0].to_q.weight.scale.mul_(1 + dist.get_rank())
    try:
        fxvae.parallelize(vae, compiler="eager")
        vae.decode(z)
    except fxvae.MismatchError as error:
        return str(error)


def test_they_are_exact_and_split_and_compared_between_ranks():
    for refusal in on_ranks(2, decode_with_each_config):
        assert "to_q" in refusal
