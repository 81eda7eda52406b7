"""The values that the Triton kernels of all ranks compute, against one CPU device's."""

from unittest import mock

import pytest
import torch

from fxvae.cost.winograd import Forms
from fxvae.lower import winograd_formula
from tests.splitting import relative_error, run_split
from tests.targets.cuda.generation import workload
from tests.targets.cuda.interpreter import interpreting


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("name", "direction", "dtype", "grid", "options"),
    [
        ("sd", "decode", torch.float16, (2, 2), {}),
        ("sd", "encode", torch.float32, (1, 2), {}),
        ("wan21", "decode", torch.float32, (2, 1), {"hide_exchanges": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("shapes", ["generic", "static"])
@torch.no_grad()
def test_the_kernels_compute_what_one_device_does(name, direction, dtype, grid, options, shapes):
    vae, function, x = workload(name, direction)
    truth = function(x)
    vae.to(dtype)
    rounding = relative_error(function(x.to(dtype)), truth)
    options = {"compiler": "inductor", "hardware": "accelerator", "shapes": shapes, **options}
    with interpreting() as generated:
        outcome = run_split(function, x.to(dtype), grid=grid, **options)
    assert any(code.kernels for code in generated)
    assert relative_error(outcome.result, truth) <= max(1e-5, 2 * rounding)
    assert outcome.plan.work_share < 1.5
    for first, *others in outcome.returned:
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("dims", "dtype", "largest"), [(3, torch.float32, 1), (2, torch.float16, 3e4)], ids=str
)
@pytest.mark.parametrize("shapes", ["generic", "static"])
@torch.no_grad()
def test_the_winograd_kernels_compute_a_convolution(dims, dtype, largest, shapes):
    layer = (torch.nn.Conv2d if dims == 2 else torch.nn.Conv3d)(8, 8, 3, padding=1)
    x = largest * torch.rand(1, 8, *(5, 13, 7)[-dims:])
    truth, options = layer(x), {"compiler": "inductor", "shapes": shapes, "convolution": "winograd"}
    with (
        interpreting(),
        mock.patch.object(winograd_formula, "product_dtype", return_value=dtype),
        mock.patch.object(Forms, "uses_kernel", return_value=False),
    ):
        outcome = run_split(layer.to(dtype), x.to(dtype), grid=(2, 1), **options)
    assert outcome.plan.winograd
    assert relative_error(outcome.result, truth) <= max(1e-5, 4 * torch.finfo(dtype).eps)
