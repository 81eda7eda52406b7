"""Tuned calls on two ranks, against the default and against explicit options.

The model is SD's VAE at half its width and with fewer blocks, so that a run takes a few minutes.
"""

import os
import random
import statistics
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import AutoencoderKL

import fxvae
from bench.rank_pool import RankPool, seconds_of
from fxvae.cost import winograd

#: The size that is tuned, and one that is not.
SHAPES = {
    "decode": [(1, 4, 16, 16), (1, 4, 24, 24)],
    "encode": [(1, 3, 128, 128), (1, 3, 192, 192)],
}
#: Under these the planner hides every exchange. It is also told that Winograd never pays.
WRONG_FIGURES = {"hardware": {"latency": 1, "launch": 1e-9, "memory_bytes_per_second": 1e15}}
EXPLICIT = {
    "decode": [{"grid": (1, 2)}, {"hide_exchanges": True}],
    "encode": [
        {"strided_conv": "halo"},
        {"strided_conv": "halo", "grid": (1, 2)},
    ],
}
#: Two equal contenders differ by about this much in the median of ``ROUNDS``.
NOISE, ROUNDS = 0.02, 21
LARGEST_GAP, LARGEST_PREDICTION_ERROR = 0.05, 0.2

pytestmark = pytest.mark.timeout(1800)


class Contenders:
    """One rank's. Each has a process group of its own, as a group reads the records only once."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[64, 128, 256, 256],
        ).to(device)
        self.device, self.calls = device, {}

    def tune(self, folder, method, is_wrong):
        with (
            self._records(folder, is_wrong) as options,
            fxvae.parallelize(self.vae, **options) as h,
        ):
            return str(*h.tune(SHAPES[method][:1], method))

    def enter(self, name, folder, method, is_wrong=False, size=0, explicit=None):
        """Compile a contender with the backend alone, and return its predicted time."""
        x = torch.randn(SHAPES[method][size], generator=torch.Generator().manual_seed(0))
        with self._records(folder, is_wrong) as options, fxvae.observe() as seen:
            options |= explicit or {}
            compiled = torch.compile(getattr(self.vae, method), backend="vae_pp", options=options)
            self.calls[name] = partial(compiled, x.to(self.device))
            self.calls[name]()
        return seen.explanation.seconds

    def times(self):
        """Each round takes the contenders in another order."""
        order, found = random.Random(0), {name: [] for name in self.calls}
        for _ in range(ROUNDS):
            for name in order.sample(list(found), len(found)):
                found[name].append(seconds_of(self.calls[name], self.device))
        self.calls.clear()
        torch.compiler.reset()
        return found

    @contextmanager
    def _records(self, folder, is_wrong):
        os.environ["FXVAE_TUNING_DIR"] = folder
        options = {"group": dist.new_group()} | (WRONG_FIGURES if is_wrong else {})
        never = mock.patch.object(winograd, "is_measured_cpu", return_value=False)
        with never if is_wrong else nullcontext():
            yield options


@pytest.fixture(scope="module")
def ranks(device_type):
    with RankPool(Contenders, 2, device_type) as pool:
        yield pool


def ratio(times, name, rival):
    return statistics.median(a / b for a, b in zip(times[name], times[rival], strict=True))


@pytest.mark.parametrize(
    ("method", "is_wrong"), [("decode", False), ("decode", True), ("encode", False)]
)
def test_a_tuned_call(method, is_wrong, ranks, tmp_path, report):
    def enter(name, folder, *settings):
        return ranks.call("enter", name, str(folder), method, *settings)[0]

    summary, _ = ranks.call("tune", str(tmp_path), method, is_wrong)
    predicted = {
        "tuned": enter("tuned", tmp_path, is_wrong),
        "default": enter("default", os.devnull),
        "another size": enter("another size", tmp_path, False, 1),
    }
    if is_wrong:
        del predicted["tuned"]  # A prediction goes by the figures that it is given.
        enter("untuned, wrong figures", os.devnull, True)
    for options in EXPLICIT[method]:
        enter(str(options), os.devnull, False, 0, options)
    times, _ = ranks.call("times")

    rivals = [name for name in times if name not in ("tuned", "another size")]
    shares = {name: ratio(times, "tuned", name) for name in rivals}
    errors = {name: seconds / statistics.median(times[name]) for name, seconds in predicted.items()}
    report(f"{'With wrong figures, ' if is_wrong else ''}{summary}")
    for name, share in shares.items():
        report(f"  the tuned call takes {share:.3f} of the time of: {name}")
    report(f"  predicted over measured: {', '.join(f'{k} {x:.2f}' for k, x in errors.items())}")
    assert shares["default"] <= 1 + NOISE
    assert max(shares.values()) <= 1 + LARGEST_GAP
    del errors["default"]
    assert max(abs(error - 1) for error in errors.values()) <= LARGEST_PREDICTION_ERROR
