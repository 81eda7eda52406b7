import torch

from tests.splitting import check_rule, ramp, weight


def test_cat_along_any_dim(rng, grid):
    dim = rng.randrange(-4, 4)

    def fn(x):
        x = x.sin()
        parts = [x.narrow(dim, 0, 1), x, torch.ones_like(x).narrow(dim, 0, 2), x.cos().float()]
        return torch.cat(parts, dim), torch.stack([x, x.cos()], dim)

    outcome = check_rule(fn, ramp(2, 3, 7, 5), grid=grid)
    assert outcome.stays_sharded


def test_chunks_of_a_merged_dim_rejoin_in_place(rng, grid):
    size, w = rng.randint(3, 40), weight(3, 3)

    def fn(x):
        rows = x.sin().permute(0, 2, 3, 1).flatten(0, 2)
        return torch.cat([chunk @ w for chunk in rows.split(size)]).view(2, 7, 5, 3)

    outcome = check_rule(fn, ramp(2, 3, 7, 5), grid=grid)
    assert outcome.stays_sharded
    assert outcome.exchanges <= 2 * (70 % size == 1)


def test_assignment_along_any_dim(rng, grid):
    dim, index = rng.randrange(4), rng.randrange(-2, 2)

    def fn(x):
        out = x.sin()
        out.narrow(dim, 1, 2).copy_(x.cos().narrow(dim, 0, 2))
        out.select(dim, index).fill_(3)
        return out

    check_rule(fn, ramp(3, 4, 7, 5), grid=grid)


def test_a_result_filled_frame_by_frame_is_never_whole_on_a_rank():
    def fn(x):
        out = torch.empty_like(x)
        for t in range(4):
            out[:, :, t : t + 1] = x[:, :, t : t + 1].sin()
        return out.sum((3, 4))

    x = ramp(1, 2, 4, 36, 36)
    outcome = check_rule(fn, x, grid=(3, 3))
    assert max(outcome.plan.peak_memory) < x.nbytes / 3


def test_a_strided_write_stays_on_its_ranks(rng, grid):
    rows, cols = (slice(rng.randrange(4), rng.choice([None, -1]), rng.randint(1, 4)) for _ in "rc")

    def fn(x):
        out = x.sin()
        out[..., rows, cols] = x.cos()[..., rows, cols]
        out[..., cols] += 1
        out[..., rows, :] = 3
        return out

    outcome = check_rule(fn, ramp(2, 3, 11, 13), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)


def test_a_strided_write_among_flattened_pixels(rng, grid):
    step = rng.randint(2, 5)
    where = slice(rng.randrange(9), None, step)

    def fn(x):
        out = x.sin().flatten(2)
        out[..., where] += 1
        spread = x.new_zeros(2, 3, 42 * step)
        spread[..., step - 1 :: step] = out
        return out, spread, out[..., where]

    outcome = check_rule(fn, ramp(2, 3, 7, 6), grid=grid)
    assert outcome.stays_sharded
    assert outcome.exchanges == 0 or 6 % step


def test_a_picture_that_is_woven_from_strided_writes_is_never_whole_on_a_rank():
    def fn(x):
        out = x.new_zeros(1, 2, 72, 72)
        for row in range(2):
            for col in range(2):
                out[..., row::2, col::2] = x + (row - 2 * col)
        return out.square().sum((2, 3))

    x = ramp(1, 2, 36, 36)
    outcome = check_rule(fn, x, grid=(3, 3))
    assert outcome.exchanges == 1
    assert max(outcome.plan.peak_memory) < 4 * x.nbytes / 2
