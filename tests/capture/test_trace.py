"""Whatever Python does to tensors, the captured graph does the same."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxvae
from tests.splitting import check_split, ramp, run_split, weight


@torch.library.custom_op("fxvae_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> torch.Tensor:
    return x.add_(1).sin()


bump.register_fake(lambda x: torch.empty_like(x))


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def through_views(x):
    y = x.sin()
    stale, (first, _) = y.permute(0, 2, 3, 1)[..., 1], y.chunk(2, 1)
    first.flatten(2).mT.mul_(3)
    y[:, 1] += x[:, 0]
    y[y > 1] = 0
    return y, stale.cos()


def in_place_views(x):
    y = x.sin()
    y.unsqueeze_(0).transpose_(1, 2)
    return y.relu_()


def through_a_diagonal(x):
    y = x.sin()
    y.diagonal(0, 2, 3).zero_()
    return y


def into_out(x):
    y = torch.empty_like(x)
    torch.cumsum(x, 1, out=y)
    return y


def mutating_custom_op(x):
    y = x.sin()
    return bump(y[:, :2]), y


def narrower_in_place(x):
    y = x.float()
    y += x
    return y


def scalar_tensor_index(x):
    pick = (x.mean() > 0).long()
    return x[:, pick] + x[..., pick - 1, :, :] * torch.tensor([2.0, 3.0])[pick]


def wrapped(x):
    return Double.apply(checkpoint(torch.sin, x, use_reentrant=False))


def branching(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.parametrize(
    "fn",
    [
        through_views,
        in_place_views,
        through_a_diagonal,
        into_out,
        mutating_custom_op,
        narrower_in_place,
        scalar_tensor_index,
        wrapped,
        branching,
    ],
)
def test_it_means_what_eager_does(fn):
    check_split(fn, ramp(1, 4, 7, 5), grid=(2, 2), on_unsupported="gather")


def test_an_input_changed_in_place_changes_for_the_caller():
    x = ramp(1, 2, 7, 5)
    expected = x * 2
    result = run_split(lambda x: x.mul_(2) + 1, x, grid=(2, 1)).result
    torch.testing.assert_close((x, result), (expected, expected + 1))


def test_autocast_regions_keep_their_dtypes():
    w = weight(2, 2, 3, 3, dtype=torch.float32)

    def fn(x):
        y = F.conv2d(x, w, padding=1)
        with torch.autocast("cpu", enabled=False):
            return y, F.conv2d(x, w, padding=1)

    with torch.autocast("cpu", torch.bfloat16):
        outcome = check_split(fn, ramp(1, 2, 7, 5, dtype=torch.float32), grid=2, tolerance=1e-5)
    assert [y.dtype for y in outcome.result] == [torch.bfloat16, torch.float32]


def test_results_have_the_strides_of_one_device():
    x = ramp(2, 3, 7, 5).contiguous(memory_format=torch.channels_last)
    assert run_split(lambda x: x.sin(), x, grid=(2, 2)).result.stride() == x.stride()


def test_buffers_are_not_sharded():
    model = torch.nn.Module()
    model.register_buffer("kernel", torch.randn(2, 2, 3, 3, dtype=torch.float64))
    outcome = check_split(lambda x: F.conv2d(x, model.kernel * 2), ramp(1, 2, 7, 5), grid=(2, 2))
    assert outcome.exchanges == 0


def test_a_kernel_that_is_a_plain_tensor_is_not_sharded():
    x, kernel = ramp(1, 16, 6, 4), ramp(16, 16, 3, 3)
    outcome = check_split(lambda x, k: F.conv2d(x, k.flip(2) * 2, padding=1), x, kernel, grid=2)
    assert (outcome.exchanges, outcome.plan.work_share) == (0, 1)


def test_a_size_that_depends_on_data_is_a_clear_error():
    compiled = torch.compile(lambda x: x[x > 0].sin(), backend="vae_pp", fullgraph=True)
    with pytest.raises(fxvae.CaptureError, match="depends on a tensor's values"):
        compiled(ramp(1, 1, 4, 4))


def test_a_size_that_is_read_from_a_scalar_follows_its_value():
    w, x = weight(2, 2, 3, 3), ramp(1, 2, 8, 4)

    def fn(x, amount):
        return F.conv2d(F.pad(x, (amount, 0, 1, amount), "reflect").roll(amount, 2), w)

    compiled = torch.compile(fn, backend="vae_pp", options={"compiler": "eager"})
    for amount in map(torch.tensor, (2, 3, 2)):
        torch.testing.assert_close(compiled(x, amount), fn(x, amount))
    assert check_split(fn, x, torch.tensor(2), grid=2).stays_sharded


@pytest.mark.parametrize("fn", [lambda x, n: x * n.item(), lambda x, n: F.pad(x, (n, n))])
def test_an_export_does_not_fix_the_value_of_an_argument(fn, tmp_path):
    with pytest.raises(fxvae.CaptureError, match="the example's value"):
        fxvae.export(fn, [(ramp(1, 1, 4, 4), torch.tensor(2))], tmp_path / "artifact", world_size=1)
