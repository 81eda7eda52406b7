"""What a warm call launches and waits for, with torch's own CUDA graphs and NCCL group."""

import gc
import os

import pytest
import torch
import torch.distributed as dist

import fxvae
from fxvae.support.once import WARNED
from tests.models.decoder import our_warnings
from tests.models.layers import Causal
from tests.models.served import Vae, latent
from tests.targets.cuda.device import KERNELS, counting, live_graphs
from tests.targets.cuda.warm import DEVICE, decoder, one_of, warmed

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(autouse=True)
def _no_graph_is_left():
    WARNED.clear()
    with torch.no_grad():
        yield
    torch.compiler.reset()
    gc.collect()
    assert not live_graphs()


@pytest.mark.parametrize("way", ["devices", "all"])
def test_a_warm_flux_call_is_a_few_launches_and_no_early_wait(way, log):
    vae, z = decoder("flux")
    with our_warnings() as said, warmed(vae, z, way):
        before = len(log.calls("send", process=os.getpid()))
        with counting() as counts:
            vae.decode(z)
        assert len(log.calls("send", process=os.getpid())) > before + 30
        if way == "devices":
            log.assert_matched()
    print(dict(+counts))
    assert not said
    assert (counts["graph"], counts["triton"], counts["early_wait"]) == (1, 1, 0)
    assert sum(counts[kind] for kind in KERNELS) <= 10


@pytest.mark.parametrize("way", ["devices", "all"])
def test_without_graphs_no_wait_comes_early_either(way):
    vae, z = Vae().to(DEVICE), latent().to(DEVICE)
    with warmed(vae, z, way, device_graphs=False), counting() as counts:
        vae.decode(z)
    assert (counts["graph"], counts["early_wait"]) == (0, 0)
    assert counts["cudnn"]


@pytest.mark.parametrize("way", ["devices", "all"])
def test_the_repeating_chunk_of_a_clip_and_of_a_stream_is_a_graph(way, log):
    vae, clip = Causal().to(DEVICE), torch.empty(1, 2, 23, 24, 16, device=DEVICE)
    with warmed(vae, clip, way, compiler="eager") as handle:
        with counting() as counts:
            vae.decode(clip)
        assert counts["graph"] >= 4
        assert counts["early_wait"] == 0
        with handle.stream() as stream:
            for z in clip.split(1, 2)[:6]:
                with counting() as counts:
                    stream.decode(z)
        assert (counts["graph"], counts["cudnn"]) == (1, 0)
        if way == "devices":
            log.assert_matched()


def test_a_replay_runs_on_the_callers_stream():
    vae, z = Vae().to(DEVICE), latent().to(DEVICE)
    with fxvae.parallelize(vae, compiler="eager", device_graphs=True) as handle:
        handle.warm_up([z])
        with torch.cuda.stream(torch.cuda.Stream(DEVICE)), counting() as counts:
            vae.decode(z)
    assert (counts["graph"], counts["on_default_stream"]) == (1, 0)


def test_a_group_ends_while_its_graphs_are_in_use():
    """NCCL, and so the stand-in, would wait until they are destroyed."""
    vae, z = Vae().to(DEVICE), latent().to(DEVICE)
    with one_of(8):
        fxvae.parallelize(vae, compiler="eager", device_graphs=True).warm_up([z])
        assert live_graphs() == 1
    assert not dist.is_initialized()
    assert not live_graphs()


def test_an_op_that_waits_for_the_device_leaves_the_graph_out():
    vae, z = Vae().to(DEVICE), latent().to(DEVICE)

    def compiler(module, inputs):
        return lambda *args: (torch.cuda.current_stream().synchronize(), module(*args))[1]

    with our_warnings() as said, fxvae.parallelize(vae, compiler=compiler, device_graphs=True):
        for _ in range(4):
            with counting() as counts:
                vae.decode(z)
    assert ["without a device graph" in text for text in said] == [True]
    assert counts["graph"] == 0 < counts["cudnn"]
    assert torch.randn(1, device=DEVICE).is_cuda, "torch has left the capture"
    torch.cuda.empty_cache()
