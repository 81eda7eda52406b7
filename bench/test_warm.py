"""Warm calls under `parallelize`, and the waits of long clips, against `--baseline` in one run."""

import statistics

import pytest
import torch

import fxvae
from bench.presets import build_preset
from bench.rank_pool import RankPool, seconds_of

#: A preset, its latent, and the method of `Decoder` that decodes it.
CALLS = {
    "a picture of SD": ("sd", (1, 4, 32, 32), "whole"),
    "a replayed clip of Wan": ("wan2.1", (1, 16, 9, 8, 8), "whole"),
    "a stream of Wan": ("wan2.1", (1, 16, 9, 8, 8), "streamed"),
}
LONGER = (1, 16, 21, 8, 8)
#: Rounds of the same code differ by about this much.
MOST_TIME = 1.05

pytestmark = pytest.mark.timeout(3600)


class Decoder:
    def __init__(self, device):
        self.device, self.models = device, {}

    def time(self, preset, shape, way):
        if preset not in self.models:
            vae = build_preset(preset, device=self.device)
            self.models[preset] = vae, fxvae.parallelize(vae)
        z = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        return seconds_of(lambda: getattr(self, way)(*self.models[preset], z), self.device)

    def whole(self, vae, handle, z):
        vae.decode(z)

    def streamed(self, vae, handle, z):
        with handle.stream() as stream:
            for piece in z.split(1, 2):
                stream.decode(piece)


def wait(pool, call):
    first, warm = (max(pool.call("time", *call)) for _ in range(2))
    return first - warm


def test_warm_calls_are_no_slower(device_type, baseline, rounds, report):
    ratios, waits = {}, {}
    with (
        RankPool(Decoder, 2, device_type) as ours,
        RankPool(Decoder, 2, device_type, baseline) as old,
    ):
        for name, call in CALLS.items():
            waits[name] = wait(ours, call), wait(old, call)
            runs = [[max(pool.call("time", *call)) for pool in (ours, old)] for _ in range(rounds)]
            ratios[name] = statistics.median(own / theirs for own, theirs in runs)
            report(
                f"{name}: {ratios[name]:.2f} of the baseline's warm time; the first call waits "
                f"{waits[name][0]:.1f} s against {waits[name][1]:.1f} s"
            )
        later, before = (wait(pool, ("wan2.1", LONGER, "whole")) for pool in (ours, old))
    report(f"a clip of {LONGER[2]} latent frames then waits {later:.1f} s against {before:.1f} s")
    assert max(ratios.values()) <= MOST_TIME
    assert later <= waits["a replayed clip of Wan"][0]
