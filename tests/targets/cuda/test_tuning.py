"""Tuning runs every stage and candidate over the stand-in. Its times and values mean nothing."""

import gc
from unittest import mock

import pytest
import torch

import fxvae
from fxvae.tuning.rounding import Reference
from tests.models.decoder import our_warnings
from tests.models.served import Vae, latent
from tests.targets.cuda.device import live_graphs
from tests.targets.cuda.warm import DEVICE

pytestmark = pytest.mark.timeout(1800)


@torch.no_grad()
def test_two_devices_try_each_choice_and_keep_no_graph_of_a_trial():
    vae, stages = Vae().to(DEVICE, torch.bfloat16), []
    with (
        mock.patch.object(Reference, "allows", return_value=True),
        our_warnings() as said,
        fxvae.parallelize(vae, devices=[DEVICE, "cuda:1"]) as handle,
    ):
        (tuning,) = handle.tune([latent().shape], on_progress=lambda x, _: stages.append(x))
        assert handle.explanation.measured == tuning.measured
        gc.collect()
        assert live_graphs() <= 1
    assert not [*said, *tuning.rejected, *tuning.skipped]
    tried = {
        f"tuning: {each}" for each in ("device_graphs=True", "grid=1×2", "hide_exchanges=True")
    }
    assert tried <= set(stages)
