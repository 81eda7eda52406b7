"""What the cost model charges for an exchange."""

import pytest
import torch

import fxvae

#: A machine on which only the ranks of a collective take time.
FIGURES = {
    "multiply_adds_per_second": 1e30,
    "memory_bytes_per_second": 1e30,
    "link_bytes_per_second": 1e30,
    "launch": 1e-30,
    "latency": 1.0,
    "latency_per_rank": 0.25,
}


@pytest.mark.parametrize(("ranks", "working"), [(2, 2), (6, 6), (6, 2)])
def test_a_halo_exchange_involves_ranks_that_are_no_neighbours(ranks, working):
    conv, x = torch.nn.Conv2d(2, 2, 3, padding=1), torch.empty(1, 2, 24, 8)
    options = {"grid": (ranks, 1), "max_ranks": working, "output": "local", "hardware": FIGURES}
    plan = fxvae.explain(lambda x: conv(conv(x)), x, world_size=ranks, **options)
    assert plan.collectives == 1
    assert plan.seconds == pytest.approx(1 + 0.25 * (ranks - 2))
