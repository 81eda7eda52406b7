"""Grad modes, autocast, offloading, and a call that bypasses the compiler."""

import copy
import tempfile
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading
from diffusers.utils.accelerate_utils import apply_forward_hook

import fxvae
from tests.models.decoder import (
    Decoder,
    assert_exact,
    assert_split_and_exact,
    latent,
    split,
)
from tests.ranks import on_ranks

_BFLOAT16 = partial(torch.autocast, "cpu", torch.bfloat16)


def _in_each_mode():
    model = Decoder()
    decode, truth = split(model.decode), model.decode(latent())
    for mode in (torch.no_grad, torch.inference_mode, _BFLOAT16, torch.enable_grad):
        with mode(), fxvae.observe() as seen:
            actual, expected = decode(latent()), model.decode(latent())
        assert seen.was_split
        for trait in (lambda x: x.dtype, lambda x: x.requires_grad, torch.is_inference):
            assert trait(actual) == trait(expected)
        assert (actual - truth).abs().max() <= 2 * (expected - truth).abs().max() + 1e-5


def _bypassing_the_compiler():
    model, z = Decoder(), latent()
    with fxvae.observe() as seen:
        assert_exact(split(model).decode(z), model.decode(z))
    assert not seen.was_split
    assert seen.explanation is None


def _modes():
    _in_each_mode()
    _bypassing_the_compiler()


def test_each_mode_gives_what_one_device_does_and_an_unsplit_call_shows():
    on_ranks(2, _modes, seconds=240)


def _gradients(model, decode, mode):
    z = latent().requires_grad_()
    torch.manual_seed(0)
    with mode():
        picture = decode(z)
    torch.rand(1)
    state = torch.get_rng_state()
    picture.mul_(torch.linspace(0, 1, picture.shape[-1]))
    gradients = torch.autograd.grad(picture.sum(), [z, *model.parameters()])
    assert torch.equal(torch.get_rng_state(), state)
    return gradients


def _scale_in_place_after_a_break(x):
    torch._dynamo.graph_break()
    x.mul_(3)
    torch._dynamo.graph_break()
    return x


@torch.enable_grad()
def _backward():
    noisy = Decoder(lambda x: x * torch.rand_like(x))
    for model in (noisy, Decoder(_scale_in_place_after_a_break)):
        actual, truth = (
            _gradients(model, f, nullcontext) for f in (split(model.decode), model.decode)
        )
        torch.testing.assert_close(actual, truth, rtol=1e-4, atol=1e-4)

    model = Decoder()
    truth = torch.cat([x.flatten() for x in _gradients(model, model.decode, nullcontext)])
    actual, alone = (
        (torch.cat([x.flatten() for x in _gradients(model, f, _BFLOAT16)]) - truth).norm()
        for f in (split(model.decode), model.decode)
    )
    assert actual <= 2 * alone
    assert not split(torch.no_grad()(noisy.decode))(latent()).requires_grad


def test_backward_is_right():
    on_ranks(2, _backward, seconds=240)


class Hooked(Decoder):
    decode = apply_forward_hook(Decoder.decode)


def _offload(model, kind, folder):
    """Add hooks. With weights on disk or on the meta device, a stale one cannot pass for right."""
    cpu = torch.device("cpu")
    if kind == "model":
        cpu_offload_with_hook(model, cpu)
    elif kind == "sequential":
        cpu_offload(model, cpu)
    else:
        disk = folder if kind == "disk" else None
        apply_group_offloading(model, cpu, offload_type="leaf_level", offload_to_disk_path=disk)


def _with_offloading(kinds, bare):
    for kind in kinds:
        model, z = Hooked(), latent()
        plain = copy.deepcopy(model)
        if not bare:
            fxvae.parallelize(model, compiler="eager")
        decode = split(model.decode) if bare else model.decode
        with tempfile.TemporaryDirectory() as folder:
            _offload(model, kind, folder)
            for scale in (1, 2, 3):
                explanation = assert_split_and_exact(decode, plain.decode(z * scale), z * scale)
                assert bare or explanation.graphs == 1
        if kind == "sequential":
            assert model.first[0].weight.is_meta
        elif kind != "disk":  # Those two keep their own copies of the weights.
            model.to(torch.float64), plain.to(torch.float64)
            assert_split_and_exact(decode, plain.decode(z.double()), z.double())
            plain = Hooked(seed=5).double()
            model.load_state_dict(plain.state_dict())
            assert_split_and_exact(decode, plain.decode(z.double()), z.double())


@pytest.mark.parametrize(
    ("kinds", "bare"),
    [
        pytest.param(["model", "group", "sequential", "disk"], False, id="parallelize"),
        pytest.param(["model", "group"], True, id="torch.compile", marks=pytest.mark.slow),
    ],
)
def test_offloading_casting_and_loading_leave_no_stale_weights(kinds, bare):
    on_ranks(2, _with_offloading, kinds, bare, seconds=240)
