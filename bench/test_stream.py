"""Full-size Wan on two ranks: the waits of long clips, and the first frame of a stream."""

import statistics
import time

import pytest
import torch

import fxvae
from bench.rank_pool import RankPool, seconds_of
from fxvae.cli.models.presets import build_preset
from tests.measuring import peak_bytes

SIDE, FRAMES = 16, 21
MOST_TRAFFIC = 1.3

pytestmark = pytest.mark.timeout(3600)


class Decoder:
    def __init__(self, device):
        self.device, self.vae = device, build_preset("wan2.1", device=device)
        self.handle = fxvae.parallelize(self.vae)
        generator = torch.Generator().manual_seed(0)
        self.z = torch.randn(1, 16, FRAMES, SIDE, SIDE, generator=generator).to(device)

    def clip(self, frames):
        return seconds_of(lambda: self.vae.decode(self.z[:, :, :frames].clone()), self.device)

    def stream(self):
        """The seconds until the first frame and the last, and the bytes that were received."""
        start, times = time.perf_counter(), []
        with self.handle.stream() as stream, fxvae.observe() as seen:
            for piece in self.z.split(1, 2):
                stream.decode(piece).sample.cpu()
                times.append(time.perf_counter() - start)
        return times[0], times[-1], max(seen.explanation.bytes_received)

    def traced(self):
        """The bytes of the clip as one graph, and a replay's peak over that graph's predicted."""
        plan = fxvae.explain(self.vae.decode.unsplit, self.z, world_size=2)
        peak, _ = peak_bytes(lambda: self.vae.decode(self.z), self.device)
        return max(plan.bytes_received), peak / max(plan.peak_memory)


def wait(pool, frames):
    first, warm = (max(pool.call("clip", frames)) for _ in range(2))
    return first - warm


def test_long_clips_and_streams(device_type, tmp_path, rounds, report):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with RankPool(Decoder, 2, device_type, **cache) as pool:
        cold = wait(pool, 4)
    with RankPool(Decoder, 2, device_type, **cache) as pool:
        short, long = wait(pool, 4), wait(pool, FRAMES)
        pool.call("stream")
        runs = [(pool.call("stream")[0], max(pool.call("clip", FRAMES))) for _ in range(rounds)]
        whole, peak = pool.call("traced")[0]
    first, last = (statistics.median(own[i] / clip for own, clip in runs) for i in (0, 1))
    (seconds, _, received), _ = runs[-1]
    report(
        f"wait for 4 latent frames: {cold:.1f} s cold, and {short:.1f} s with kernels on disk; "
        f"then for {FRAMES}: {long:.1f} s"
    )
    report(
        f"stream of {FRAMES}: first frame after {seconds:.2f} s, 1/{1 / first:.0f} of the whole "
        f"clip's time; all after {last:.2f}× that time, with {received / whole:.2f}× its bytes"
    )
    report(f"peak of the replayed clip: {peak:.2f} of that predicted for one graph")
    assert long <= short
    assert received <= MOST_TRAFFIC * whole
