"""A loaded AOTInductor artifact's first call beside its later ones, in fresh processes."""

import statistics
import time

import pytest
import torch

import fxvae
from bench.rank_pool import RankPool, seconds_of
from fxvae.cli.models.presets import build_preset
from fxvae.runtime import devices

PRESET, SHAPE, RANKS = "sd", (1, 4, 16, 16), 2
MOST_SLOWDOWN = 1.5
TOLERANCE = 1e-4


def latent(device):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(device)


class Server:
    def __init__(self, device):
        self.device, self.latent = device, latent(device)
        torch.backends.cudnn.allow_tf32 = False

    def load(self, path, warm_up):
        start = time.perf_counter()
        self.decode = fxvae.load(path, warm_up=warm_up)
        return time.perf_counter() - start

    def time(self):
        return seconds_of(lambda: self.decode(self.latent), self.device)

    def image(self):
        return self.decode(self.latent).sample.cpu().numpy()


@pytest.fixture(scope="module")
def artifact(request, tmp_path_factory):
    """Its path, the type of its device, and the image that one eager device gives."""
    device_type = devices.choose(request.config.getoption("--device"), RANKS)
    if device_type == "npu":
        pytest.skip("AOTInductor compiles for CPU and CUDA.")
    torch.backends.cudnn.allow_tf32 = False
    vae, z = build_preset(PRESET, device=devices.claim(device_type, 0)), latent(device_type)
    path = tmp_path_factory.mktemp("artifact")
    fxvae.export(vae.decode, [z], path, world_size=RANKS, compiler="inductor")
    with torch.no_grad():
        return path, device_type, vae.decode(z).sample.cpu().numpy()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("warm_up", [True, False], ids=["default", "no warm-up"])
def test_first_call(artifact, warm_up, benchmark, rounds, report):
    path, device_type, expected = artifact
    later = []
    with RankPool(Server, RANKS, device_type) as pool:
        loading = max(pool.call("load", path, warm_up))
        first = max(pool.call("time"))
        benchmark.pedantic(lambda: later.append(max(pool.call("time"))), rounds=rounds)
        images = pool.call("image")

    error = max(float(abs(image - expected).max() / abs(expected).max()) for image in images)
    slowdown = first / statistics.median(later)
    benchmark.extra_info.update(device=device_type, load=loading, first=first, error=error)
    report(
        f"{PRESET} artifact, warm_up={warm_up}: load {loading:.2f} s, first call {first:.3f} s, "
        f"later {statistics.median(later):.3f} s ({slowdown:.2f}×), error {error:.0e}"
    )
    assert error <= TOLERANCE
    if warm_up:
        assert slowdown <= MOST_SLOWDOWN
