import pytest
import torch
import torch.nn.functional as F

import fxvae
from tests.splitting import check_split, ramp, weight

AWKWARD = {
    "sort": lambda x: x.sort(2).values + x.sort(3).values,
    "fft": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2, x.shape[-2:]),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 3, return_indices=True), 3),
    "reshape": lambda x: x.reshape(1, 2, 9, 12).sin().reshape(1, 2, 4, 27).repeat(1, 1, 3, 1),
    "as_strided": lambda x: x.mT.as_strided(x.shape, (0, 100, 1, 12)),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_op_with_no_rule_is_exact_and_the_rest_is_split_again(name):
    w = weight(2, 2, 3, 3)

    def fn(x):
        return F.conv2d(AWKWARD[name](F.conv2d(x, w, padding=1)), w, padding=1)

    outcome = check_split(fn, ramp(1, 2, 12, 9), grid=(2, 3), on_unsupported="gather")
    assert outcome.plan.work_share == 1


class Sorter(torch.nn.Module):
    def forward(self, x):
        return x.sin().sort(2).values.sort(2, descending=True).values


def test_it_warns_once_and_names_the_op_the_place_and_the_cost():
    model, x = torch.nn.Sequential(torch.nn.Identity(), Sorter()), ramp(1, 2, 8, 4)
    with pytest.warns(fxvae.FxvaeWarning) as caught:
        result = fxvae.simulate(model, x, world_size=2, grid=(2, 1))
    torch.testing.assert_close(result, model(x))
    (warning,) = caught
    for part in ("aten.sort in 1 (test_fallback.py:", "sorts along dim 2", "0|4|8", "512 B"):
        assert part in str(warning.message)


def test_it_can_be_an_error():
    with pytest.raises(fxvae.UnsupportedOpError, match=r"aten\.sort.*register_rule"):
        fxvae.simulate(Sorter(), ramp(1, 2, 8, 4), world_size=2, on_unsupported="error")
