"""Real architectures: exported for three ranks at two sizes, and loaded in fresh processes."""

import pytest
import torch

import fxvae
from tests.models.exported import assert_exact
from tests.ranks import on_ranks
from tests.zoo import ZOO

#: Latent height, width and frames. Two frames make a video model use its cache.
SIZES = {
    "sd": [(4, 3, None), (3, 5, None)],
    "wan21": [(4, 3, 2), (3, 5, 1)],
    "cogvideox": [(4, 3, 3), (3, 5, 1)],
}


def main_tensors(result):
    if hasattr(result, "sample"):
        return [result.sample]
    return [result.latent_dist.mode(), result.latent_dist.std]


def serve(path, inputs):
    function = fxvae.load(path)
    return [(type(result), main_tensors(result)) for result in map(function, inputs)]


def check(path, name, method, compiler, sizes):
    case = ZOO[name]
    function = getattr(case.build(), method)
    inputs = [(case.latent if method == "decode" else case.sample)(*size) for size in sizes]
    fxvae.export(function, inputs, path, world_size=3, compiler=compiler, on_unsupported="error")
    with torch.no_grad():
        expected = list(map(function, inputs))
    for answers in on_ranks(3, serve, path, inputs):
        for (kind, tensors), wanted in zip(answers, expected, strict=True):
            assert kind is type(wanted)
            for actual, reference in zip(tensors, main_tensors(wanted), strict=True):
                assert_exact(actual, reference)


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("compiler", ["auto", "inductor"])
@pytest.mark.parametrize("method", ["decode", "encode"])
@pytest.mark.parametrize("name", SIZES)
def test_loaded_artifact_equals_one_device(tmp_path, name, method, compiler):
    check(tmp_path, name, method, compiler, SIZES[name])
