"""The values that the Triton kernels of all ranks compute, against one CPU device's."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fxvae
from fxvae.cost.winograd import Forms
from fxvae.lower import winograd_formula, winograd_largest
from fxvae.targets.schedule import caches
from tests.models.layers import Causal, residual
from tests.splitting import relative_error, run_split
from tests.targets.cuda.generation import workload
from tests.targets.cuda.interpreter import interpreting
from tests.targets.schedule.as_on_gpu import OPTIONS

#: With this setting, Inductor writes the kernels.
BY_INDUCTOR = {"emulate_precision_casts": True}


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
@pytest.mark.parametrize(("settings", "grid"), [({}, (3, 3)), (BY_INDUCTOR, (2, 1))], ids=str)
@torch.no_grad()
def test_one_launch_normalises_a_shard_and_its_halo(settings, grid):
    """The middle one of nine ranks has five pieces. Inductor's kernels take them in turn."""
    layers, x = residual(8)[3].layers[:3], torch.randn(1, 6, 6, 8).movedim(-1, 1)
    with interpreting() as generated:
        outcome = run_split(
            lambda x: layers(x.sin()), x, grid=grid, compiler_options=settings, **OPTIONS
        )
    assert any("first_block" in code.source for code in generated) == (not settings)
    assert relative_error(outcome.result, layers(x.sin())) <= 1e-5


@pytest.mark.parametrize("settings", [{}, BY_INDUCTOR], ids=str)
@torch.no_grad()
def test_a_sum_is_written_over_a_term_by_the_kernel_that_normalises_it(settings):
    def function(x, w):
        total = x @ w + 1
        return F.normalize(total, dim=-1) @ w.T, total

    x, w = torch.randn(2, 4), torch.randn(4, 3000)
    with interpreting():
        outcome = run_split(function, x, w, grid=1, compiler_options=settings, **OPTIONS)
    torch.testing.assert_close(outcome.result, function(x, w), rtol=1e-4, atol=1e-4)


@pytest.mark.timeout(1800)
@torch.no_grad()
def test_the_kernels_store_a_replayed_clips_caches():
    model, z = Causal(8, layers=2), torch.randn(1, 2, 15, 4, 5)
    with interpreting(), mock.patch.object(caches, "_WORTH_A_LAUNCH", 0):
        found = fxvae.simulate(model.decode, z, world_size=2, **OPTIONS)
    assert relative_error(found, model.decode(z)) <= 1e-5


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


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["group norm", "channel norm", "not finite"])
@torch.no_grad()
def test_the_winograd_form_fused_with_its_neighbours(name, dtype):
    first, second = (torch.nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
    x, norm = torch.randn(1, 8, 5, 8).movedim(-1, 1), partial(F.normalize, dim=1)
    if name == "group norm":
        norm = partial(F.group_norm, num_groups=2)
    if name == "not finite":  # Doubled, the last overflows float16, and only as it is stored.
        x[0, 1, 0, 0], x[0, 2, 7, 4], x[0, 3, 7, 0] = torch.nan, torch.inf, 4e4

    def block(x):
        if name == "not finite":
            return first(2 * x) + 1
        return norm(x + second(F.silu(norm(first(F.silu(x))))))

    truth = block(x)
    first.to(dtype), second.to(dtype)
    with (
        interpreting(),
        mock.patch.object(winograd_formula, "product_dtype", return_value=torch.float16),
        mock.patch.object(winograd_largest, "_WORTH_TWO_LAUNCHES", 0),
    ):
        form, direct = (
            run_split(block, x.to(dtype), grid=(2, 1), **OPTIONS | {"convolution": each}).result
            for each in ("winograd", "direct")
        )
    kept = block(x.to(dtype)).isfinite()
    assert torch.equal(form.isfinite(), kept)
    # Both in the interpreter, which rounds to bfloat16 more coarsely than eager does.
    error, rounding = (relative_error(y[kept], truth[kept]) for y in (form, direct))
    assert error <= (2 if dtype == torch.bfloat16 else 5) * rounding
