"""The backend in one process, and on a few real ranks."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxvae
from tests.ranks import on_ranks
from tests.splitting import ramp


def small_model():
    torch.manual_seed(0)
    layers = nn.GroupNorm(2, 4), nn.Upsample(None, 2), nn.Conv2d(4, 4, 3, padding=1)
    return nn.Sequential(*layers, nn.SiLU(), nn.Conv2d(4, 3, 3, stride=2)).eval()


def test_the_backend_is_found_with_no_import():
    program = (
        "import torch; options = {'compiler': 'eager'}; "
        "print(torch.compile(torch.sin, backend='vae_pp', options=options)(torch.zeros(1)).item())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert done.stdout.strip() == b"0.0", done.stderr


@torch.no_grad()
def test_each_shape_compiles_once():
    model, compiled_for = small_model(), []

    def compiler(module, inputs, tag):
        compiled_for.append((tag, max(x.shape[-2] for x in inputs if x.ndim == 4)))
        return module

    options = {"compiler": compiler, "compiler_options": {"tag": "mine"}}
    compiled = torch.compile(model.forward, backend="vae_pp", options=options)
    for rows in (5, 6, 7, 6, 5, 7):
        x = torch.randn(1, 4, rows, 4)
        torch.testing.assert_close(compiled(x), model(x))
    assert compiled_for == [("mine", 5), ("mine", 6), ("mine", 7)]


def test_python_numbers_that_vary_are_not_baked_in():
    def fn(x, scale, shift):
        return x * scale + shift, x.shape[-1] + shift

    compiled = torch.compile(fn, backend="vae_pp", dynamic=True, options={"compiler": "eager"})
    for size, scale, shift in [(4, 0.5, 2), (5, 1.5, 3), (5, 2.5, 3), (5, 2.5, 4)]:
        x = ramp(1, 2, 3, size)
        torch.testing.assert_close(compiled(x, scale, shift), fn(x, scale, shift))


def test_torchrun_with_no_process_group_says_what_to_do(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fxvae.GroupError, match="init_process_group"):
        torch.compile(lambda x: x + 1, backend="vae_pp")(torch.ones(1, 1, 2, 2))


def test_a_compiler_that_fails_is_named():
    def broken(module, inputs):
        raise RuntimeError("no kernel")

    with pytest.raises(fxvae.CompilerError, match=r"'broken'.*no kernel"):
        torch.compile(lambda x: x + 1, backend="vae_pp", options={"compiler": broken})(
            torch.ones(1)
        )


def _errors(shape, options):
    model = small_model()
    x = ramp(*shape, dtype=torch.float32)
    compiled = torch.compile(model.forward, backend="vae_pp", options=options)
    with torch.profiler.profile() as profile:
        error = (compiled(x) - model(x)).abs().max().item()
    return error, sum(event.name.startswith("c10d::") for event in profile.events())


@pytest.mark.parametrize("exchange", ["all_to_all", "all_gather"])
def test_uneven_gloo_ranks_run_the_planned_collectives(exchange):
    shape, options = (2, 4, 7, 5), {"exchange": exchange, "grid": [3, 1]}
    plan = fxvae.explain(small_model(), torch.empty(shape), world_size=3, **options)
    for error, collectives in on_ranks(3, _errors, shape, options | {"compiler": "eager"}):
        assert error < 1e-5
        assert collectives == plan.collectives


def _thin(x):
    return F.avg_pool2d(F.avg_pool2d(x.sin(), 3, 2, 1), 3, 1, 1)


def _thin_error():
    torch.manual_seed(0)
    x = ramp(1, 2, 4, 6, dtype=torch.float32)
    options = {"compiler": "inductor", "grid": (3, 1), "output": "first"}
    result = torch.compile(_thin, backend="vae_pp", options=options)(x)
    return (result - _thin(x)).abs().max().item() if result.numel() else None


@pytest.mark.slow
def test_inductor_keeps_the_collectives_of_ranks_that_only_send_or_own_nothing():
    error, *others = on_ranks(3, _thin_error)
    assert error < 1e-6
    assert others == [None, None]
