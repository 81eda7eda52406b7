"""What a ``memory_limit`` saves and what it costs in time, and how well memory is predicted."""

import copy
import ctypes
import statistics
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fxvae
from bench.rank_pool import RankPool, seconds_of
from fxvae.cli.models.loading import locate
from fxvae.cli.models.presets import build_preset
from tests.measuring import peak_bytes

#: The latent's shape, and the limit, in even shares of one device's.
DECODERS = {"sd": ((1, 4, 64, 64), 0.55), "qwen-image": ((1, 16, 1, 64, 64), 0.15)}
RANKS = 2
MOST_SLOWDOWN, MOST_COST_OF_AUTO = 1.2, 1.03
TRAINED, PIXELS, MOST_GROWTH = "stabilityai/sd-vae-ft-mse", 768, 1.15
LARGEST_ERROR_OF_PREDICTION = 0.15
TOLERANCE = 1e-4


class Decoders:
    def __init__(self, device):
        self.device = device

    def prepare(self, preset, shape):
        self.vae = build_preset(preset, device=self.device)
        self.latent = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device)

    def compile(self, compiler, limit):
        def compiled(limit):
            options = {"compiler": compiler, "memory_limit": limit}
            # Each has a model of its own, as a call under a tight limit frees the prepared weights.
            return torch.compile(copy.deepcopy(self.vae).decode, backend="vae_pp", options=options)

        self.decoders = {"free": compiled(None), "limited": compiled(limit)}
        free, limited = (decode(self.latent).sample for decode in self.decoders.values())
        assert (free - limited).abs().max() <= TOLERANCE * free.abs().max()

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
def test_a_limit(preset, benchmark, device_type, compiler, rounds, report):
    shape, largest_share = DECODERS[preset]
    seconds = {"free": [], "limited": []}
    with RankPool(Decoders, RANKS, device_type) as pool:
        pool.call("prepare", preset, shape)
        share = max(pool.call("one_device")) / RANKS
        pool.call("compile", compiler, limit := int(largest_share * share))
        memory = {name: max(pool.call("memory", name)) for name in seconds}

        def run(name):
            seconds[name].append(max(pool.call("time", name)))

        benchmark.pedantic(lambda: run("limited"), setup=lambda: run("free"), rounds=rounds)

    slowdown = statistics.median(b / a for a, b in zip(*seconds.values(), strict=True))
    report(
        f"{preset}, {compiler}: a share is {share / 2**20:.0f} MiB, and the limit "
        f"{limit / share:.3f} of it, for {slowdown:.2f}× the time"
    )
    for name, (peak, predicted) in memory.items():
        times = " ".join(f"{each:.2f}" for each in seconds[name])
        report(
            f"  {name:8} {peak / share:.3f} shares, {peak / predicted:.3f} of the prediction, "
            f"seconds {times}"
        )
    assert memory["limited"][0] <= limit
    assert slowdown <= MOST_SLOWDOWN
    for peak, predicted in memory.values():
        assert peak == pytest.approx(predicted, rel=LARGEST_ERROR_OF_PREDICTION)


def resident_growth(call):
    """The most that a call adds to the resident set, its CPU seconds, and its result."""

    def status(name):
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(name))

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before, start = status("VmRSS"), time.process_time()
    result = call()
    return status("VmHWM") - before, time.process_time() - start, result


@pytest.mark.timeout(3600)
@torch.no_grad()
def test_a_trained_model_in_a_sixth_of_its_memory(compiler, report):
    try:
        vae = locate(TRAINED).load(torch.float32, torch.device("cpu"))
    except fxvae.InputError as error:
        pytest.skip(str(error))
    colours = torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(0)) * 2 - 1
    small = vae.encode(F.interpolate(colours, PIXELS // 3, mode="bicubic")).latent_dist.mode()
    latent = F.interpolate(small, scale_factor=3)
    runs = {"eager": resident_growth(lambda: vae.decode(latent).sample)}
    limit, _, truth = runs["eager"]
    limit //= 6
    vae.enable_tiling()
    runs["tiling"] = resident_growth(lambda: vae.decode(latent).sample)
    vae.disable_tiling()
    with fxvae.parallelize(vae, compiler=compiler, memory_limit=limit) as handle:
        vae.decode(latent)
        runs["fxvae"] = resident_growth(lambda: vae.decode(latent).sample)
        report(f"A limit of {limit / 2**20:.0f} MiB. {' '.join(handle.explanation.notes[-2:])}")
    errors = {name: (run[2] - truth).abs().max() / truth.abs().max() for name, run in runs.items()}
    for name, (growth, seconds, _) in runs.items():
        report(
            f"  {name:6} {growth / 2**20:5.0f} MiB, {seconds:5.1f} CPU s, error {errors[name]:.1e}"
        )
    assert errors["fxvae"] <= TOLERANCE
    assert runs["fxvae"][0] <= MOST_GROWTH * limit


@pytest.mark.timeout(3600)
@torch.no_grad()
def test_the_automatic_limit_costs_nothing_with_memory_to_spare(compiler, rounds, report):
    cpu, latent = torch.device("cpu"), torch.randn(1, 4, 16, 16)
    vae = build_preset("sd", device=cpu)

    def times(limit):
        """The first wait, with kernels on disk, and the quickest of some warm calls."""
        torch.compiler.reset()
        with fxvae.parallelize(own := copy.deepcopy(vae), compiler=compiler, memory_limit=limit):
            first, *warm = (seconds_of(lambda: own.decode(latent), cpu) for _ in range(6))
        return first - min(warm), min(warm)

    times(None)
    found = [np.divide(times("auto"), times(None)) for _ in range(rounds)]
    wait, warm = np.median(found, axis=0)
    report(f'"auto" against None: {wait:.3f}× the first wait, and {warm:.3f}× the warm time')
    assert max(wait, warm) <= MOST_COST_OF_AUTO
