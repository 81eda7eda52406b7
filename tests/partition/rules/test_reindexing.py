import pytest
import torch
import torch.nn.functional as F

from tests.splitting import check_rule, ramp, weight

MODES = ["constant", "reflect", "replicate", "circular"]


def draw_pad(rng, mode, lowest):
    count = rng.choice([2, 3])
    x = ramp(1, 2, *(rng.randint(7, 11) for _ in range(count)))
    amounts = [rng.randint(lowest, 4) for _ in range(2 * count)]
    return x, (amounts, mode, rng.choice([None, 1.5]) if mode == "constant" else None)


@pytest.mark.parametrize("mode", MODES)
def test_any_pad_is_exact(rng, grid, mode):
    x, how = draw_pad(rng, mode, -2)
    outcome = check_rule(lambda x: F.pad(x.sin(), *how).cos(), x, grid=grid)
    assert outcome.stays_sharded
    assert outcome.exchanges <= (mode in ("reflect", "circular"))


@pytest.mark.parametrize("mode", MODES)
def test_a_pad_a_slice_and_a_convolution_cost_one_exchange(rng, grid, mode):
    x, how = draw_pad(rng, mode, 0)
    conv, w = getattr(F, f"conv{x.ndim - 2}d"), weight(2, 1, *[3] * (x.ndim - 2))
    outcome = check_rule(
        lambda x: conv(F.pad(x.sin(), *how)[:, 1:], w), x, grid=grid, optimize=False
    )
    assert outcome.exchanges == 1


def test_a_pad_of_one_value_inside_padding_of_another(grid):
    w = weight(2, 2, 3, 3)
    check_rule(
        lambda x: F.conv2d(F.pad(x.sin(), [1, 2, 2, 1], value=7.0), w, padding=2),
        ramp(1, 2, 7, 5),
        grid=grid,
    )


def test_any_slice_is_exact(rng, grid):
    rows, cols = (
        slice(rng.randint(0, 4), rng.choice([None, -1, -3, 6]), rng.randint(1, 3)) for _ in "hw"
    )
    outcome = check_rule(lambda x: x.sin()[:, 1:, rows, cols].cos(), ramp(1, 3, 13, 11), grid=grid)
    assert outcome.exchanges <= (1 in outcome.result.shape[2:])


def test_select_flip_and_roll(rng, grid):
    row, shifts = rng.randrange(-7, 7), (rng.randint(-9, 9), rng.randint(-9, 9))

    def fn(x):
        x = x.sin()
        return x[:, :, row] + 1, x[:, 1] + 1, x.flip(1, -1, 2) + 1, x.roll(shifts, (2, -1)) + 1

    check_rule(fn, ramp(2, 2, 7, 5), grid=grid)


def test_a_blend_row_by_row_gathers_each_tile_once():
    def blend(x):
        a, b = x.sin(), x.cos()
        for y in range(6):
            b[:, :, y] = a[:, :, y - 6] * (1 - y / 6) + b[:, :, y] * (y / 6)
        return torch.cat([a[:, :, :-6], b], 2)

    assert check_rule(blend, ramp(1, 2, 13, 5), grid=(3, 1)).exchanges == 2
