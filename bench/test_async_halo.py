"""Time lost to slow links, with exchanges hidden behind work and without."""

import statistics
import time

import pytest
import torch

from bench.rank_pool import RankPool, seconds_of
from fxvae.cli.models.presets import build_preset

PRESET, SHAPE = "qwen-image", (1, 16, 1, 32, 32)
LATENCY = 0.015
LARGEST_SHARE = 1 / 3


class Decoders:
    """Each collective ends ``LATENCY`` after it has begun at the earliest, as on a slow link."""

    def __init__(self, device):
        self.device, self.lost, self.started = device, 0.0, 0.0
        self.latent = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
        vae, common = build_preset(PRESET, device=device), {"compiler": self.compile}
        variants = {"hidden": {"hardware": {"latency": LATENCY}}, "open": {"hide_exchanges": False}}
        self.decoders = {
            name: torch.compile(vae.decode, backend="vae_pp", options=common | options)
            for name, options in variants.items()
        }

    def compile(self, module, inputs):
        for wait in module.graph.find_nodes(op="call_function", target=_WAIT):
            with module.graph.inserting_after(wait.args[0]):
                module.graph.call_function(self.begin)
            with module.graph.inserting_before(wait):
                module.graph.call_function(self.end)
        return torch.fx.Interpreter(module).run

    def begin(self):
        torch.get_device_module(self.device).synchronize()
        self.started = time.perf_counter()

    def end(self):
        torch.get_device_module(self.device).synchronize()
        time.sleep(left := max(self.started + LATENCY - time.perf_counter(), 0))
        self.lost += left

    def time(self, name):
        """The whole call, and the part of it that was spent waiting for the link."""
        self.lost = 0.0
        return seconds_of(lambda: self.decoders[name](self.latent), self.device), self.lost


_WAIT = torch.ops._c10d_functional.wait_tensor.default


@pytest.mark.timeout(3600)
def test_async_halo(benchmark, device_type, rounds, report):
    runs = {"open": [], "hidden": []}
    with RankPool(Decoders, 2, device_type) as pool:

        def run(name):
            runs[name].append(max(pool.call("time", name)))

        for name in runs:
            pool.call("time", name)
        benchmark.pedantic(lambda: run("hidden"), setup=lambda: run("open"), rounds=rounds)

    lost = {name: statistics.median(waiting for _, waiting in own) for name, own in runs.items()}
    report(f"{PRESET} with {LATENCY * 1e3:.0f} ms added to each exchange")
    for name, own in runs.items():
        report(f"  {name:7} waits {lost[name]:.3f} s, of {' '.join(f'{t:.2f}' for t, _ in own)} s")
    assert lost["hidden"] <= LARGEST_SHARE * lost["open"]
