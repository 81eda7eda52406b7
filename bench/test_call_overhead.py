"""What the checks between ranks, and all else but the graph, add to a full-size decode."""

import statistics

import pytest
import torch
import torch.distributed as dist

from bench.rank_pool import RankPool, seconds_of
from fxvae.cli.models.presets import build_preset

#: The smallest picture in common use, on which the overhead weighs the most: 512 px.
PRESET, SHAPE = "sd", (1, 4, 64, 64)
LARGEST_SHARE = 0.01
CALLS = 100


class Decoder:
    """A decoder whose graph can be switched off, which leaves all else that a call does."""

    def __init__(self, device):
        self.device, self.results, self.computes = device, None, True
        self.latent = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
        self.vae = build_preset(PRESET, device=device)
        options = {"compiler": self.compile}
        self.decode = torch.compile(self.vae.decode, backend="vae_pp", options=options)

    def compile(self, module, inputs):
        def run(*args):
            if self.computes:
                self.results = module.forward(*args)
            return self.results

        return run

    def time(self, computes, calls, new_weights=False):
        self.computes, seconds = computes, []
        for _ in range(calls):
            if new_weights:
                self.vae.decoder.conv_in.bias.add_(0)
            dist.barrier()
            seconds.append(seconds_of(lambda: self.decode(self.latent), self.device))
        return statistics.median(seconds)


@pytest.mark.timeout(3600)
def test_call_overhead(benchmark, device_type, rounds, report):
    with RankPool(Decoder, 2, device_type) as pool:
        pool.call("time", True, 1)
        decode = max(pool.call("time", True, rounds))
        overhead = max(benchmark.pedantic(pool.call, ("time", False, CALLS), rounds=1))
        with_weights = max(pool.call("time", False, 5, True))
    report(
        f"{PRESET} {SHAPE} on 2 ranks, eager: decode {decode:.3f} s; all but its graph "
        f"{overhead * 1e3:.2f} ms ({overhead / decode:.3%}), or {with_weights * 1e3:.0f} ms "
        f"({with_weights / decode:.2%}) just after the weights changed"
    )
    assert max(overhead, with_weights) < LARGEST_SHARE * decode
