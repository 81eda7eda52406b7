"""Whole tiles go to ranks: the model's own, exactly, or fxvae's, with a margin."""

import pytest
import torch
from torch import nn

import fxvae
from tests.models.layers import Causal, Recording, residual
from tests.ranks import on_ranks
from tests.splitting import check_split, ramp, relative_error, run_split
from tests.zoo import ZOO, unwrap

_PIXELS = {f"tile_sample_min_{side}": 16 for side in ("height", "width")}
TILING = {
    "sd": {"tile_latent_min_size": 4, "tile_sample_min_size": 16},
    "wan21": _PIXELS | {f"tile_sample_stride_{side}": 12 for side in ("height", "width")},
    "h3image": _PIXELS | {f"tile_sample_min_overlap_{side}": 4 for side in ("height", "width")},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "frames"),
    [("sd", (6, 6), None), ("wan21", (6, 6), 2), ("h3image", (7, 7), None)],
)
def test_a_tiled_model_equals_its_own_tiled_result(name, size, frames):
    case = ZOO[name]
    vae, z = case.build(), case.latent(*size, frames)
    vars(vae).update(TILING[name], use_tiling=True)
    with torch.no_grad():
        expected = case.decode(vae, z)
    outcome = run_split(vae.decode, z, grid=2)
    assert relative_error(unwrap(outcome.result), expected) < 1e-4
    assert outcome.plan.collectives == 1
    assert outcome.plan.work_share <= 1.35


def tiled(model):
    def decode(z):
        rows = [
            torch.cat([model(z[..., i : i + 4, j : j + 4]) for j in (0, 3, 6)], -1) for i in (0, 3)
        ]
        rows[1][..., 0, :] = (rows[0][..., -1, :] + rows[1][..., 0, :]) / 2
        return torch.cat([rows[0][..., :-1, :], rows[1]], -2)

    return decode


def test_equal_tiles_share_a_body_and_need_no_exchange():
    compiler, model = Recording(), residual().double()
    outcome = check_split(tiled(model), ramp(1, 2, 7, 10), grid=2, compiler=compiler)
    assert (outcome.plan.collectives, outcome.plan.work_share) == (1, 1)
    assert compiler.count("convolution") <= 2 * 2 * 5  # A rank's first tile also folds weights.


def test_tiles_are_sharded_if_too_few_or_if_asked():
    decode, z = tiled(residual().double()), ramp(1, 2, 7, 10)
    assert "shared-out tile" not in fxvae.explain(decode, z, world_size=8).rewrites
    assert "shared-out tile" not in fxvae.explain(decode, z, world_size=2, tiles="cut").rewrites
    assert check_split(decode, z, grid=8, tiles="share").plan.collectives == 1


def test_a_crop_is_no_tile():
    model = residual().double()
    outcome = check_split(lambda z: model(z[..., 1:-1, :]), ramp(1, 2, 9, 5), grid=2, tiles="share")
    assert "shared-out tile" not in outcome.plan.rewrites


@pytest.mark.parametrize("grid", [(2, 1), (2, 2), (1, 3)])
def test_overlap_is_exact_once_the_margin_covers_all_that_an_output_reads(grid):
    model, z = residual(norm=lambda width: nn.Identity()).double(), ramp(1, 2, 12, 12)
    outcome = check_split(model, z, grid=grid, strategy="overlap", margin=3)
    assert outcome.plan.collectives == 1
    assert max(outcome.plan.work) < run_split(model, z, grid=1).plan.work[0]
    near = run_split(model, z, grid=grid, strategy="overlap", margin=1).result
    assert 1e-6 < relative_error(near, outcome.result) < 0.5


@torch.no_grad()
def test_overlap_is_the_model_on_each_window():
    case = ZOO["sd"]
    vae, z = case.build(), case.latent(10, 6)
    result = fxvae.simulate(vae.decode, z, world_size=2, grid=(2, 1), strategy="overlap", margin=2)
    top, bottom, own = case.decode(vae, z[:, :, :7]), case.decode(vae, z[:, :, 3:]), 5 * case.scale
    expected = torch.cat([top[:, :, :own], bottom[:, :, -own:]], 2)
    assert relative_error(result.sample, expected) < 1e-4


def test_an_encoders_margin_is_in_latent_pixels():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(2, 2, 3, 2, 1)).double()
    check_split(model, ramp(1, 2, 28, 16), grid=(2, 1), strategy="overlap", margin=1)


@pytest.mark.parametrize(
    "fn",
    [lambda z: z * 2 if z.shape[-2] > 10 else z, lambda z: z.mean((2, 3), keepdim=True)],
    ids=["another path", "no picture"],
)
def test_overlap_refuses_what_does_not_scale(fn):
    with pytest.raises(fxvae.FxvaeError, match='strategy="overlap"'):
        run_split(fn, ramp(1, 2, 12, 4), grid=(2, 1), strategy="overlap", margin=1)
    assert not torch.compiler.config.dynamic_sources


def _overlap_errors():
    model, options = Causal(), {"strategy": "overlap", "margin": 3, "compiler": "eager"}
    decode = torch.compile(model.decode, backend="vae_pp", options=options)
    clips = [torch.randn(1, 2, 3, rows, 4) for rows in (16, 19)]
    with fxvae.observe() as seen:
        errors = [relative_error(decode(z), model.decode(z)) for z in clips]
    return max(errors), seen.was_split, seen.explanation.collectives


def test_overlap_on_ranks():
    for error, was_split, collectives in on_ranks(2, _overlap_errors):
        assert error < 1e-5
        assert (was_split, collectives) == (True, 2)
