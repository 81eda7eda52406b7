import math
import random

import pytest
import torch
import torch.nn.functional as F

from fxvae.cost.work import unsplit_work
from tests.splitting import GRIDS, check_split, ramp, run_split, weight


@pytest.mark.parametrize("seed", range(16))
def test_any_nearest_upsampling_folds_into_its_convolution(seed):
    rng = random.Random(seed)
    count, groups = rng.choice([2, 2, 3]), rng.choice([1, 2])
    factors, kernel = ([rng.randint(low, 3) for _ in range(count)] for low in (1, 2))
    factors[-1] = max(factors[-1], 2)
    padding, mode = [rng.randrange(k) for k in kernel], rng.choice(["nearest", "nearest-exact"])
    w, b, conv = weight(6, 4 // groups, *kernel), weight(6), getattr(F, f"conv{count}d")

    def fn(x):
        return conv(F.interpolate(x, scale_factor=factors, mode=mode), w, b, 1, padding, 1, groups)

    outcome = check_split(fn, ramp(1, 4, *[3, 7, 5][-count:]), grid=GRIDS[seed % len(GRIDS)])
    assert not outcome.nodes("upsample")


@pytest.mark.parametrize("seed", range(24))
def test_no_tap_is_left_that_meets_only_padding(seed):
    rng = random.Random(seed)
    kernel, stride, dilation = ([rng.randint(1, top) for _ in range(3)] for top in (3, 2, 2))
    size = [rng.choice([1, 1, 2, 6]) for _ in range(3)]
    padding, amounts = [rng.randint(0, 2) for _ in range(3)], []
    for n, k, d, p in zip(size, kernel, dilation, padding, strict=True):
        low = rng.randint(0, 3)
        amounts[:0] = [low, max(d * (k - 1) + 1 - n - low - 2 * p, rng.randint(0, 1))]
    w, b = weight(2, 2, *kernel), weight(2)
    outcome = check_split(
        lambda x: F.conv3d(F.pad(x, amounts), w, b, stride, padding, dilation),
        ramp(1, 2, *size),
        grid=rng.choice([1, 2]),
    )

    # Along each dim, the taps that meet an input for some output. No others may be left.
    live = []
    lows, counts = amounts[-2::-2], outcome.result.shape[2:]
    for n, k, s, d, p, low, count in zip(
        size, kernel, stride, dilation, padding, lows, counts, strict=True
    ):
        starts = (tap * d - p - low for tap in range(k))
        live.append(sum(start < n and start + (count - 1) * s >= 0 for start in starts))
    taps = math.prod(live) or math.prod(kernel)
    assert unsplit_work(outcome.partitions[0].plan.program) == outcome.result.numel() * 2 * taps


def saving(fn, x):
    plain, folded = (run_split(fn, x, grid=1, optimize=flag).plan for flag in (False, True))
    return plain.work[0] / folded.work[0]


def test_folding_and_dropping_taps_save_the_expected_work():
    flat, deep = weight(2, 2, 3, 3), weight(2, 2, 3, 3, 3)
    image, frame = ramp(1, 2, 8, 8), ramp(1, 2, 1, 8, 8)
    assert saving(lambda x: F.conv2d(F.interpolate(x, None, 2), flat, padding=1), image) == 2.25
    assert saving(lambda x: F.conv3d(F.pad(x, [1, 1, 1, 1, 2, 0]), deep), frame) == 3


def test_folded_weights_follow_the_parameters():
    model = torch.nn.Sequential(torch.nn.Upsample(None, 2), torch.nn.Conv2d(2, 2, 3, padding=1))
    compiled = torch.compile(model.forward, backend="vae_pp", options={"compiler": "eager"})
    x = torch.randn(1, 2, 4, 4)
    with torch.no_grad():
        compiled(x)
        model[1].weight.normal_()
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize(
    "padded",
    [
        lambda x: F.pad(x, [1, 1, 1, 1, 2, 0], "replicate"),
        lambda x: F.pad(torch.cat([x[:, :, :1]] * 2 + [x], 2), [1, 1, 1, 1]),
        lambda x: torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2),
    ],
)
def test_taps_on_copies_of_one_frame_are_summed(padded):
    w, frame = weight(2, 2, 3, 3, 3), ramp(1, 2, 1, 8, 7)
    check_split(lambda x: F.conv3d(padded(x), w), frame, grid=(2, 2))
    assert saving(lambda x: F.conv3d(padded(x), w), frame) == 3
    check_split(lambda x: F.conv3d(padded(x), w, stride=(2, 1, 1)), ramp(1, 2, 2, 5, 4), grid=1)


def test_growing_cats_are_one():
    def fn(x):
        clip = x
        for scale in range(4):
            clip = torch.cat([clip, x * scale], 1)
        return clip

    assert len(check_split(fn, ramp(1, 2, 4, 4), grid=1).nodes("cat")) == 1


FLAT, DEEP = weight(2, 2, 3, 3), weight(2, 2, 3, 3, 3)
REWRITTEN = {
    "upsampling": lambda x: F.conv2d(F.interpolate(x[:, :, 0], None, 2), FLAT, padding=1),
    "idle taps": lambda x: F.conv3d(F.pad(x, [1, 1, 1, 1, 2, 0]), DEEP),
    "replicated taps": lambda x: F.conv3d(F.pad(x, [1, 1, 1, 1, 2, 0], "replicate"), DEEP),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rewrite_is_finite_just_where_the_original_is(name):
    x = ramp(1, 2, 1, 9, 8)
    x[0, 0, 0, 4, 2], x[0, 1, 0, 8, 7] = torch.nan, torch.inf
    outcome, expected = run_split(REWRITTEN[name], x, grid=(2, 1)), REWRITTEN[name](x)
    assert sum(outcome.plan.work) < unsplit_work(outcome.partitions[0].captured)
    actual, expected = (y.nan_to_num(1e9, 1e9, 1e9) for y in (outcome.result, expected))
    torch.testing.assert_close(actual, expected)
