"""Hooks under ``parallelize``: added late, stacked in any order, and shared between threads."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook
from accelerate.hooks import ModelHook, add_hook_to_module
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import nn

import fxvae
from tests.models.decoder import Decoder, assert_exact, latent, split

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Hooked(Decoder):
    decode = apply_forward_hook(Decoder.decode)


class Breaks(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return output * 2


def _on_every_module(_):
    return nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1)


@pytest.mark.parametrize("between", [nn.Identity, Breaks])
@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_forward_hook(lambda module, args, out: out * 2),
        lambda layer: layer.register_forward_pre_hook(lambda module, args: args[0] + 1),
        _on_every_module,
    ],
    ids=["forward", "pre", "global"],
)
def test_a_hook_applies_from_when_it_is_added_until_it_is_removed(register, between):
    vae, z = Hooked(between()), latent()
    plain, before = vae.decode, vae.decode(z)
    handle = fxvae.parallelize(vae, compiler="eager")
    assert_exact(vae.decode(z), before)
    with register(vae.second[1]):
        expected = plain(z)
        assert (expected - before).abs().max() > 0.1
        assert_exact(vae.decode(z), expected)
        assert handle.explanation
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_exact(vae.decode(z), before)


def test_a_bare_torch_compile_takes_a_late_hook_after_a_reset():
    vae, z = Decoder(), latent()
    decode = split(vae.decode)
    before = decode(z)
    vae.second[1].register_forward_hook(lambda module, args, out: out * 2)
    torch.compiler.reset()
    assert_exact(decode(z), before * 2)


def test_a_late_hook_of_accelerates_kind_applies_too():
    vae, z = Hooked(), latent()
    fxvae.parallelize(vae, compiler="eager")
    before = vae.decode(z)
    add_hook_to_module(vae.second[1], Doubling())
    assert_exact(vae.decode(z), before * 2)


def _add(vae, kind, folder):
    if kind == "model":
        cpu_offload_with_hook(vae, CPU)
    elif kind == "sequential":
        cpu_offload(vae, CPU)
    elif kind == "float8":
        apply_layerwise_casting(vae, torch.float8_e4m3fn, torch.float32)
    else:
        disk = str(folder) if kind == "disk" else None
        apply_group_offloading(vae, CPU, offload_type="leaf_level", offload_to_disk_path=disk)


def _storage(vae):
    return [(weight.dtype, weight.device) for weight in vae.parameters()]


@pytest.mark.parametrize(
    "kinds",
    [
        kinds
        for offloading in ("model", "sequential", "group", "disk")
        for kinds in itertools.permutations((offloading, "float8"))
    ],
    ids=" then ".join,
)
def test_offloading_and_casting_in_either_order_give_what_one_device_does(kinds, tmp_path):
    vae, plain, z = Hooked(), Hooked(), latent()
    handle = fxvae.parallelize(vae, compiler="eager")
    for kind in kinds:
        _add(vae, kind, tmp_path / "split")
        _add(plain, kind, tmp_path / "plain")
    for scale in (1, 2):
        assert_exact(vae.decode(z * scale), plain.decode(z * scale))
        assert handle.explanation.graphs == 1
        assert _storage(vae) == _storage(plain)


@pytest.mark.parametrize("kind", ["model", "sequential", "disk", "float8"])
def test_hooks_outlast_calls_that_overlap(kind, tmp_path):
    """The first call to begin is the first to end, while the second has yet to run its layers."""
    vae, plain, z = Hooked(), Hooked(), latent()
    inside, may_go_on = [threading.Event() for _ in "ab"], [threading.Event() for _ in "ab"]
    turns = itertools.count()

    @torch.compiler.disable
    def wait(x):
        if (turn := next(turns)) < 2:
            inside[turn].set()
            assert may_go_on[turn].wait(120)
        return x

    def hooks():
        layers = vae.modules()
        return [(dict(vars(each)), [vars(ref).copy() for ref in refs(each)]) for each in layers]

    def refs(module):
        registered = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
        return [hook.fn_ref for hook in registered.values()]

    del vae.between
    vae.between = wait
    fxvae.parallelize(vae, compiler="eager")
    _add(vae, kind, tmp_path / "split")
    _add(plain, kind, tmp_path / "plain")
    before, expected = hooks(), plain.decode(z)
    with ThreadPoolExecutor(2) as pool:
        calls = []
        for event in inside:
            calls.append(pool.submit(torch.no_grad()(lambda: vae.decode(z))))
            assert event.wait(120)
        for event, call in zip(may_go_on, calls, strict=True):
            event.set()
            assert_exact(call.result(120), expected)
    assert hooks() == before
    assert _storage(vae) == _storage(plain)
    assert_exact(vae.decode(z), expected)
