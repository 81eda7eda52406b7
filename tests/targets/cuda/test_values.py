"""The values that the Triton kernels of all ranks compute, against one CPU device's."""

import pytest
import torch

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
