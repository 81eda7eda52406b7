import pytest
import torch
import torch.nn.functional as F

from tests.splitting import check_rule, check_split, ramp, weight


def test_any_chain_of_merges_and_permutes_keeps_the_shards(rng, grid):
    x = ramp(2, 3, 2, 7, 5)
    order, merged = rng.sample(range(5), 5), sorted(rng.sample(range(5), 2))

    def fn(x):
        turned = x.sin().permute(order)
        flat = turned.flatten(*merged).cos().unsqueeze(1)
        return flat, flat.view(turned.shape).permute([order.index(dim) for dim in range(5)]) + x

    outcome = check_rule(fn, x, grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)


def test_patches_are_resharded_at_most_once(rng, grid):
    size = rng.choice([2, 3])
    x = ramp(1, 2, 7 * size, 5 * size)
    outcome = check_rule(
        lambda x: (x.sin().view(1, 2, 7, size, 5, size).mean((3, 5)), x.sum()), x, grid=grid
    )
    assert outcome.nodes("mean")[0]["layouts"] != ["whole"]
    assert outcome.nodes("mean")[0]["collectives"] == []


def test_pixel_shuffle_both_ways(rng, grid):
    size = rng.choice([2, 3])

    def fn(x):
        return F.pixel_shuffle(F.pixel_unshuffle(x.sin(), size).cos(), size)

    outcome = check_rule(fn, ramp(1, 2, 7 * size, 5 * size), grid=grid)
    assert outcome.exchanges <= 1
    assert outcome.stays_sharded


def test_repeats_keep_the_shards(grid):
    def fn(x):
        x = x.sin()
        stretched = x.repeat_interleave(2, 2).repeat_interleave(3, -1)
        return stretched, x.repeat(2, 1, 2, 2, 3), x[:, :1].expand(3, -1, 4, -1, -1) + 1

    outcome = check_rule(fn, ramp(1, 2, 7, 5), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)


@pytest.mark.parametrize("rows", [2, 7])
def test_a_shard_of_one_row_is_not_broadcast_or_squeezed(grid, rows):
    column = weight(rows, 1)
    outcome = check_rule(lambda x: (x.sin() * column).squeeze(), ramp(1, 1, rows, 3), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)


def test_rotary_embedding_by_complex_numbers(grid):
    angles = weight(35, 2)

    def fn(x):
        pairs = torch.view_as_complex(x.sin().flatten(2).mT.contiguous().view(1, 35, 2, 2))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles))

    outcome = check_rule(fn, ramp(1, 4, 7, 5), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)


@pytest.mark.parametrize("grid", [(1, 1), (2, 1)], ids=str)
def test_bytes_are_regrouped_however_a_shard_lies_in_memory(grid):
    def fn(x):
        # On one device this copy is dense. On a rank it is a slice that begins at an odd offset.
        pairs = F.pad(x.sin(), [-1, 0]).clone()
        return torch.view_as_complex(pairs) * 2, pairs.view(torch.complex128) * 2

    check_rule(fn, ramp(1, 1, 4, 3), grid=grid)


def test_pairs_that_two_ranks_share_are_gathered_and_made_dense():
    def fn(x):
        return torch.view_as_complex(x.sin()) * 2

    outcome = check_split(fn, ramp(1, 2, 4, 2), grid=(1, 2), on_unsupported="gather")
    assert outcome.plan.rewrites["fallback"] == 1
