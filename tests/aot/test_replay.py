"""An artifact of a long clip calls the bodies of a short one's chunks."""

import json

import pytest
import torch
import torch.distributed as dist

import fxvae
from tests.models.looping import Looping, counting, latents
from tests.ranks import on_ranks
from tests.zoo import ZOO

LENGTHS = 9, 20


def decode_both(path, output):
    decode = fxvae.load(path)
    with fxvae.parallelize(model := Looping(), output=output, compiler="eager"):
        for z in map(latents, LENGTHS):
            torch.testing.assert_close(decode(z), model.decode(z))
    return dist.get_rank()


@pytest.mark.parametrize("output", ["all", "first", "local"])
def test_clips_of_two_lengths_share_their_bodies(tmp_path, output):
    examples, path = list(map(latents, LENGTHS)), tmp_path / "artifact"
    with counting(torch, "compile") as compile_:
        fxvae.export(Looping().decode, examples, path, world_size=2, output=output)
    assert not compile_.called
    short, long = json.loads((path / "manifest.json").read_text())["programs"]
    assert short["bodies"] == long["bodies"]
    assert [len(bodies) for bodies in long["bodies"]] == [3, 3]
    assert long["outputs"] == [{"dtype": "float32", "shape": [1, 2, 20, 4, 4]}]
    assert on_ranks(2, decode_both, path, output) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_chunks_compile_to_packages(tmp_path, ranks):
    examples, path = list(map(latents, LENGTHS)), tmp_path / "artifact"
    fxvae.export(Looping().decode, examples, path, world_size=ranks, compiler="inductor")
    assert on_ranks(ranks, decode_both, path, "all") == list(range(ranks))


def run_wan(path, method, x):
    actual, expected = fxvae.load(path)(x), getattr(ZOO["wan21"].build(), method)(x)
    if method == "encode":
        actual, expected = (vars(each.latent_dist) for each in (actual, expected))
    torch.testing.assert_close(dict(actual), dict(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["decode", "encode"])
def test_wan_equals_one_device(tmp_path, method):
    case = ZOO["wan21"]
    x = case.latent(4, 3, 7) if method == "decode" else torch.randn(1, 3, 25, 32, 24)
    with counting(torch, "compile") as compile_:
        path = fxvae.export(getattr(case.build(), method), [x], tmp_path / "wan", world_size=2)
    assert not compile_.called
    on_ranks(2, run_wan, path, method, x)


class Warming(Looping):
    def decode(self, z):
        frames = super().decode(z * 2 if hasattr(self, "is_warm") else z)
        self.is_warm = True
        return frames


def test_an_attribute_that_the_next_call_reads_is_refused(tmp_path):
    with pytest.raises(fxvae.CaptureError, match="assigns state"):
        fxvae.export((model := Warming()).decode, [latents(9)], tmp_path / "a", world_size=2)
    assert not hasattr(model, "is_warm")
