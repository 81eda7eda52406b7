"""All ranks take one verdict: as peers, under a leader, and with ``devices``."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxvae
from fxvae.geometry.grid import Grid
from tests.models.decoder import Decoder, assert_exact, latent, split
from tests.models.looping import Looping, latents
from tests.ranks import on_ranks
from tests.tuning.rigging import favouring

SHAPE = 1, 4, 12, 6
#: The cost model would take none of these.
WINNERS = {"grid": Grid(1, 2), "hide_exchanges": True, "strided_conv": "halo"}


def strided():
    torch.manual_seed(0)
    return Decoder(nn.Conv2d(8, 8, 3, 2, 1))


def assert_tuned(explanation):
    assert explanation.measured.items() >= WINNERS.items()
    assert explanation.grid == (1, 2)
    assert "channel-split all-to-all" not in explanation.rewrites


def on_machines_of_their_own():
    os.environ["FXVAE_TUNING_DIR"] += f"-{dist.get_rank()}"


def tune_as_peers():
    """Only the first rank's clock favours the winners."""
    on_machines_of_their_own()
    model, clip, is_first = strided(), Looping(), dist.get_rank() == 0
    with favouring(**WINNERS | {"passes": 2} if is_first else {"grid": Grid(2, 1)}):
        with fxvae.parallelize(model, compiler="eager") as handle:
            handle.tune([SHAPE])
            assert_tuned(handle.explanation)
        with fxvae.parallelize(clip, compiler="eager", grid=(2, 1), hide_exchanges=False) as handle:
            handle.tune([latents(9).shape])


def call_as_peers():
    on_machines_of_their_own()
    clip, model, z = Looping(), strided(), latent(*SHAPE[2:])
    with fxvae.parallelize(clip, compiler="eager") as handle:
        torch.testing.assert_close(clip.decode(latents(9)), Looping.decode(clip, latents(9)))
        assert handle.explanation.measured["passes"] == 2
    with fxvae.observe() as seen:
        assert_exact(split(model.decode)(z), model.decode(z))
    assert_tuned(seen.explanation)
    with fxvae.observe() as seen:
        assert_exact(split(model.decode, grid=(2, 1))(z), model.decode(z))
    assert seen.explanation.grid == (2, 1)
    assert seen.explanation.measured.keys() & WINNERS.keys() == {"hide_exchanges", "strided_conv"}


@pytest.mark.slow
def test_peers_take_the_first_ranks_verdict_and_in_a_later_job_its_records():
    on_ranks(2, tune_as_peers)
    assert not os.path.exists(f"{os.environ['FXVAE_TUNING_DIR']}-1")  # noqa: PTH110
    on_ranks(2, call_as_peers)


def tune_as_leader():
    model, z = strided(), latent(*SHAPE[2:])
    on_machines_of_their_own()
    handle = fxvae.parallelize(model, inputs="leader", compiler="eager")
    if dist.get_rank():
        with pytest.raises(fxvae.InputError, match="Only the leader"):
            handle.tune([SHAPE])
        handle.serve()
        return handle.explanation.grid
    with handle, favouring(**WINNERS):
        handle.tune([SHAPE])
        assert_exact(model.decode(z), strided().decode(z))
        assert_tuned(handle.explanation)
    assert_tuned(fxvae.explain(model.decode, z, world_size=2))
    assert fxvae.explain(model.decode, z, world_size=2, output="local").grid == (2, 1)
    return handle.explanation.grid


def test_a_leader_sends_its_choices_to_ranks_that_have_no_records():
    assert on_ranks(2, tune_as_leader) == [(1, 2)] * 2


def tune_by_the_clock():
    """One rank's listener cancels the first attempt."""

    def cancel(stage, _):
        if dist.get_rank() and "layer" in stage:
            raise ZeroDivisionError

    with fxvae.parallelize(Decoder(), compiler="eager") as handle:
        with pytest.raises(ZeroDivisionError if dist.get_rank() else fxvae.RankFailedError):
            handle.tune([SHAPE], on_progress=cancel)
        (tuning,) = handle.tune([SHAPE])
        return tuning, handle.explanation.measured


@pytest.mark.slow
def test_peers_that_read_real_clocks_agree():
    first, second = on_ranks(2, tune_by_the_clock)
    assert first == second
    assert not first[0].rejected


@pytest.mark.exhaustive
@torch.no_grad()
def test_devices_with_default_options():
    model, z = strided(), latent(*SHAPE[2:])
    with fxvae.parallelize(model, devices=["cpu", "cpu"]) as handle:
        (tuning,) = handle.tune([SHAPE])
        result = model.decode(z)
        assert handle.explanation.measured == tuning.measured
    assert_exact(result, model.decode(z))
    assert not tuning.rejected
    compiled = torch.compile(model.decode, backend="vae_pp", options={"devices": ["cpu", "cpu"]})
    assert torch.equal(compiled(z), result)
