"""What the cost model chooses, and predicts."""

import pytest
import torch
import torch.nn.functional as F

import fxvae
from tests.models.layers import residual
from tests.splitting import check_split, ramp, weight


def test_a_batch_is_split_where_it_divides():
    model = residual().double()
    by_sample = check_split(model, ramp(4, 2, 6, 5), grid=4)
    assert (by_sample.exchanges, by_sample.plan.work_share) == (0, 1)
    assert check_split(model, ramp(2, 2, 5, 8), grid=4).plan.work_share <= 1.1
    assert check_split(model, ramp(3, 2, 6, 5), grid=2).exchanges > 0


def test_slow_links_get_shorter_seams_at_some_cost_in_balance():
    model, x = residual(), torch.empty(1, 2, 33, 36)
    grids = [
        fxvae.explain(model, x, world_size=4, hardware={"link_bytes_per_second": rate}).grid
        for rate in (1e15, 1e6)
    ]
    assert grids == [(1, 4), (2, 2)]


def test_the_predicted_time_follows_the_figures():
    model, x = residual(64).to("meta"), torch.empty(1, 2, 512, 512, device="meta")

    def explain(ranks, **figures):
        return fxvae.explain(model, x, world_size=ranks, hardware=figures, hide_exchanges=False)

    alone, together = explain(1, launch=1e-9), explain(4, launch=1e-9, latency=1e-9)
    assert 2.5 < alone.seconds / together.seconds <= 4
    late = explain(4, launch=1e-9, latency=1.0)
    assert late.seconds == pytest.approx(late.collectives, abs=0.01)
    assert "Predicted time" in str(late)


@pytest.mark.parametrize(("ranks", "working"), [(3, 2), (4, 3), (6, 4), (2, 1), (2, 5)])
def test_only_the_first_ranks_compute(ranks, working):
    model = torch.nn.Sequential(residual(), torch.nn.Conv2d(1, 12, 3, 2, 1)).double()
    work = check_split(model, ramp(1, 2, 12, 12), grid=ranks, max_ranks=working).plan.work
    assert not any(work[working:])
    assert max(work) <= 1.2 * min(work[:working])


def test_a_small_input_goes_to_fewer_ranks_if_asked():
    def working(**figures):
        options = {"max_ranks": "auto", "hardware": {"launch": 1e-12, **figures}}
        outcome = check_split(residual().double(), ramp(1, 2, 12, 12), grid=4, **options)
        return sum(map(bool, outcome.plan.work))

    assert working(latency=1e-2) == 1
    assert working(latency=1e-12, multiply_adds_per_second=1e6) == 4


@pytest.mark.parametrize(
    ("hardware", "said"),
    [({"latancy": 1}, "'latency'"), ({"latency": 0}, "positive"), ("tpu", "cpu")],
)
def test_bad_hardware_figures_are_refused(hardware, said):
    with pytest.raises(fxvae.OptionError, match=said):
        fxvae.explain(torch.sin, torch.ones(1), world_size=1, hardware=hardware)


@pytest.mark.parametrize("is_combined", [True, False])
def test_a_halo_after_statistics_is_combined_with_them_or_else_overlapped(is_combined):
    kernel, mixing = weight(4, 4, 3, 3), weight(4, 4, 1, 1)

    def fn(x):
        x = F.group_norm(x.sin(), 2)
        # Only an elementwise function can be applied to a halo after it has travelled.
        return F.conv2d(F.silu(x) if is_combined else F.conv2d(x, mixing), kernel, padding=1)

    outcome = check_split(fn, ramp(1, 4, 12, 5), grid=(2, 1), hide_exchanges=True)
    assert outcome.exchanges == (1 if is_combined else 2)
    assert ("while the halo travels" in outcome.plan.table()) != is_combined
    unasked = check_split(fn, ramp(1, 4, 12, 5), grid=(2, 1), hardware={"latency": 1.0})
    assert "while the halo travels" not in unasked.plan.table()
