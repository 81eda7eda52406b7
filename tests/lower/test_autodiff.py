"""Gradients through a split call equal one device's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxvae
from fxvae.ir.metadata import type_of
from tests.models.layers import Causal, Recording, residual
from tests.partition.test_tiling import tiled
from tests.splitting import ramp, weight
from tests.zoo import ZOO, unwrap


def gradients(fn, x, parameters):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    y = unwrap(fn(x))
    loss = (y * torch.randn(y.shape, dtype=y.dtype)).sum() + y.square().mean()
    return torch.autograd.grad(loss, [x, *parameters], materialize_grads=True)


def check_gradients(fn, x, parameters, grid, tolerance=1e-9, **options):
    def split(x):
        size = grid[0] * grid[1]
        return fxvae.simulate(
            fn, x, world_size=size, grid=grid, **{"on_unsupported": "error"} | options
        )

    parameters = [each.requires_grad_() for each in parameters]
    actual, expected = (gradients(f, x, parameters) for f in (split, fn))
    scale = max(each.abs().max() for each in expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale)


def _calls():
    for name in ("sd", "wan21", "hunyuanvideo", "dc"):
        for method in ("decode", "encode"):
            for grid in ((2, 2), (3, 1)):
                in_ci = (name, method, grid) == ("sd", "encode", (3, 1))
                mark = pytest.mark.slow if in_ci else pytest.mark.exhaustive
                yield pytest.param(name, method, grid, marks=mark, id=f"{name}-{method}-{grid}")


@pytest.mark.parametrize(("name", "method", "grid"), list(_calls()))
def test_gradients_of_real_models_equal_one_devices(name, method, grid):
    case = ZOO[name]
    vae, frames = nn.Module.to(case.build(), torch.float64), case.frames and 2
    for module in vae.modules():
        if isinstance(module, nn.Upsample):
            module.__class__ = nn.Upsample  # Wan's own goes through float32.
    x = (case.latent if method == "decode" else case.sample)(7, 5, frames).double()
    # DC-AE computes its norms and its attention in float32, whatever its dtype.
    check_gradients(getattr(vae, method), x, vae.parameters(), grid, 1e-5 if name == "dc" else 1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"exchange": "all_gather"}, {"hide_exchanges": True}], ids=str
)
def test_norms_halos_and_folded_weights(options):
    model = residual().double()
    check_gradients(model, ramp(1, 2, 7, 5), model.parameters(), (2, 2), **options)


@pytest.mark.parametrize("strided_conv", ["channel_split", "halo"])
def test_ranks_that_only_send_only_receive_or_own_nothing(strided_conv):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.SiLU(), nn.Conv2d(3, 2, 3, 2, 1)).double()
    check_gradients(model, ramp(1, 2, 8, 5), model.parameters(), (3, 1), strided_conv=strided_conv)


def test_gradients_are_summed_in_buckets(monkeypatch):
    monkeypatch.setattr("fxvae.lower.collective_gradients._BUCKET_BYTES", 1000)
    model, x, compiler = residual().double(), ramp(1, 2, 7, 5), Recording()
    check_gradients(model, x, model.parameters(), (3, 1), compiler=compiler)
    nodes = compiler.graphs[-1].graph.nodes
    sums = [type_of(node).nbytes for node in nodes if "all_reduce" in str(node.target)]
    gradients = [each.nbytes for each in (x, *model.parameters())]
    assert sum(sums) >= sum(gradients) > 4000
    assert max(sums) <= 1000 + max(gradients)


def test_gradients_pass_through_cached_frames():
    model = Causal().double()
    check_gradients(model.decode, ramp(1, 2, 3, 5, 4), model.parameters(), (2, 1))


def test_gradients_pass_through_tiles_that_ranks_own():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.GroupNorm(1, 2)).double()
    check_gradients(tiled(model), ramp(1, 2, 7, 10), model.parameters(), (2, 1), tiles="share")


def test_channels_last_tensors():
    w, gain = weight(3, 3, 3, 3), weight(3)

    def fn(x):
        return F.conv2d(x.permute(0, 3, 1, 2), w, padding=1).permute(0, 2, 3, 1) * gain

    check_gradients(fn, ramp(1, 7, 5, 3), [w, gain], (2, 2), split_dims=(1, 2))
    assert fxvae.explain(fn, ramp(1, 8, 6, 3), world_size=4, split_dims=(1, 2)).work_share == 1


def test_a_sequence_of_uneven_length_beside_an_input_that_lacks_it():
    w, shift = weight(12, 4), torch.randn(4, dtype=torch.float64)

    def fn(x):
        heads = F.linear(F.layer_norm(x + shift, [4]), w).unflatten(-1, (3, 2, 2))
        return F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)

    check_gradients(fn, ramp(2, 11, 4), [w, shift], (3, 1), split_dims=(1,))
    assert fxvae.explain(fn, ramp(2, 12, 4), world_size=3, split_dims=(1,)).work_share == 1


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
def test_statistics_of_shards_that_are_masked_out_or_constant(fill):
    is_hidden = (torch.arange(7) < 3)[:, None]

    def fn(x):
        logits = x + torch.where(is_hidden, fill, 1e9).double()
        spread = (x * 0 + 1).std(2, keepdim=True) + x.std(2, keepdim=True)
        logs = logits.log_softmax(2).exp() + (logits - 1e9).logsumexp(2, keepdim=True)
        return logits.softmax(2) + logs + spread + F.rms_norm(x, [7, 5])

    check_gradients(fn, ramp(1, 2, 7, 5), [], (3, 1))


def _frozen(x):
    with torch.no_grad():
        return x.sin()


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.filterwarnings("ignore::fxvae.FxvaeWarning")
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: x + (x.round() - x).detach(),
        lambda x: x * _frozen(x),
        _StraightThrough.apply,
        lambda x: x * torch.rand_like(x),
        lambda x: x * (x > 0).flip(-2),
        lambda x: x.clone().mul_(x).sort(-2).values,
    ],
    ids=["detach", "no_grad", "custom", "noise", "a boolean exchange", "a fallback"],
)
def test_what_stops_or_redefines_a_gradient(middle):
    first, second = weight(2, 2, 3, 3), weight(2, 2, 3, 3)

    def fn(x):
        return F.conv2d(middle(F.conv2d(x, first, padding=1)), second, padding=1)

    check_gradients(fn, ramp(1, 2, 6, 5), [first, second], (2, 1), on_unsupported="gather")


def test_gradients_under_checkpointing_equal_one_devices():
    model = residual(blocks=2).double()

    def fn(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    check_gradients(fn, ramp(1, 2, 6, 5), model.parameters(), (2, 1))


@pytest.mark.exhaustive
def test_gradients_under_diffusers_checkpointing_equal_one_devices():
    vae = nn.Module.to(ZOO["sd"].build(), torch.float64)
    vae.enable_gradient_checkpointing()
    check_gradients(vae.decode, ZOO["sd"].latent(5, 4).double(), vae.parameters(), (2, 1))
