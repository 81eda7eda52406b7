import torch
import torch.nn.functional as F

from tests.splitting import check_rule, ramp, weight


def test_lookups_follow_their_indices(grid):
    book, order = weight(30, 4), torch.tensor([2, 0, 3])

    def fn(x):
        x = x.sin()
        codes = torch.cdist(x.permute(0, 2, 3, 1).flatten(0, 2), book).argmin(1).view(2, 7, 5)
        best = x.argmax(1, keepdim=True)
        by_channel = x[:, order], x.index_select(1, order), x.gather(1, best), x.scatter(1, best, 0)
        return F.embedding(codes, book), book[codes], book.T[:, codes], *by_channel

    outcome = check_rule(fn, ramp(2, 4, 7, 5), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)


def test_a_warp_gathers_the_picture_and_samples_only_its_own_points(grid, rng):
    modes = rng.choice(["bilinear", "nearest", "bicubic"]), rng.choice(["zeros", "reflection"])
    fixed = F.affine_grid(weight(1, 2, 3), [1, 3, 11, 9], align_corners=False)
    points = torch.nn.Parameter(fixed, requires_grad=False)

    def fn(x):
        x = x.sin()
        flow = x[:, :2].permute(0, 2, 3, 1)
        return [F.grid_sample(x, each, *modes, align_corners=False) for each in (flow, points)]

    outcome = check_rule(fn, ramp(1, 3, 7, 5), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (1, True)
