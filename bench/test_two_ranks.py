"""Two ranks with default options, against `--baseline` and against two independent halves."""

import statistics

import pytest
import torch
import torch.distributed as dist

from bench.presets import LATENTS, build_preset
from bench.rank_pool import RankPool, seconds_of

LEAST_SPEED_UP = 1.2
#: Of what two ranks gain over one if each decodes half a latent by itself.
LEAST_SCALING = 0.9

pytestmark = pytest.mark.timeout(3600)


class Decoder:
    def __init__(self, device):
        self.device = device

    def prepare(self, preset):
        vae = build_preset(preset, device=self.device)
        alone = {"group": [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]}
        self.together = torch.compile(vae.decode, backend="vae_pp")
        self.alone = torch.compile(vae.decode, backend="vae_pp", dynamic=False, options=alone)
        generator = torch.Generator().manual_seed(0)
        self.latent = torch.randn(LATENTS[preset], generator=generator).to(self.device)

    def whole(self):
        return seconds_of(lambda: self.together(self.latent), self.device)

    def half(self):
        """Each rank decodes half the rows as a latent of its own, and waits for no other."""
        half = self.latent.chunk(2, -2)[dist.get_rank()].contiguous()
        return seconds_of(lambda: self.alone(half), self.device)


@pytest.mark.parametrize("preset", LATENTS)
def test_speed(preset, device_type, baseline, rounds, report):
    with (
        RankPool(Decoder, 2, device_type) as ours,
        RankPool(Decoder, 2, device_type, baseline) as old,
    ):
        for pool in (ours, old):
            pool.call("prepare", preset)
        turns = (old, "whole"), (ours, "whole"), (ours, "half")
        _, *runs = ([max(pool.call(what)) for pool, what in turns] for _ in range(1 + rounds))
    speed_up = statistics.median(before / whole for before, whole, _ in runs)
    scaling = statistics.median(half / whole for _, whole, half in runs)
    report(
        f"{preset}: {statistics.median(whole for _, whole, _ in runs):.2f} s, {speed_up:.2f}× as "
        f"fast as the baseline, and {scaling:.2f} of two independent halves"
    )
    assert speed_up >= LEAST_SPEED_UP
    assert scaling >= LEAST_SCALING
