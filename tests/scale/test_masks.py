"""A block mask is found from the graph, and never made."""

import pytest
import torch
import torch.nn.functional as F

import fxvae
from fxvae.integrations.presets import PRESETS
from fxvae.passes.algebra import masks
from fxvae.plan.steps import Rewrite
from tests.splitting import check_split, ramp

FRAMES, ROWS, COLS = 3, 5, 4


def frames():
    return torch.arange(FRAMES).repeat_interleave(ROWS * COLS)


def by_comparison():
    return frames()[:, None] >= frames()


def by_meshgrid():
    x, y = torch.meshgrid(frames(), frames(), indexing="xy")
    return torch.where(x <= y, 0, -torch.inf).double()[None].expand(2, -1, -1)[:, None]


def by_assignment():
    mask = torch.full((FRAMES * ROWS * COLS,) * 2, -torch.inf, dtype=torch.float64)
    for start in range(0, len(mask), ROWS * COLS):
        mask[start : start + ROWS * COLS, : start + ROWS * COLS] = 0
    return mask


def attend(make_mask, grid=(2, 2)):
    def fn(x):
        tokens = x.flatten(2).transpose(1, 2)[:, None]
        return F.scaled_dot_product_attention(tokens, tokens.sin(), tokens.cos(), make_mask())

    return check_split(fn, ramp(2, 3, FRAMES, ROWS, COLS), grid=grid)


@pytest.mark.parametrize(
    ("make_mask", "small"), [(by_comparison, 100), (by_meshgrid, 100), (by_assignment, 10**4)]
)
def test_each_frame_attends_by_itself_after_one_gather(make_mask, small, monkeypatch):
    monkeypatch.setattr(masks, "_SMALL", small)  # As if the mask were too large to compute.
    outcome = attend(make_mask)
    assert len(outcome.nodes("attention")) == FRAMES
    assert outcome.exchanges == 1
    assert outcome.plan.work_share <= 1.25


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda: by_comparison().double(),
        lambda: (frames()[:, None] - frames()) % 2 == 0,
        lambda: torch.stack([by_comparison(), by_comparison().T])[:, None],
    ],
    ids=["a bias", "no interval", "one for each sample"],
)
def test_other_masks_stay(make_mask):
    assert len(attend(make_mask, (2, 1)).nodes("attention")) == 1


@pytest.mark.slow
def test_22_hunyuan_video_makes_no_tensor_of_tokens_squared():
    vae, z = PRESETS["hunyuan-video"].empty(), torch.empty(1, 16, 4, 90, 160, device="meta")
    plan = fxvae.explain(vae.decode, z, world_size=8)
    tokens = z[0, 0].numel()
    shapes = (shape for node in plan.to_dict()["nodes"] for shape in node["shapes"])
    assert not any(sum(size >= tokens // 8 for size in shape) > 1 for shape in shapes)
    assert plan.rewrites.keys().isdisjoint({Rewrite.FALLBACK, Rewrite.RECUT})
