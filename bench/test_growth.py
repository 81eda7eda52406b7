"""How compilation, planning, time and memory grow with the picture and the clip."""

import statistics
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import fxvae
from bench.presets import build_preset
from bench.rank_pool import RankPool, seconds_of
from tests.measuring import peak_bytes
from tests.models.layers import Recording
from tests.zoo import ZOO

MOST_NODES = 1.2
#: A small latent, and one with ten times the pixels, or that decodes to ten times the frames.
SIZES = {
    "sd": ((1, 4, 16, 16), (1, 4, 40, 64)),
    "wan2.1": ((1, 16, 2, 8, 8), (1, 16, 14, 8, 8)),
}

pytestmark = pytest.mark.timeout(3600)


def test_nodes_given_to_the_compiler(report):
    case, nodes = ZOO["wan21"], {}
    for frames in (4, 16):
        torch.compiler.reset()
        z, compiler = case.latent(8, 8, frames), Recording()
        fxvae.simulate(case.build().decode, z, world_size=2, compiler=compiler)
        nodes[frames] = compiler.nodes
    report(f"wan21 on 2 ranks: {nodes[4]} nodes for 4 latent frames, {nodes[16]} for 16")
    assert nodes[16] <= MOST_NODES * nodes[4]


def test_planning_a_full_clip(baseline, rounds, report):
    def seconds(frames, source=None):
        flags = f"--model wan2.1 --size 1280x720 --frames {frames} --ranks 8"
        command, start = (
            [sys.executable, "-m", "fxvae", "plan", *flags.split()],
            time.perf_counter(),
        )
        subprocess.run(command, check=True, capture_output=True, timeout=1800, cwd=source)
        return time.perf_counter() - start

    runs = [(seconds(81), seconds(161), seconds(81, baseline)) for _ in range(rounds)]
    short, long, before = map(statistics.median, zip(*runs, strict=True))
    report(
        f"fxvae plan of Wan at 720p on 8 ranks: {short:.1f} s for 81 frames, {short / before:.2f} "
        f"of the baseline's; {long / short:.2f}× that for 161"
    )
    assert short < before / 2
    assert long <= 1.2 * short


class Decoder:
    def __init__(self, device):
        self.device = device

    def prepare(self, preset, compiler):
        """For each size: the model's own work, and our peak less the output."""
        vae, found = build_preset(preset, device=self.device), []
        self.latents = [torch.ones(shape, device=self.device) for shape in SIZES[preset]]
        options = {"compiler": compiler}
        self.decode = torch.compile(vae.decode, backend="vae_pp", dynamic=False, options=options)
        for z in self.latents:
            with fxvae.observe() as seen:
                self.decode(z)
            peak, result = peak_bytes(lambda z=z: self.decode(z), self.device)
            plan = seen.explanation
            found.append(
                (max(plan.work) / plan.work_share, peak - result.sample.nbytes, plan.seconds)
            )
        dist.barrier()
        return found

    def time(self, size):
        return seconds_of(lambda: self.decode(self.latents[size]), self.device)


@pytest.mark.parametrize("preset", SIZES)
def test_ten_times_the_size(preset, device_type, compiler, rounds, report):
    with RankPool(Decoder, 2, device_type) as pool:
        small, large = pool.call("prepare", preset, compiler)[0]
        runs = [[max(pool.call("time", size)) for size in (0, 1)] for _ in range(rounds)]
    work, memory = large[0] / small[0], large[1] / small[1]
    slowdown = statistics.median(long / short for short, long in runs)
    errors = (
        each[2] / statistics.median(own) for each, *own in zip((small, large), *runs, strict=True)
    )
    report(
        f"{preset}, {compiler}: {work:.1f}× the work takes {slowdown:.1f}× the time and "
        f"{memory:.1f}× the memory; "
        f"predicted over measured time: {', '.join(f'{e:.2f}' for e in errors)}"
    )
    assert slowdown <= work
    assert memory <= work
