import pytest
import torch
import torch.nn.functional as F

from tests.splitting import check_rule, ramp, weight


def test_products_over_channels_keep_their_shards(grid):
    w, b = weight(6, 4), weight(6)

    def fn(x):
        tokens = x.sin().flatten(2).mT
        return (
            F.linear(tokens, w, b),
            w @ tokens.mT,
            tokens @ w[0],
            torch.addmm(b, tokens.flatten(0, 1), w.T, beta=2, alpha=3),
            torch.einsum("bchw,oc->bohw", x.cos(), w),
        )

    outcome = check_rule(fn, ramp(2, 4, 7, 5), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)


@pytest.mark.parametrize("transposed", [False, True])
def test_attention_by_hand_keeps_the_queries(grid, transposed):
    def attend(x):
        q, k, v = (each.flatten(2) for each in (x.sin(), x.cos(), x.tanh()))
        scores = torch.bmm(q.mT, k).softmax(-1)
        return torch.bmm(v, scores.mT) if transposed else scores @ v.mT

    outcome = check_rule(attend, ramp(2, 4, 7, 5), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (2, True)
    assert sum(outcome.plan.work) == 2 * (2 * 4 * 35 * 35)


def test_a_sum_over_the_sharded_dim_exchanges_only_partial_products(grid):
    w, b = weight(3, 35), weight(3)

    def fn(x):
        x = x.sin().flatten(2)
        return (x @ x.cos().mT) @ x, F.linear(x, w, b)

    outcome = check_rule(fn, ramp(2, 4, 7, 5), grid=grid)
    assert outcome.exchanges == outcome.plan.rewrites["statistics"] == 2


def test_a_tensor_times_itself(grid):
    check_rule(lambda x: (y := x.sin()) @ y, ramp(1, 2, 7, 7), grid=grid)


def test_a_product_along_rows_or_columns(grid):
    rows, cols = weight(4, 7), weight(5, 6)
    check_rule(lambda x: (rows @ x.sin() @ cols, x.sin() @ x.cos().mT), ramp(1, 2, 7, 5), grid=grid)


def test_quantised_products_keep_their_rows():
    w = torch.randint(-5, 5, (16, 32), dtype=torch.int8)
    scales, one, fp8 = torch.rand(16), torch.ones(()), torch.float8_e4m3fn

    def fn(x):
        rows = (x * 4).round().flatten(2)[0].T
        return (
            torch._int_mm(rows.to(torch.int8).contiguous(), w.T),
            torch._weight_int8pack_mm(rows.contiguous(), w, scales),
            torch._scaled_mm(rows.to(fp8).contiguous(), w.to(fp8).T, one, one, None, None, x.dtype),
        )

    outcome = check_rule(fn, ramp(1, 32, 7, 5, dtype=torch.float32), grid=(2, 2), tolerance=1e-5)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)
