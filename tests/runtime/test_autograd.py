"""Training on real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxvae
from tests.fuzz.programs import Clipped
from tests.measuring import peak_bytes
from tests.models.decoder import split
from tests.models.layers import residual
from tests.ranks import on_ranks


def _losses(model, decode):
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.01), []
    z = torch.randn(1, 2, 7, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for _ in range(10):
        optimiser.zero_grad()
        loss = (decode(z) - z[:, :1]).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


@torch.enable_grad()
def _train(model, options):
    model, plain = copy.deepcopy(model), copy.deepcopy(model)  # The argument is in shared memory.
    return _losses(model, split(model.forward, **options)), _losses(plain, plain)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (3, {}),
        pytest.param(
            2, {"compiler": "inductor", "strided_conv": "halo"}, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_ten_steps_give_one_devices_losses(ranks, options):
    first = residual() if ranks == 3 else nn.ConvTranspose2d(2, 1, 4, 2, 1)
    model = nn.Sequential(first, nn.SiLU(), nn.Conv2d(1, 1, 3, 2, 1)).double()
    for actual, expected in on_ranks(ranks, _train, model, options):
        assert actual == pytest.approx(expected, rel=1e-6)
        assert actual[-1] < actual[0]


@torch.enable_grad()
def _peaks():
    model, z = residual(32, blocks=4), torch.randn(1, 2, 48, 48)

    def checkpointed(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    def peak(decode):
        decode(z).sum().backward()
        return peak_bytes(lambda: decode(z).sum().backward())[0]

    return peak(model), peak(split(model.forward)), peak(split(checkpointed))


def test_saved_activations_stay_split_and_checkpointing_saves_fewer():
    for alone, together, checkpointed in on_ranks(2, _peaks, fresh=True):
        assert together <= 0.6 * alone
        assert checkpointed <= 0.75 * together


@torch.enable_grad()
def _other_outputs():
    model, z = residual().double(), torch.randn(1, 2, 6, 5, dtype=torch.float64)
    expected = torch.autograd.grad(model(z).square().sum(), model.parameters())
    for output in ("local", "first"):
        loss = split(model.forward, output=output)(z).square().sum()
        torch.testing.assert_close(torch.autograd.grad(loss, model.parameters()), expected)

    def two_heads(z):
        return model(z), Clipped.apply(z * gain), z * unused

    def gradients(function, heads):
        loss = sum(function(z)[head].square().sum() for head in heads)
        return torch.autograd.grad(loss, [gain, unused, *model.parameters()], allow_unused=True)

    # Each rank's loss uses one head, and the gradients are those of the mean of the losses.
    gain, unused = (nn.Parameter(torch.ones(5, dtype=torch.float64)) for _ in range(2))
    halved = gradients(lambda z: [y * 0.5**0.5 for y in two_heads(z)], [0, 1])
    with pytest.warns(fxvae.FxvaeWarning, match="custom backward"):
        torch.testing.assert_close(gradients(split(two_heads), [dist.get_rank()]), halved)

    loss = split(model.forward, timeout=5)(z).sum()
    if dist.get_rank() == 0:
        with pytest.raises(fxvae.MissingRankError, match="Rank 1"):
            loss.backward()
    dist.barrier()


def test_losses_on_shards_or_heads_add_up_and_a_lone_backward_names_the_others():
    on_ranks(2, _other_outputs)


def test_what_has_no_backward_says_so_only_there():
    x = torch.rand(1, 1, 4, 4, requires_grad=True)
    result = split(lambda x: torch.igamma(x, x + 1))(x)
    torch.testing.assert_close(result, torch.igamma(x, x + 1))
    with pytest.raises(fxvae.CompilerError, match=r"no backward.*igamma"):
        result.sum().backward()


def test_backward_runs_while_another_model_has_prepared_weights():
    upsample = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 3, padding=1))
    x, shifts = torch.randn(1, 2, 4, 4), nn.ParameterList(torch.randn(4) for _ in range(3))
    with torch.no_grad():
        split(upsample.forward)(x)
    split(lambda x: x + shifts[0] + shifts[1] + shifts[2])(x).sum().backward()
    assert [each.grad.tolist() for each in shifts] == [[8.0] * 4] * 3
