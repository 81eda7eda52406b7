"""A block mask is found from the graph, and never made."""

import random

import pytest
import torch
import torch.nn.functional as F

import fxvae
from fxvae.cli.models.presets import PRESETS
from fxvae.driver.plan import lower_rank
from fxvae.ir.metadata import type_of
from fxvae.ir.plan import Rewrite
from fxvae.simplify import blocks, constants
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


def by_rows(hidden=-torch.inf, area=ROWS * COLS):
    mask = torch.full((FRAMES * area,) * 2, hidden, dtype=torch.float64)
    for row in range(len(mask)):
        mask[row, : (row // area + 1) * area] = 0
    return mask[None].expand(2, -1, -1).repeat_interleave(1, 0).view(2, 1, *mask.shape)


def by_columns():
    area = ROWS * COLS
    is_hidden = torch.zeros(1, FRAMES * area, FRAMES * area, dtype=torch.bool)
    for column in range(FRAMES * area):
        is_hidden[:, : column // area * area, column] = True
    return ~is_hidden.repeat(2, 1, 1)[:, None]


def attend(make_mask, grid=(2, 2), **options):
    def fn(x):
        tokens = x.flatten(2).transpose(1, 2)[:, None]
        return F.scaled_dot_product_attention(tokens, tokens.sin(), tokens.cos(), make_mask())

    return check_split(fn, ramp(2, 3, FRAMES, ROWS, COLS), grid=grid, **options)


@pytest.mark.parametrize(
    "make_mask", [by_comparison, by_meshgrid, by_assignment, by_rows, by_columns]
)
def test_each_frame_attends_by_itself_after_one_gather(make_mask, monkeypatch):
    monkeypatch.setattr(constants, "_SMALL", 100)  # As if the mask were too large to compute.
    outcome = attend(make_mask)
    assert len(outcome.nodes("attention")) == FRAMES
    assert outcome.exchanges == 1
    assert outcome.plan.work_share <= 1.25


@pytest.mark.parametrize(
    ("queries", "grid", "calls"), [(20, (2, 2), 2), (1000, (3, 1), 1), (1000, (1, 1), 1)]
)
@pytest.mark.parametrize("make_mask", [by_rows, lambda: (frames()[:, None] - frames()).abs() < 2])
def test_frames_too_small_to_fill_a_device_share_a_call(make_mask, queries, grid, calls):
    apart = attend(make_mask, grid)
    outcome = attend(make_mask, grid, hardware={"queries_at_once": queries})
    assert len(outcome.nodes("attention")) == calls
    assert outcome.plan.work_share <= 1.25
    assert outcome.plan.bytes_received == pytest.approx(apart.plan.bytes_received, abs=256)
    graph = lower_rank(outcome.partitions[0], 0).graph
    attention = torch.ops.aten.scaled_dot_product_attention.default
    for node in graph.find_nodes(op="call_function", target=attention):
        query, key, _, mask = (type_of(x).shape for x in node.args)
        assert query[:2] == key[:2], "fused kernels do not broadcast"
        assert mask == (1, query[1], 1, key[2])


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


@pytest.mark.parametrize("by_hand", [False, True], ids=["a bias", "attention by hand"])
def test_of_any_other_mask_that_is_filled_by_rows_a_rank_makes_only_its_own(by_hand):
    def fn(x):
        tokens, mask = x.flatten(2).mT[:, None], by_rows(hidden=-2, area=12)
        if by_hand:
            return (tokens @ tokens.mT + mask).softmax(-1) @ tokens
        return F.scaled_dot_product_attention(tokens, tokens, tokens, mask)

    outcome = check_split(fn, ramp(2, 3, FRAMES, 4, 3), grid=(2, 1))
    plan = outcome.partitions[0].plan
    shapes = [s for each in plan.instructions for result in each.results for s in result.shapes]
    assert (36, 36) not in [shape[-2:] for shape in shapes]
    assert not outcome.nodes("scatter")


def test_a_row_costs_the_same_however_many_there_are(monkeypatch):
    sizes = []
    merged = blocks.Blocks.merged
    monkeypatch.setattr(
        blocks.Blocks, "merged", lambda x: sizes.append(x.values.numel()) or merged(x)
    )
    attend(by_rows, (2, 1))
    assert 0 < max(sizes) <= (FRAMES + 2) * FRAMES


def test_constants_that_are_written_at_random_keep_their_values():
    rng = random.Random(0)

    def index():
        start = rng.randrange(7)
        return rng.choice([start, slice(start, rng.randint(start, 7), rng.choice([1, 1, 2]))])

    scripts = [[(index(), index()) for _ in range(5)] for _ in range(10)]

    def fn(x):
        results = []
        for script in scripts:
            table = torch.ones(7, 7, dtype=x.dtype)
            for value, where in enumerate(script):
                table[where] = table.T[where] * 2 + value
            results.append(x * table[:, :].T.reshape(1, 7, 1, 7).transpose(1, 2))
        return results

    assert not check_split(fn, ramp(1, 2, 7, 7), grid=(2, 2)).nodes("scatter")


@pytest.mark.slow
def test_hunyuan_video_makes_no_tensor_of_tokens_squared():
    vae, z = PRESETS["hunyuan-video"].empty(), torch.empty(1, 16, 4, 90, 160, device="meta")
    plan = fxvae.explain(vae.decode, z, world_size=8)
    tokens = z[0, 0].numel()
    shapes = (shape for node in plan.to_dict()["nodes"] for shape in node["shapes"])
    assert not any(sum(size >= tokens // 8 for size in shape) > 1 for shape in shapes)
    assert plan.rewrites.keys().isdisjoint({Rewrite.FALLBACK, Rewrite.RESHARD})
