"""The CPU's SiLU, which calls no ``exp``."""

import torch
import torch.nn.functional as F

from fxvae.targets.schedule.silu import silu


@torch.no_grad()
def test_it_rounds_like_eager_and_is_finite_just_where_that_is():
    extremes = torch.tensor([0, 1e-30, 87, 88.5, 89, 1e3, 3.4e38, torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-30, 30, 10001), extremes, -extremes])
    compiled = torch.compile(lambda x: F.silu(x), backend="vae_pp")
    expected = F.silu(x.double()).float()
    for actual in silu(x), compiled(x):
        torch.testing.assert_close(actual, expected, rtol=3e-7, atol=1e-8, equal_nan=True)
