"""The lowest workable ``memory_limit``, what it costs in time, and how well memory is predicted."""

import copy
import statistics

import pytest
import torch
import torch.distributed as dist

import fxvae
from bench.rank_pool import RankPool, seconds_of
from fxvae.cli.models.presets import build_preset
from tests.measuring import peak_bytes

#: The latent's shape, and the most that the lowest limit may be, in even shares of one device's.
DECODERS = {"sd": ((1, 4, 64, 64), 0.55), "qwen-image": ((1, 16, 1, 64, 64), 0.15)}
RANKS = 2
MOST_SLOWDOWN = 1.2
LARGEST_ERROR_OF_PREDICTION = 0.15
TOLERANCE = 1e-4


class Decoders:
    def __init__(self, device):
        self.device = device

    def prepare(self, preset, shape, compiler):
        """The lowest limit."""
        self.vae = build_preset(preset, device=self.device)
        self.latent = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device)

        def compiled(limit):
            options = {"compiler": compiler, "memory_limit": limit}
            # Each has a model of its own, as a call under a tight limit frees the prepared weights.
            return torch.compile(copy.deepcopy(self.vae).decode, backend="vae_pp", options=options)

        with pytest.raises(fxvae.MemoryLimitError) as refusal:
            compiled(1)(self.latent)
        self.decoders = {"free": compiled(None), "limited": compiled(refusal.value.smallest)}
        free, limited = (decode(self.latent).sample for decode in self.decoders.values())
        assert (free - limited).abs().max() <= TOLERANCE * free.abs().max()
        return refusal.value.smallest

    def one_device(self):
        if dist.get_rank():
            return 0
        return peak_bytes(lambda: self.vae.decode(self.latent), self.device)[0]

    def memory(self, name):
        """As measured, and as predicted."""
        with fxvae.observe() as seen:
            peak, _ = peak_bytes(lambda: self.decoders[name](self.latent), self.device)
        return peak, seen.explanation.peak_memory[dist.get_rank()]

    def time(self, name):
        return seconds_of(lambda: self.decoders[name](self.latent), self.device)


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("preset", DECODERS)
def test_lowest_limit(preset, benchmark, device_type, compiler, rounds, report):
    shape, largest_share = DECODERS[preset]
    seconds = {"free": [], "limited": []}
    with RankPool(Decoders, RANKS, device_type) as pool:
        (limit,) = set(pool.call("prepare", preset, shape, compiler))
        share = max(pool.call("one_device")) / RANKS
        memory = {name: max(pool.call("memory", name)) for name in seconds}

        def run(name):
            seconds[name].append(max(pool.call("time", name)))

        benchmark.pedantic(lambda: run("limited"), setup=lambda: run("free"), rounds=rounds)

    slowdown = statistics.median(b / a for a, b in zip(*seconds.values(), strict=True))
    report(
        f"{preset}, {compiler}: a share is {share / 2**20:.0f} MiB, and the lowest limit "
        f"{limit / share:.3f} of it, for {slowdown:.2f}× the time"
    )
    for name, (peak, predicted) in memory.items():
        times = " ".join(f"{each:.2f}" for each in seconds[name])
        report(
            f"  {name:8} {peak / share:.3f} shares, {peak / predicted:.3f} of the prediction, "
            f"seconds {times}"
        )
    assert memory["limited"][0] <= limit <= largest_share * share
    assert slowdown <= MOST_SLOWDOWN
    for peak, predicted in memory.values():
        assert peak == pytest.approx(predicted, rel=LARGEST_ERROR_OF_PREDICTION)
