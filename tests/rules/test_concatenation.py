import torch

from tests.splitting import check_split, ramp, weight


def test_cat_along_any_dim(rng, grid):
    dim = rng.randrange(-4, 4)

    def fn(x):
        x = x.sin()
        parts = [x.narrow(dim, 0, 1), x, torch.ones_like(x).narrow(dim, 0, 2), x.cos().float()]
        return torch.cat(parts, dim), torch.stack([x, x.cos()], dim)

    outcome = check_split(fn, ramp(2, 3, 7, 5), grid=grid)
    assert outcome.stays_cut


def test_chunks_of_a_merged_dim_rejoin_in_place(rng, grid):
    size, w = rng.randint(3, 40), weight(3, 3)

    def fn(x):
        rows = x.sin().permute(0, 2, 3, 1).flatten(0, 2)
        return torch.cat([chunk @ w for chunk in rows.split(size)]).view(2, 7, 5, 3)

    outcome = check_split(fn, ramp(2, 3, 7, 5), grid=grid)
    assert outcome.stays_cut
    assert outcome.exchanges <= 2 * (70 % size == 1)


def test_assignment_along_any_dim(rng, grid):
    dim, index = rng.randrange(4), rng.randrange(-2, 2)

    def fn(x):
        out = x.sin()
        out.narrow(dim, 1, 2).copy_(x.cos().narrow(dim, 0, 2))
        out.select(dim, index).fill_(3)
        return out

    check_split(fn, ramp(3, 4, 7, 5), grid=grid)


def test_a_result_filled_frame_by_frame_is_never_whole_on_a_rank():
    def fn(x):
        out = torch.empty_like(x)
        for t in range(4):
            out[:, :, t : t + 1] = x[:, :, t : t + 1].sin()
        return out.sum((3, 4))

    x = ramp(1, 2, 4, 36, 36)
    outcome = check_split(fn, x, grid=(3, 3))
    assert max(outcome.plan.peak_memory) < x.nbytes / 3
