"""Full-size SD from one caller: what `devices=` costs, and what a dedicated rank gains."""

import statistics

import pytest
import torch

import fxvae
from bench.presets import build_preset
from bench.rank_pool import RankPool, seconds_of

SHAPE, REQUESTS = (1, 4, 64, 64), 12
MOST_COST, LEAST_GAIN = 1.05, 1.6

pytestmark = pytest.mark.timeout(3600)


class Server:
    def __init__(self, device):
        self.device, self.vae = device, build_preset("sd", device=device)
        self.z = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
        self.matrix = torch.eye(512, device=device)

    def start(self, has_worker=False, leader_computes=True):
        other = "cpu" if self.device.type == "cpu" else f"{self.device.type}:1"
        devices = [self.device, other] if has_worker else None
        self.handle = fxvae.parallelize(self.vae, devices=devices, leader_computes=leader_computes)
        self.decode()

    def first_call(self):
        """From the one line to the first picture."""
        return seconds_of(lambda: self.start(True), self.device)

    def decode(self):
        return seconds_of(lambda: self.vae.decode(self.z), self.device)

    def denoise(self, steps):
        """Matrix products stand for a denoiser."""
        return seconds_of(lambda: sum(self.matrix @ self.matrix for _ in range(steps)), self.device)

    def serve(self, steps, overlaps):
        def requests():
            futures = []
            for _ in range(REQUESTS):
                self.denoise(steps)
                futures.append(self.handle.submit(self.z))
                if not overlaps:
                    futures[-1].result(600)
            futures[-1].result(600)

        return seconds_of(requests, self.device)


def median_ratio(pairs):
    return statistics.median(max(a) / max(b) for a, b in pairs)


def test_devices_against_torchrun(device_type, rounds, report):
    with (
        RankPool(Server, 2, device_type) as job,
        RankPool(Server, 1, device_type, OMP_NUM_THREADS="1") as script,
    ):
        job.call("start")
        script.call("start", True)
        cost = median_ratio(
            [(script.call("decode"), job.call("decode")) for _ in range(5 * rounds)]
        )
    report(f"a warm decode through devices= takes {cost:.3f}× that under torchrun")
    assert cost <= MOST_COST


def test_devices_against_the_baseline(device_type, baseline, rounds, report):
    firsts, warm = [], []
    for _ in range(1 + rounds):  # The first round fills each one's cache of kernels.
        with (
            RankPool(Server, 1, device_type, OMP_NUM_THREADS="1") as ours,
            RankPool(Server, 1, device_type, baseline, OMP_NUM_THREADS="1") as old,
        ):
            for pool in (ours, old):
                pool.call("denoise", 1)  # Neither is timed while the other starts.
            firsts.append((ours.call("first_call"), old.call("first_call")))
            warm += [(ours.call("decode"), old.call("decode")) for _ in range(4)]
    first, later = median_ratio(firsts[1:]), median_ratio(warm)
    report(
        f"through devices=, the first call takes {first:.2f}× the baseline's time "
        f"({firsts[-1][0][0]:.1f} s against {firsts[-1][1][0]:.1f} s), and a warm one {later:.3f}×"
    )
    assert max(first, later) <= MOST_COST


def test_a_dedicated_rank(device_type, rounds, report):
    with RankPool(Server, 1, device_type, OMP_NUM_THREADS="1") as script:
        script.call("start", True, False)
        (decode,), (denoise,) = script.call("decode"), script.call("denoise", 200)
        steps = round(200 * decode / denoise)
        runs = [[script.call("serve", steps, on) for on in (False, True)] for _ in range(rounds)]
        script.call("start", True)
        shared = script.call("serve", steps, False)
    gain = median_ratio(runs)
    report(
        f"with a dedicated rank, {REQUESTS} requests complete {gain:.2f}× as often as in sequence, "
        f"and {median_ratio([(shared, runs[-1][1])]):.2f}× as often as when both ranks decode"
    )
    assert gain >= LEAST_GAIN
