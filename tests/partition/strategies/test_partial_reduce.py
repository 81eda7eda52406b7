"""Statistics over a cut dim equal one device's at any magnitude."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.splitting import check_split, ramp

DTYPES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
#: Of the nine ranks that cut seven rows, two own nothing.
GRIDS = [(3, 1), (9, 1)]


def columns(dtype):
    """Seven rows, with another hard case in each column."""
    noise, lowest = ramp(7, 1, dtype=torch.float32)[:, 0], torch.finfo(dtype).min
    large = min(1e5, -lowest / 2)
    cases = [noise, noise + large, noise * large / 8, noise * 0 + max(-1e9, lowest)]
    for extreme in (lowest, -math.inf, math.inf, math.nan):
        for rows in (slice(None), slice(3), slice(3, None), slice(4, 5)):
            cases.append(noise.clone())
            cases[-1][rows] = extreme
    return torch.stack(cases, 1).to(dtype)[None, None]


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_of_exponentials_are_exact(dtype, grid):
    def fn(x):
        x = x * 1
        return x.softmax(2), x.log_softmax(2), x.logsumexp(2), torch.ops.aten._safe_softmax(x, 2)

    outcome = check_split(fn, columns(dtype), grid=grid, tolerance=DTYPES[dtype])
    assert outcome.exchanges == 4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_moments_norms_and_extrema(dtype):
    def fn(x):
        x = x * 1
        norms = [torch.linalg.vector_norm(x, order, 2) for order in (0, 1, 2, math.inf, -math.inf)]
        return x.var(2), x.std(2), x.mean(2), x.amax(2), x.amin(2), F.rms_norm(x.mT, [7]), norms

    check_split(fn, columns(dtype), grid=(3, 1), tolerance=DTYPES[dtype])


@pytest.mark.parametrize("level", [-1e9, 3e12, 1e18])
def test_a_constant_has_no_spread(level):
    x = torch.full((1, 1, 7, 11), level)
    check_split(lambda x: F.layer_norm(x * 1, [7, 11]), x, grid=(3, 2), tolerance=0)


def test_narrow_integers_and_nothing_to_reduce():
    def fn(x):
        x, none = x * 2, x[:, :0] * 2
        integers = x.sum(2, dtype=torch.int32), x.prod(2, dtype=torch.int16), x.int().logsumexp(2)
        return integers, none.mean((1, 2)), none.sum(), (x > 0).any(())

    check_split(fn, ramp(1, 2, 7, 5), grid=(3, 1), tolerance=1e-6)
