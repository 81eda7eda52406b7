"""Whole decoders as users run them: default options, so Inductor, on real ranks."""

from unittest import mock

import pytest
import torch

import fxvae
from fxvae.targets import schedule as schedule_target
from tests.ranks import on_ranks
from tests.smallest import SMALLEST
from tests.splitting import relative_error


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SMALLEST)
def test_a_decoder_is_split_and_equals_one_device(name):
    for found in on_ranks(2, decode, name, seconds=850):
        assert found["compiled graphs"] > 0
        assert found["was split"]
        assert found["work share"] < 1.15
        assert max(found["errors"]) < 1e-5


def decode(name):
    case = SMALLEST[name]
    vae, z = case.build(), case.latent(8, 7)
    split = torch.compile(vae.decode, backend="vae_pp")
    spy = mock.patch.object(
        schedule_target, "compile_schedule", wraps=schedule_target.compile_schedule
    )
    with spy as compile_, fxvae.observe() as seen:
        # The second call shows anything that the first left in a buffer.
        errors = [relative_error(split(x).sample, vae.decode(x).sample) for x in (z, z.flip(-1))]
    return {
        "compiled graphs": compile_.call_count,
        "was split": seen.was_split,
        "work share": seen.explanation.work_share,
        "errors": errors,
    }
