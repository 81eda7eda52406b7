"""Full-size decoders on two ranks, beside DistVAE, one eager rank and one Inductor rank."""

import copy
import statistics
import time

import pytest
import torch
import torch.distributed as dist

from bench.crew import Crew
from fxvae.integrations.presets import build_preset

#: The latent's shape, and the least speed-up over DistVAE.
DECODERS = {
    "sd": ((1, 4, 32, 32), 1.25),
    "qwen-image": ((1, 16, 1, 32, 32), 2.5),
    "wan2.1": ((1, 16, 3, 16, 16), 1.15),
}
LEAST_SCALING = 1.8
TOLERANCE = 1e-4

OURS, DISTVAE, OURS_ALONE, INDUCTOR, EAGER = CONTENDERS = (
    "fxvae, 2 ranks",
    "DistVAE, 2 ranks",
    "fxvae, 1 rank",
    "Inductor, 1 rank",
    "eager, 1 rank",
)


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
        alone = {"group": dist.new_group([0])}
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
        return self._seconds(lambda: self.decoders[name](self.latent))

    def time_control(self, ranks):
        """Fixed work that divides perfectly, with a barrier after each piece.

        How well it scales is how well anything in lockstep can on this machine, right now.
        """
        x, kernel = (
            torch.ones(n, device=self.device) for n in ((1, 256, 34, 128), (256, 256, 3, 3))
        )

        def work():
            for _ in range(20):
                for _ in range(2 // ranks):
                    torch.conv2d(x, kernel)
                if ranks > 1:
                    dist.all_reduce(x.new_zeros(1))

        return self._seconds(work) if dist.get_rank() < ranks else 0.0

    def _seconds(self, work):
        start = time.perf_counter()
        work()
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter() - start


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("preset", DECODERS)
def test_decode(preset, benchmark, device_type, rounds, report):
    shape, least_speed_up = DECODERS[preset]
    seconds = {name: [] for name in CONTENDERS}
    controls = []
    with Crew(Decoders, 2, device_type) as crew:
        first, second = crew.ask("prepare", preset, shape)
        images = second | first

        def run(*names):
            for name in names:
                seconds[name].append(max(crew.ask("time", name)))

        def close_round():
            run(DISTVAE)
            alone, together = (max(crew.ask("time_control", ranks)) for ranks in (1, 2))
            controls.append(alone / together)

        # Each round runs every contender once, with the closest rivals of ours next to it.
        benchmark.pedantic(
            lambda: run(OURS),
            setup=lambda: run(EAGER, INDUCTOR, OURS_ALONE),
            teardown=close_round,
            rounds=rounds,
        )

    def ratio(slow, fast):
        return statistics.median(a / b for a, b in zip(seconds[slow], seconds[fast], strict=True))

    errors = {n: float(abs(x - images[EAGER]).max() / abs(x).max()) for n, x in images.items()}
    benchmark.extra_info.update(
        device=device_type, seconds=seconds, errors=errors, controls=controls
    )
    report(f"{preset}, latent {'×'.join(map(str, shape[2:]))}, on {device_type}")
    for name in CONTENDERS:
        times = " ".join(f"{each:6.3f}" for each in seconds[name])
        report(f"  {name:17} {ratio(name, OURS):5.2f}×  error {errors[name]:.0e}  seconds {times}")
    report(f"  on one rank, fxvae is {ratio(INDUCTOR, OURS_ALONE):.2f}× as fast as Inductor")
    report(f"  perfectly divisible work scales by {' '.join(f'{each:.2f}×' for each in controls)}")

    assert max(errors[OURS], errors[OURS_ALONE]) <= TOLERANCE
    assert ratio(DISTVAE, OURS) >= least_speed_up
    assert ratio(OURS_ALONE, OURS) >= LEAST_SCALING
    assert ratio(INDUCTOR, OURS_ALONE) >= 1
