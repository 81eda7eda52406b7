import pytest
import torch
import torch.nn.functional as F

import fxvae
from tests.splitting import check_rule, ramp, weight


def draw(rng, count):
    kernel, stride, dilation = ([rng.randint(1, top) for _ in range(count)] for top in (5, 3, 2))
    reach = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
    padding = [rng.randint(0, r + 1) for r in reach]
    size = [max(r + 1 - 2 * p, 1) + rng.randint(0, 11) for r, p in zip(reach, padding, strict=True)]
    return kernel, stride, padding, dilation, size, rng.choice([1, 1, 2, 4])


@pytest.mark.parametrize("strided_conv", ["channel_split", "halo"])
@pytest.mark.parametrize("count", [2, 3])
def test_any_convolution_is_exact(rng, grid, count, strided_conv):
    kernel, stride, padding, dilation, size, groups = draw(rng, count)
    conv = getattr(F, f"conv{count}d")
    bias = weight(8) if rng.random() < 0.7 else None
    outcome = check_rule(
        lambda x, w, b: conv(x.sin(), w, b, stride, padding, dilation, groups),
        *(ramp(rng.randint(1, 2), 4, *size), weight(8, 4 // groups, *kernel), bias),
        grid=grid,
        strided_conv=strided_conv,
        optimize=rng.random() < 0.5,
    )
    assert outcome.exchanges <= (1 if strided_conv == "halo" else 2)


@pytest.mark.parametrize("count", [2, 3])
def test_any_transposed_convolution(rng, grid, count):
    kernel, stride, padding, dilation, size, groups = draw(rng, count)
    size = [n + 2 * p for n, p in zip(size, padding, strict=True)]
    extra = [rng.randrange(max(s, d)) for s, d in zip(stride, dilation, strict=True)]
    conv = getattr(F, f"conv_transpose{count}d")
    outcome = check_rule(
        lambda x, w, b: conv(x.sin(), w, b, stride, padding, extra, groups, dilation),
        *(ramp(1, 4, *size), weight(4, 8 // groups, *kernel), weight(8)),
        grid=grid,
    )
    assert outcome.exchanges <= 1


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_modes_cost_one_exchange(rng, grid, mode):
    kernel = rng.randint(2, 5), rng.randint(2, 5)
    conv = torch.nn.Conv2d(3, 4, kernel, padding="same", padding_mode=mode).double()
    outcome = check_rule(lambda x: conv(x.sin()), ramp(1, 3, 13, 11), grid=grid)
    assert outcome.exchanges == 1
    assert outcome.plan.work_share < 1.5


def test_a_halo_is_only_the_rows_beside_the_cut():
    x, w = ramp(1, 4, 30, 10), weight(4, 4, 3, 3)
    outcome = check_rule(lambda x: F.conv2d(x.sin(), w, padding=1), x, grid=(3, 1))
    (conv,) = outcome.nodes("convolution")
    row = 4 * 10 * x.element_size()
    assert conv["bytes_received"] == [row, 2 * row, row]
    assert outcome.plan.work_share == 1


def test_a_channel_split_shares_the_work_and_says_what_a_halo_would_save():
    x, w = ramp(1, 4, 24, 24), weight(8, 4, 3, 3)
    split, halo = (
        check_rule(lambda x: F.conv2d(x.sin(), w, None, 2, 1), x, grid=(2, 2), strided_conv=how)
        for how in ("channel_split", "halo")
    )
    (by_channel,), (by_halo,) = split.nodes("convolution"), halo.nodes("convolution")
    assert by_channel["collectives"] == ["all_gather", "all_to_all"]
    assert 'strided_conv="halo" would move' in by_channel["reason"]
    assert sum(by_halo["bytes_received"]) * 10 < sum(by_channel["bytes_received"])
    assert split.plan.work_share == halo.plan.work_share == 1


@pytest.mark.parametrize(
    ("rows", "rewrite"), [(4088, "channel-split all-to-all"), (4096, "halo exchange")]
)
def test_an_input_past_32_bits_is_not_gathered(rows, rewrite):
    x, w = torch.empty(1, 128, rows, 4096, device="meta"), weight(128, 128, 3, 3).float().to("meta")
    plan = fxvae.explain(lambda x: F.conv2d(x.sin(), w, None, 2, 1), x, world_size=4)
    assert plan.rewrites[rewrite] == 1
    assert not plan.warnings


@pytest.mark.parametrize("kernel", [1, 3])
def test_convolution_over_flattened_pixels(grid, kernel):
    w = weight(4, 3, kernel)
    outcome = check_rule(lambda x: F.conv1d(x.sin().flatten(2), w), ramp(1, 3, 7, 5), grid=grid)
    assert outcome.stays_sharded
    assert outcome.exchanges == (kernel > 1)


def test_a_crop_that_leaves_one_rank_all_rows_is_resharded():
    w = weight(3, 3, 3, 3)
    outcome = check_rule(
        lambda x: F.conv2d(x.sin()[:, :, :12], w, padding=1), ramp(1, 3, 36, 5), grid=(3, 1)
    )
    assert (outcome.plan.work_share, outcome.exchanges) == (1, 1)
