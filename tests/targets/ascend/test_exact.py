"""The legalised graphs are exact on real gloo ranks, also after the vendor's own FX passes."""

import pytest
import torch

import fxvae
from fxvae.targets.ascend import dialects, vendor
from fxvae.targets.ascend.legalize import legalize
from tests.frontend.test_chunk_size import frames_by_chunk
from tests.models.layers import residual
from tests.models.looping import Looping, latents
from tests.ranks import on_ranks
from tests.targets.ascend.models import zoo_call


def legalised(gm, inputs):
    legal = legalize(gm, inputs, dialects.ge())
    return legal.bind(legal.gm)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).abs().max() / expected.abs().max())


def in_double(model, *inputs):
    torch.nn.Module.to(model, torch.float64)
    return [x.double() for x in inputs]


COMPILERS = {
    "legalised": {"compiler": legalised},
    "run_eagerly": {"compiler": "ascend_ge", "compiler_options": {"debug.run_eagerly": True}},
    "force_eager": {"compiler": "ascend_aclgraph", "compiler_options": {"force_eager": True}},
}


def on_stand_in():
    """Returns what must be kept for as long as the vendor's collective is to run on a CPU."""
    vendor.load_front_end("torchair")
    from torchair._ge_concrete_graph.ge_converter.experimental import hcom_alltoall

    # The vendor's own kernel is written with c10d, but is registered for the NPU alone.
    library = torch.library.Library("npu_define", "IMPL")
    library.impl("all_to_all_single_npu", hcom_alltoall.npu_all_to_all_single_npu, "CPU")
    return library


def _errors(name, direction, compilers):
    _library = on_stand_in()
    fn, (x,) = zoo_call(name, direction, (5, 7), in_double, None if name == "sd" else 2)
    errors = {}
    for label in compilers:
        options = COMPILERS[label] | {"on_unsupported": "error"}
        split = torch.compile(fn, backend="vae_pp", options=options)
        # The second call must neither reuse the first one's input, nor overwrite its result.
        results = [(split(y), fn(y)) for y in (x, x.flip(-1))]
        errors[label] = max(relative_error(*pair) for pair in results)
    return errors


@pytest.mark.parametrize(
    ("name", "direction", "compilers"),
    [
        ("sd", "decode", list(COMPILERS)),
        ("ltx2", "decode", list(COMPILERS)),
        ("wan21", "encode", ["legalised"]),
    ],
)
def test_exact_on_gloo(name, direction, compilers):
    for errors in on_ranks(2, _errors, name, direction, compilers, fresh=True):
        assert max(errors.values()) < 1e-12, errors


@torch.no_grad()
def _features(label):
    _library = on_stand_in()
    model, z = Looping().double(), latents(9).double()
    expected, options = Looping.decode(model, z), COMPILERS[label] | {"on_unsupported": "error"}
    with fxvae.parallelize(model, **options) as handle:
        assert relative_error(model.decode(z), expected) < 1e-12
        assert frames_by_chunk(handle.explanation) == [1] * 9
        stream = handle.stream()
        pieces = [stream.decode(x) for x in z.split(1, 2)]
        assert relative_error(torch.cat(pieces, 2), expected) < 1e-12

    model, x = residual(8).double(), torch.randn(1, 2, 16, 8).double()
    limited = options | {"memory_limit": "min"}
    with fxvae.observe() as seen:
        result = torch.compile(model, backend="vae_pp", options=limited)(x)
    assert relative_error(result, model(x)) < 1e-12
    assert "bands" in str(seen.explanation)


@pytest.mark.parametrize(
    "label",
    [
        "legalised",
        pytest.param("run_eagerly", marks=pytest.mark.exhaustive),
        pytest.param("force_eager", marks=pytest.mark.exhaustive),
    ],
)
def test_replays_streams_and_bands_are_exact(label):
    on_ranks(2, _features, label, fresh=True)
