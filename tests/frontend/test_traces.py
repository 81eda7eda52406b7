"""What ``parallelize`` compiles ahead of the first request, and how long it keeps it."""

import gc
import types

import diffusers
import pytest
import torch
from torch import fx, nn

import fxvae
from fxvae.capture.trace import DynamoGraph
from fxvae.frontend.compiled_function import CompiledFunction
from fxvae.frontend.upcasting import may_upcast
from fxvae.support.once import WARNED
from tests.frontend.test_hooks import Breaks
from tests.models.decoder import Decoder, assert_exact, latent


@pytest.fixture(autouse=True)
def _no_grad():
    WARNED.clear()
    with torch.no_grad():
        yield


def alive():
    gc.collect()
    gc.collect()  # The first frees a graph's code, which only then lets go of the graph.
    kinds = DynamoGraph, CompiledFunction, fx.Graph, torch._dynamo.guards.GuardManagerWrapper
    objects = [type(each) for each in gc.get_objects()]
    sources = torch.fx.graph_module._loader.eval_cache.values()
    rank_graphs = sum("aten.convolution" in source for source in sources)
    return [*(objects.count(kind) for kind in kinds), rank_graphs]


@pytest.mark.parametrize("between", [nn.Identity, Breaks])
def test_memory_levels_off_over_many_shapes(between, monkeypatch):
    monkeypatch.setenv("FXVAE_MAX_PLANS", "2")
    vae, before = Decoder(between()), alive()
    handle = fxvae.parallelize(vae, compiler="eager")
    counts = []
    for sizes in ((3, 4, 5), (6, 7)):
        for rows in sizes:
            vae.decode(latent(rows))
        counts.append(alive())
    assert counts[0] == counts[1]
    assert counts[0][0] - before[0] == 2 * handle.explanation.graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        vae.decode(latent(6))
    with pytest.warns(fxvae.FxvaeWarning, match="FXVAE_MAX_PLANS"):
        assert_exact(vae.decode(latent(3)), Decoder().decode(latent(3)))
    handle.remove()
    assert alive()[:2] == before[:2]


def test_memory_levels_off_over_many_settings(monkeypatch):
    monkeypatch.setenv("FXVAE_MAX_PLANS", "2")
    vae, before = Decoder(), alive()[0]
    fxvae.parallelize(vae, compiler="eager")
    for gain in range(2, 8):
        assert_exact(vae.decode(latent(), gain), Decoder().decode(latent(), gain))
    assert alive()[0] - before <= 3


def test_a_warm_up_that_cannot_be_kept_is_reported(monkeypatch):
    monkeypatch.setenv("FXVAE_MAX_PLANS", "1")
    handle = fxvae.parallelize(Decoder(), compiler="eager")
    with pytest.warns(fxvae.FxvaeWarning, match="2 kinds of call"):
        handle.warm_up([(1, 4, 3, 3), (1, 4, 4, 4)])


@pytest.mark.parametrize("example", [(1, 4, 9, 7), latent().half()], ids=["shape", "tensor"])
def test_a_warm_up_makes_the_float32_call_of_force_upcast(example):
    vae, compiled = Decoder().half(), []
    vae.config = types.SimpleNamespace(force_upcast=True)
    vae.register_buffer("statistics", torch.tensor(0.1))
    weights = {name: weight.clone() for name, weight in vae.state_dict().items()}

    def compiler(module, inputs):
        compiled.append(inputs[0].dtype)
        return module.forward

    fxvae.parallelize(types.SimpleNamespace(vae=vae), compiler=compiler).warm_up([example])
    torch.testing.assert_close(dict(vae.state_dict()), weights, rtol=0, atol=0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for dtype in (torch.float32, torch.float16):
            vae.to(dtype).decode(latent().to(dtype))
    assert compiled == [torch.float16, torch.float32]


def test_a_pipeline_that_never_upcasts_is_spared_that_call():
    vae = types.SimpleNamespace(config=types.SimpleNamespace(force_upcast=True))
    assert may_upcast(vae, diffusers.StableDiffusionXLPipeline)
    assert not may_upcast(vae, diffusers.StableDiffusionPipeline)
    vae.config.force_upcast = False
    assert not may_upcast(vae, diffusers.StableDiffusionXLPipeline)
