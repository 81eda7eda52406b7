import pytest
import torch
import torch.nn.functional as F

from tests.splitting import check_rule, ramp

OVER_DIMS = {
    "sums": (torch.sum, torch.mean, torch.logsumexp, torch.amax, torch.amin),
    "moments": (
        torch.var,
        torch.std_mean,
        lambda x, dim, keepdim: torch.var_mean(x, dim, keepdim=keepdim, correction=0),
    ),
    "norms": [
        lambda x, dim, keepdim, order=order: torch.linalg.vector_norm(x, order, dim, keepdim)
        for order in (0, 1, 2, torch.inf)
    ],
    "counts": [
        lambda x, dim, keepdim, op=op: op(x > 1, dim, keepdim=keepdim)
        for op in (torch.any, torch.all, torch.sum)
    ],
}


@pytest.mark.parametrize("family", OVER_DIMS)
def test_over_any_dims(rng, grid, family):
    x = ramp(2, 3, *rng.choice([(7, 5), (2, 2)]))
    dims, keep = rng.sample(range(-4, 0), rng.randint(1, 4)), rng.random() < 0.5
    ops = OVER_DIMS[family]
    outcome = check_rule(lambda x: [op(x * 2, dims, keepdim=keep) for op in ops], x, grid=grid)
    assert outcome.exchanges <= len(ops)


def test_over_one_dim_or_all(rng, grid):
    dim = rng.randrange(4)

    def fn(x):
        x = x * 2
        along = x.softmax(dim), x.log_softmax(dim), x.prod(dim), x.max(dim).values, x.argmin(1)
        return *along, x.mean(), x.min(), x.std(), x.norm()

    outcome = check_rule(fn, ramp(2, 3, 7, 5), grid=grid)
    traffic = [node for node in outcome.plan.to_dict()["nodes"] if node["collectives"]]
    assert {node["rewrite"] for node in traffic} <= {"statistics", "output"}


def test_variance_survives_a_large_mean():
    x = torch.randn(1, 2, 37, 16) + 1000
    check_rule(lambda x: (x + 0).var((2, 3)), x, grid=(3, 1), tolerance=1e-4)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses_exchange_only_their_partial_sums(reduction):
    losses = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss
    losses += (F.binary_cross_entropy_with_logits,)

    def fn(x):
        return [loss(x * 2, x.sigmoid(), reduction=reduction) for loss in losses]

    outcome = check_rule(fn, ramp(2, 3, 7, 5), grid=(2, 2))
    traffic = [node for node in outcome.plan.to_dict()["nodes"] if node["collectives"]]
    assert {node["rewrite"] for node in traffic} <= {"statistics", "output"}
