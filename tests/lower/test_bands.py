"""What a refusal of `memory_limit` offers instead."""

import pytest
import torch.nn.functional as F

import fxvae
from tests.splitting import ramp, relative_error, run_split, weight


def test_the_smallest_limit_is_met_by_every_rank():
    """The middle rank holds most, with two halos. The first saves least, with the whole result."""
    widen, narrow, x = weight(32, 2, 3, 3), weight(8, 32, 3, 3), ramp(1, 2, 192, 8)

    def fn(x):
        return F.conv2d(F.silu(F.conv2d(x, widen, padding=1)), narrow, padding=1)

    options = {"grid": (3, 1), "output": "first"}
    with pytest.raises(fxvae.MemoryLimitError) as refusal:
        fxvae.explain(fn, x, world_size=3, memory_limit=1, **options)
    limit = refusal.value.smallest
    outcome = run_split(fn, x, memory_limit=limit, **options)
    assert relative_error(outcome.result, fn(x)) < 1e-11
    assert 0.95 * limit < max(outcome.plan.peak_memory) <= limit
