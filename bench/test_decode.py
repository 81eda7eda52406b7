"""Full-size decoders on two ranks, beside DistVAE, one eager rank and one Inductor rank."""

import copy
import statistics
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fxvae
from bench.presets import LATENTS, build_preset
from bench.rank_pool import RankPool, seconds_of
from tests.measuring import peak_bytes

#: Over DistVAE.
LEAST_SPEED_UP = {"sd": 1.4, "qwen-image": 3.0, "wan2.1": 1.35}
LARGEST_MEMORY_SHARE = 1.15
LARGEST_PREDICTION_ERROR = 0.15
LARGEST_HALO_SHARE = 0.65
TOLERANCE = 1e-4

OURS, DISTVAE, OURS_ALONE, INDUCTOR, EAGER = CONTENDERS = (
    "fxvae, 2 ranks",
    "DistVAE, 2 ranks",
    "fxvae, 1 rank",
    "Inductor, 1 rank",
    "eager, 1 rank",
)

pytestmark = pytest.mark.timeout(3600)


class Decoders:
    """One rank's contenders. Those that run alone are dealt out, so that they compile at once."""

    def __init__(self, device):
        self.device = device
        # Float32 means float32 for every contender, on CUDA too.
        torch.backends.cudnn.allow_tf32 = False

    def prepare(self, preset, shape):
        from distvae.vae import parallelize_decoder

        vae = build_preset(preset, device=self.device)
        theirs = copy.deepcopy(vae)
        parallelize_decoder(theirs, None)
        alone = {"group": [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]}
        self.latent = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        self.decoders = {OURS: torch.compile(vae.decode, backend="vae_pp"), DISTVAE: theirs.decode}
        if dist.get_rank() == 0:
            self.decoders[OURS_ALONE] = torch.compile(vae.decode, backend="vae_pp", options=alone)
            self.decoders[EAGER] = vae.decode
        else:
            self.decoders[INDUCTOR] = torch.compile(vae.decode)
        return {name: f(self.latent).sample.cpu().numpy() for name, f in self.decoders.items()}

    def time(self, name):
        if name not in self.decoders:
            return 0.0
        return seconds_of(lambda: self.decoders[name](self.latent), self.device)

    def memory(self, name):
        """The measured peak less the output, the measured peak, and ours as predicted."""
        if name not in self.decoders:
            return 0, 0, 0
        with fxvae.observe() as seen:
            peak, result = peak_bytes(lambda: self.decoders[name](self.latent), self.device)
        predicted = seen.explanation.peak_memory[dist.get_rank()] if name == OURS else 0
        return peak - result.sample.nbytes, peak, predicted

    def halo_bytes(self):
        """What this rank receives in halos: by our plan, and in DistVAE's own receives."""
        with fxvae.observe() as seen:
            self.decoders[OURS](self.latent)
        nodes = (n for n in seen.explanation.to_dict()["nodes"] if n["op"] == "aten.convolution")
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches:
            self.decoders[DISTVAE](self.latent)
        ops = (op for call in batches.call_args_list for op in call.args[0] if op.op is dist.irecv)
        return sum(n["bytes_received"][dist.get_rank()] for n in nodes), sum(
            op.tensor.nbytes for op in ops
        )


@pytest.fixture(scope="module", params=LATENTS)
def contest(request, device_type):
    """The preset, and ranks whose contenders are compiled and right."""
    with RankPool(Decoders, 2, device_type) as pool:
        first, second = pool.call("prepare", request.param, LATENTS[request.param])
        images = second | first
        for name in (OURS, OURS_ALONE):
            assert abs(images[name] - images[EAGER]).max() <= TOLERANCE * abs(images[EAGER]).max()
        yield request.param, pool


def test_speed(contest, benchmark, rounds, report):
    preset, pool = contest
    shape, least_speed_up = LATENTS[preset], LEAST_SPEED_UP[preset]
    seconds = {name: [] for name in CONTENDERS}

    def run(*names):
        for name in names:
            seconds[name].append(max(pool.call("time", name)))

    # Each round runs every contender once, with the closest rivals of ours next to it.
    benchmark.pedantic(
        lambda: run(OURS),
        setup=lambda: run(EAGER, INDUCTOR, OURS_ALONE),
        teardown=lambda: run(DISTVAE),
        rounds=rounds,
    )

    def ratio(slow, fast):
        return statistics.median(a / b for a, b in zip(seconds[slow], seconds[fast], strict=True))

    benchmark.extra_info.update(seconds=seconds)
    report(f"{preset}, latent {'×'.join(map(str, shape[2:]))}")
    for name in CONTENDERS:
        times = " ".join(f"{each:6.3f}" for each in seconds[name])
        report(f"  {name:17} {ratio(name, OURS):5.2f}×  seconds {times}")
    report(f"  on one rank, fxvae is {ratio(INDUCTOR, OURS_ALONE):.2f}× as fast as Inductor")

    assert ratio(DISTVAE, OURS) >= least_speed_up
    assert ratio(INDUCTOR, OURS_ALONE) >= 1


def test_memory(contest, report):
    preset, pool = contest
    (_, alone, _), (ours, peak, predicted) = (max(pool.call("memory", n)) for n in (EAGER, OURS))
    report(
        f"{preset}: a rank holds {2 * ours / alone:.2f} shares of one eager device's "
        f"{alone / 2**20:.0f} MiB, and {peak / predicted:.2f} of what is predicted"
    )
    assert ours <= LARGEST_MEMORY_SHARE * alone / 2
    assert abs(predicted / peak - 1) <= LARGEST_PREDICTION_ERROR


def test_halo_bytes(contest, report):
    preset, pool = contest
    ours, theirs = map(sum, zip(*pool.call("halo_bytes"), strict=True))
    report(f"{preset}: halos of {ours / 2**20:.1f} MiB, {ours / theirs:.2f} of DistVAE's")
    assert ours <= (LARGEST_HALO_SHARE if preset.startswith("wan") else 1.05) * theirs
