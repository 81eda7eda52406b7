"""Cutting a clip into rows does not move its convolutions to a slower kernel."""

import pytest
import torch
from torch import nn

from fxvae.ir.builder import GraphBuilder
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.targets import choose_target
from tests.splitting import relative_error, run_split

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def convolution(shape, taps, stride, padding, dilation, compiler):
    """The ops that run, and the error against the plain convolution."""
    torch.manual_seed(0)
    inputs = torch.randn(shape), torch.randn(4, shape[1], *taps), torch.randn(4)
    rest = stride, padding, dilation, False, [0], 1
    builder = GraphBuilder()
    given = (builder.input(f"x{i}", TensorType.of(x)) for i, x in enumerate(inputs))
    module = builder.finish([aten.convolution.default(*given, *rest)])
    run = choose_target(Options(compiler=compiler), torch.device("cpu")).compile_body(
        module, inputs
    )
    with torch.profiler.profile() as profile:
        (result,) = run(*inputs)
    expected = aten.convolution.default(*inputs, *rest)
    assert result.shape == expected.shape
    assert result.is_contiguous() or compiler != "eager"
    return {event.name for event in profile.events()}, relative_error(result, expected)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_shard_of_few_rows_runs_on_onednn(compiler):
    ops, error = convolution(
        (1, 64, 5, 7, 80), (3, 3, 2), [1, 2, 1], [0, 0, 1], [1, 1, 3], compiler
    )
    assert "aten::mkldnn_convolution" in ops
    assert error < 1e-5


def test_one_number_for_all_dims():
    ops, error = convolution((1, 64, 5, 7, 80), (3, 3, 3), [2], [1], [1], "eager")
    assert "aten::mkldnn_convolution" in ops
    assert error < 1e-5


@pytest.mark.parametrize("shape", [(1, 64, 5, 7, 9), (1, 64, 5, 70, 80), (2, 64, 5, 7, 80)])
def test_nothing_is_turned_for_no_gain(shape):
    ops, _ = convolution(shape, (3, 3, 3), [1], [1], [1], "eager")
    assert "aten::transpose" not in ops


@torch.no_grad()
def test_transposed_shards_are_exact():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv3d(64, n, 3, padding=1) for n in (64, 2)))
    x = torch.randn(1, 64, 5, 9, 70)
    assert relative_error(run_split(model, x, grid=(2, 1)).result, model(x)) < 1e-5
