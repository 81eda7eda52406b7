"""The guide's program and its check, on two of the stand-in's NPUs."""

from unittest import mock

import pytest
import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import nn

from fxvae.cli.assumptions import try_assumptions
from tests.manual.pages import run_opening
from tests.models.looping import Looping, is_replayed
from tests.targets.ascend.standin import graphs_in


class Tiny(Looping):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(48, 3, (2, 3, 3), padding=(0, 1, 1))

    def decode(self, z):
        return DecoderOutput(super().decode(z))


def test_the_opening_program(ge_log):
    with (
        mock.patch.object(AutoencoderKLWan, "from_pretrained", return_value=Tiny()),
        mock.patch.object(torch.accelerator, "device_count", return_value=2),
    ):
        ran = run_opening("ascend.md")
    with ran.handle:
        assert is_replayed(ran.handle)
    assert ran.video.shape == (1, 3, 31, 44, 80)
    assert len(graphs_in(ge_log)) == 4  # Two chunks on each rank.


@pytest.mark.exhaustive
def test_only_the_trials_that_need_values_fail_on_the_stand_in(ge_log):
    found = dict(try_assumptions([torch.device("npu", index) for index in range(2)], 300))
    failed = " ".join(failure for failure in found.values() if failure)
    assert (len(found), sum(map(bool, found.values()))) == (10, 3), found
    assert all(word in failed for word in ("weight_cache", "memory_limit", "all_gather"))
