"""SGLang's own Wan VAE, whose caches are context variables, which Dynamo may not trace."""

import warnings

import torch
import torch.distributed as dist

import fxvae
from tests.ranks import on_ranks
from tests.splitting import relative_error
from tests.upstream.frameworks.common import as_under_torchrun, unbroken_bytes


def start_sglang():
    from sglang.multimodal_gen.runtime import distributed

    _, size = as_under_torchrun()
    distributed.maybe_init_distributed_environment_and_model_parallel(1, size, ulysses_degree=size)


def narrow_wan():
    from sglang.multimodal_gen.configs.models.vaes import WanVAEConfig
    from sglang.multimodal_gen.runtime.models.vaes.wanvae import AutoencoderKLWan

    config = WanVAEConfig(use_parallel_decode=False)
    config.arch_config.base_dim, config.load_encoder = 8, False
    torch.manual_seed(0)
    return AutoencoderKLWan(config).eval()


def decode_in_three_ways():
    start_sglang()
    vae = narrow_wan()
    long = torch.randn(1, 16, 7, 9, 6)
    short = long[:, :, :3]
    expected, found = vae.decode(long), {}
    budgets = {z.shape[2]: unbroken_bytes(vae, z, dist.get_world_size()) for z in (short, long)}
    handle = fxvae.parallelize(vae, methods="decode", state="sharded", compiler="eager")

    def streamed(z):
        with handle.stream() as stream:
            return torch.cat([stream.decode(piece) for piece in z.split(3, 2)], 2)

    calls = {
        "short": (vae.decode, short),
        "replay": (vae.decode, long),
        "stream": (streamed, long),
    }
    for name, (decode, z) in calls.items():
        with fxvae.observe() as seen, warnings.catch_warnings():
            warnings.simplefilter("error", fxvae.FxvaeWarning)
            actual = decode(z)
        plan = seen.explanation
        assert type(actual) is torch.Tensor
        assert seen.was_split
        error = relative_error(actual, expected[:, :, : actual.shape[2]])
        traffic = max(plan.bytes_received) / budgets[z.shape[2]]
        found[name] = error, plan.work_share, traffic, plan.graphs
    return found


def test_it_is_exact_and_split_and_its_breaks_cost_little():
    first, *_ = found = on_ranks(3, decode_in_three_ways, seconds=1200, fresh=True)
    for name, (error, work, traffic, graphs) in first.items():
        print(f"{name}: error {error:.1e}, work {work:.2f}, bytes {traffic:.2f}×, {graphs} graphs")
    assert first["short"][3] == 1
    for error, work, traffic, _ in (figures for own in found for figures in own.values()):
        assert error < 1e-4
        assert work < 1.1
        assert traffic <= 1.3
