"""SD's decoder in one process with two threads, beside other CPU runtimes."""

import statistics
import time

import pytest
import torch

from bench.peers import PEERS, Decoder
from bench.presets import build_preset

THREADS, LEAST_SPEED_UP, TOLERANCE = 2, 1.25, 1e-4
#: The seconds in which a contender's idle threads stop spinning.
PAUSE = 0.3

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def decoders():
    """The model, and fxvae's decode of it with default options."""
    threads = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    vae = build_preset("sd")
    with torch.no_grad():
        decode = torch.compile(vae.decode, backend="vae_pp", dynamic=False)
        yield Decoder(vae).eval(), lambda z: decode(z).sample
    torch.set_num_threads(threads)


def timed(decode, z):
    """The seconds of a call, and how many cores it has kept busy."""
    time.sleep(PAUSE)
    cpu, start = time.process_time(), time.perf_counter()
    decode(z)
    seconds = time.perf_counter() - start
    return seconds, (time.process_time() - cpu) / seconds


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("pixels", [256, 512])
def test_against(peer, pixels, decoders, exports, rounds, report):
    decoder, ours = decoders
    shape = 2, 1, 4, pixels // 8, pixels // 8
    example, z = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    (folder := exports / f"sd-{pixels}").mkdir(parents=True, exist_ok=True)
    theirs = PEERS[peer](decoder, example, folder, THREADS)
    image, expected = ours(z), torch.as_tensor(theirs(z))
    error = (image - expected).abs().max() / (expected.max() - expected.min())
    assert error <= TOLERANCE

    runs = [(*timed(ours, z), *timed(theirs, z)) for _ in range(rounds)]
    own, own_cores, other, other_cores = map(statistics.median, zip(*runs, strict=True))
    speed_up = statistics.median(slow / fast for fast, _, slow, _ in runs)
    report(
        f"{pixels} px: {speed_up:.2f}× as fast as {peer}, {own:.2f} s against {other:.2f} s, on "
        f"{own_cores:.2f} and {other_cores:.2f} cores. They differ by {error:.1e} of the range."
    )
    assert speed_up >= LEAST_SPEED_UP
