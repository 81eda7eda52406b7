"""A training step through a split decoder, beside one eager device."""

import statistics

import pytest
import torch
import torch.distributed as dist

from bench.rank_pool import RankPool, seconds_of
from fxvae.cli.models.presets import build_preset
from tests.measuring import peak_bytes

PRESET, SHAPE = "sd", (1, 4, 32, 32)
LEAST_SPEED_UP = 1.7
LARGEST_MEMORY = 0.6


class Trainer:
    def __init__(self, device):
        self.device = device
        self.vae = build_preset(PRESET, device=device).requires_grad_()
        self.latent = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
        # With a rate of 0, the rank that also runs alone keeps the weights of the other.
        self.optimiser = torch.optim.SGD(self.vae.parameters(), lr=0)

    def prepare(self, compiler):
        split = torch.compile(self.vae.decode, backend="vae_pp", options={"compiler": compiler})
        self.decoders = {"split": split} | ({} if dist.get_rank() else {"alone": self.vae.decode})
        self.step("split")

    @torch.enable_grad()
    def step(self, name):
        if name in self.decoders:
            self.optimiser.zero_grad()
            self.decoders[name](self.latent).sample.square().mean().backward()
            self.optimiser.step()

    def memory(self, name):
        self.optimiser.zero_grad()
        return peak_bytes(lambda: self.step(name), self.device)[0]

    def time(self, name):
        return seconds_of(lambda: self.step(name), self.device)


@pytest.mark.timeout(3600)
def test_training_step(benchmark, device_type, compiler, rounds, report):
    seconds = {"alone": [], "split": []}
    with RankPool(Trainer, 2, device_type) as pool:
        pool.call("prepare", compiler)
        alone, split = (max(pool.call("memory", name)) for name in seconds)

        def run(name):
            seconds[name].append(max(pool.call("time", name)))

        benchmark.pedantic(lambda: run("split"), setup=lambda: run("alone"), rounds=rounds)

    speed_up = statistics.median(a / b for a, b in zip(*seconds.values(), strict=True))
    report(
        f"{PRESET} training, {compiler}: {speed_up:.2f}× as fast on two ranks, "
        f"in {split / alone:.2f} of {alone / 2**20:.0f} MiB"
    )
    for name, own in seconds.items():
        report(f"  {name} seconds {' '.join(f'{each:.1f}' for each in own)}")
    assert speed_up >= LEAST_SPEED_UP
    assert split <= LARGEST_MEMORY * alone
