"""The library's Winograd form in a GPU's schedule: what is fused, and that it stays right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxvae
from fxvae.ir.ops import aten
from fxvae.lower import winograd_formula, winograd_largest
from tests.models.layers import Causal
from tests.splitting import ramp, relative_error, run_split, weight
from tests.targets.schedule.as_on_gpu import OPTIONS, as_on_gpu

#: In float64 a CPU has no kernel of its own, and so takes the library's form too.
WINOGRAD = OPTIONS | {"convolution": "winograd"}
KERNELS = {taps: weight(8, 8, *taps).div_(8) for taps in ((3,), (1, 3), (3, 3), (3, 3, 3))}
BIAS = weight(8)
READERS = {
    "group norm": lambda y, x: F.group_norm(y + x + 1e4, 2),
    "norm over channels": lambda y, x: F.silu(F.normalize(y + x, dim=1)),
    "layer norm": lambda y, x: F.layer_norm(y, y.shape[-2:]),
    "a sum along the tiles": lambda y, x: y / y.abs().sum(-2, keepdim=True),
    "an unbiased variance": lambda y, x: y / torch.var_mean(y, (-2, -1), keepdim=True)[0],
    "a broadcast": lambda y, x: y * x[..., :1, :] + x[:, :1].unsqueeze(0),
    "a second convolution": lambda y, x: y + convolve(x.cos()),
}


@pytest.fixture(autouse=True)
def _always_at_the_source(monkeypatch):
    monkeypatch.setattr(winograd_largest, "_WORTH_TWO_LAUNCHES", 0)


def convolve(x, taps=(3, 3), mode="constant"):
    """It keeps the size."""
    padded = F.pad(x, [n // 2 for n in reversed(taps) for _ in range(2)], mode)
    return getattr(F, f"conv{len(taps)}d")(padded, KERNELS[taps], BIAS)


def kernels_with(schedules, *ops):
    launches = (launch for schedule in schedules for launch in schedule.launches)
    return [k for k, _ in launches if {op.target for op in k.ops} >= set(ops)]


def checked(function, x, grid):
    with as_on_gpu() as schedules:
        outcome = run_split(function, x, grid=grid, **WINOGRAD)
    assert outcome.plan.winograd
    expected = function(x)
    assert torch.equal(outcome.result.isfinite(), is_finite := expected.isfinite())
    assert relative_error(outcome.result[is_finite], expected[is_finite]) < 1e-9
    return schedules


@pytest.mark.parametrize(("rows", "grid"), [(8, 1), (13, (2, 2))])
@pytest.mark.parametrize("reader", READERS)
def test_what_reads_the_result(reader, rows, grid):
    checked(lambda x: READERS[reader](convolve(x.sin()), x), ramp(2, 8, rows, 6), grid)


@pytest.mark.parametrize("grid", [1, (2, 1)])
@pytest.mark.parametrize(
    ("reader", "op"),
    [
        ("group norm", aten.var_mean.correction),
        ("norm over channels", aten.linalg_vector_norm.default),
    ],
)
def test_the_kernels_before_and_after_take_in_the_form(reader, op, grid):
    def function(x):
        return READERS[reader](convolve(x.sin()), x)

    schedules = checked(function, ramp(1, 8, 16, 6), grid)
    before = kernels_with(schedules, aten.sin.default, aten.amax.default)
    after = kernels_with(schedules, aten.addcmul.default, op)
    assert len(before) == len(after) == len(schedules)
    assert all(len(kernel.outputs) >= 4 for kernel in after)


@pytest.mark.parametrize(
    ("shape", "taps", "mode"),
    [
        ((1, 8, 12, 7), (3, 3), "constant"),
        ((1, 8, 12, 7), (3, 3), "reflect"),
        ((2, 8, 7, 8), (1, 3), "replicate"),
        ((1, 8, 4, 12, 7), (3, 3, 3), "constant"),
        ((1, 8, 1, 12, 7), (3, 3, 3), "constant"),
        ((2, 8, 16), (3,), "constant"),
    ],
    ids=str,
)
@pytest.mark.parametrize("elements", [2**30, 500], ids=["whole", "strips"])
def test_it_is_finite_just_where_eager_is(shape, taps, mode, elements, monkeypatch):
    monkeypatch.setattr(winograd_formula, "_STRIP_ELEMENTS", elements)
    x = ramp(*shape)
    x[0, 0, ..., 0], x[-1, 5, *(n // 2 for n in shape[2:])] = torch.nan, torch.inf
    checked(lambda x: convolve(x * 2, taps, mode) + 1, x, (3, 1) if len(taps) > 1 else 1)


@torch.no_grad()
def test_a_replayed_clip_keeps_its_caches():
    model, z = Causal(8, layers=2).double(), ramp(1, 2, 15, 8, 5)
    with as_on_gpu():
        found = fxvae.simulate(model.decode, z, world_size=2, **WINOGRAD)
    assert relative_error(found, model.decode(z)) < 1e-9


def test_channels_that_fill_no_vector_are_combined_apart():
    checked(nn.Conv2d(3, 5, 3, padding=1).double().requires_grad_(False), ramp(1, 3, 8, 6), 2)
