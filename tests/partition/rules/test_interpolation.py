import pytest
import torch
import torch.nn.functional as F

import fxvae
from tests.splitting import check_rule, ramp, weight

MODES = {"nearest": 0, "nearest-exact": 0, "area": 0, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def draw(rng, mode):
    count = MODES[mode] or rng.choice([2, 3])
    return ramp(1, 2, *(rng.randint(5, 11) for _ in range(count))), count


@pytest.mark.parametrize("mode", MODES)
def test_by_a_whole_factor(rng, grid, mode):
    x, count = draw(rng, mode)
    how = {"scale_factor": [rng.randint(1, 4) for _ in range(count)], "mode": mode}
    outcome = check_rule(lambda x: F.interpolate(x.sin(), **how), x, grid=grid)
    assert outcome.stays_sharded
    assert outcome.exchanges <= bool(MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_by_any_ratio(rng, grid, mode):
    x, count = draw(rng, mode)
    how = {"size": [rng.randint(2, 23) for _ in range(count)]}
    if rng.random() < 0.5:
        how = {"scale_factor": [rng.choice([0.5, 0.7, 1.05, 1.5, 2, 2.3]) for _ in range(count)]}
    if MODES[mode]:
        how |= {"align_corners": rng.random() < 0.5, "antialias": count == 2 and rng.random() < 0.3}
    outcome = check_rule(lambda x: F.interpolate(x.sin(), mode=mode, **how), x, grid=grid)
    assert outcome.stays_sharded
    assert outcome.exchanges <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("how", [{"scale_factor": 41}, {"size": (230, 74)}])
def test_nearest_picks_the_pixels_that_torch_rounds_to(dtype, how):
    x = torch.randint(0, 100, (1, 1, 14, 6)).to(dtype)
    check_rule(lambda x: F.interpolate(x + 1, **how), x, grid=(3, 2), tolerance=0)


def in_both_formats(*shape, dtype=torch.float32):
    x = ramp(*shape, dtype=dtype)
    return x, x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("grid", [(1, 1), (2, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("shape", [(5, 99, 99), (3, 99, 99), (5, 19, 19), (5, 1, 19, 19)], ids=str)
def test_nearest_picks_as_the_kernel_of_the_whole_does(shape, grid):
    """Only some kernels take these scales for 1 and 2, and each rounds in its own precision."""
    near = 0.99 / shape[-1]
    calls = [{"scale_factor": 1 + near}, {"scale_factor": 2 + near}, {"size": 2 * shape[-1] + 16}]

    def fn(*images):
        return [F.interpolate(x + 1, **how) for x in images for how in calls]

    images = *in_both_formats(1, *shape), ramp(1, *shape)
    outcome = check_rule(fn, *images, grid=grid, tolerance=0)
    assert outcome.stays_sharded == (grid != (1, 1))


@pytest.mark.parametrize("size", [(8, 4), (4, 8), (8, 1), (20, 4)], ids=str)
def test_antialiasing_to_shards_of_one_column_is_exact(size):
    modes = ["bilinear", "bicubic"]
    if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
        modes.append("lanczos")

    def fn(*images):
        return [F.interpolate(x + 1, size, mode=m, antialias=True) for x in images for m in modes]

    images = in_both_formats(1, 3, 16, 16, dtype=torch.float64)
    for grid in ((1, 4), (4, 1)):
        check_rule(fn, *images, grid=grid)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_scale_that_leaves_the_size_as_it_is(mode):
    def fn(x):
        return [F.interpolate(x + 1, scale_factor=s, mode=mode) for s in (1.1, (2, 1.1), (1.1, 3))]

    check_rule(fn, ramp(1, 2, 9, 7), grid=(2, 1))


def test_an_infinite_pixel_stays_infinite():
    x = ramp(1, 1, 9, 4)
    x[0, 0, 4] = torch.inf
    check_rule(lambda x: F.interpolate(x + 1, (7, 4), mode="area"), x, grid=(2, 1))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_split_by_a_whole_factor_and_otherwise_gathered(mode):
    def resize(size):
        return lambda x: F.interpolate(x + 1, size, mode=mode)

    x = torch.randint(0, 255, (1, 3, 9, 7), dtype=torch.uint8)
    check_rule(resize((18, 21)), x, grid=(3, 2), tolerance=0)
    check_rule(resize((13, 5)), x, grid=(3, 2), tolerance=0, on_unsupported="gather")
    with pytest.raises(fxvae.UnsupportedOpError, match="fixed point"):
        check_rule(resize((13, 5)), x, grid=(3, 2))


@pytest.mark.parametrize(("scale", "is_folded"), [(2, True), (5, True), (2.1, False), (41, False)])
def test_nearest_is_folded_into_a_convolution_only_if_it_repeats(scale, is_folded):
    w = weight(2, 2, 3, 3)
    outcome = check_rule(
        lambda x: F.conv2d(F.interpolate(x, scale_factor=scale), w), ramp(1, 2, 5, 3), grid=(2, 1)
    )
    assert bool(outcome.nodes("upsample")) != is_folded
