import pytest
import torch
import torch.nn.functional as F

from tests.splitting import check_split, ramp

MODES = {"nearest": 0, "nearest-exact": 0, "area": 0, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def draw(rng, mode):
    count = MODES[mode] or rng.choice([2, 3])
    return ramp(1, 2, *(rng.randint(5, 11) for _ in range(count))), count


@pytest.mark.parametrize("mode", MODES)
def test_by_a_whole_factor(rng, grid, mode):
    x, count = draw(rng, mode)
    how = {"scale_factor": [rng.randint(1, 4) for _ in range(count)], "mode": mode}
    outcome = check_split(lambda x: F.interpolate(x.sin(), **how), x, grid=grid)
    assert outcome.stays_cut
    assert outcome.exchanges <= bool(MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_by_any_ratio(rng, grid, mode):
    x, count = draw(rng, mode)
    how = {"size": [rng.randint(2, 23) for _ in range(count)]}
    if rng.random() < 0.5:
        how = {"scale_factor": [rng.choice([0.5, 0.7, 1.05, 1.5, 2, 2.3]) for _ in range(count)]}
    if MODES[mode]:
        how |= {"align_corners": rng.random() < 0.5, "antialias": count == 2 and rng.random() < 0.3}
    outcome = check_split(lambda x: F.interpolate(x.sin(), mode=mode, **how), x, grid=grid)
    assert outcome.stays_cut
    assert outcome.exchanges <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("how", [{"scale_factor": 41}, {"size": (230, 74)}])
def test_nearest_picks_the_pixels_that_torch_rounds_to(dtype, how):
    x = torch.randint(0, 100, (1, 1, 14, 6)).to(dtype)
    check_split(lambda x: F.interpolate(x + 1, **how), x, grid=(3, 2), tolerance=0)
