"""Each distinct frame is compiled once."""

import json
import logging
import time

import pytest
import torch

import fxvae
from fxvae.ir.metadata import info_of
from fxvae.support import progress
from tests.models.layers import Causal, Recording, residual
from tests.ranks import on_ranks
from tests.splitting import check_split, ramp
from tests.zoo import ZOO


def clip(frames):
    return ramp(1, 2, frames, 7, 5)


@pytest.mark.parametrize("optimize", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("grid", [(1, 1), (2, 1)])
def test_more_frames_give_the_compiler_no_more(grid, optimize):
    model, compilers = Causal(layers=5).double(), (Recording(), Recording())
    for frames, compiler in zip((5, 9), compilers, strict=True):
        check_split(model.decode, clip(frames), grid=grid, compiler=compiler, optimize=optimize)
    assert compilers[1].count("convolution") == compilers[0].count("convolution")
    assert compilers[1].nodes <= 1.2 * compilers[0].nodes


@pytest.mark.exhaustive
def test_wan_at_twice_the_length():
    case, compilers = ZOO["wan21"], (Recording(), Recording())
    for frames, compiler in zip((4, 8), compilers, strict=True):
        z = case.latent(4, 3, frames)
        check_split(case.build().decode, z, grid=(2, 1), compiler=compiler, tolerance=1e-4)
    assert compilers[1].nodes <= 1.05 * compilers[0].nodes


@torch.no_grad()
def test_a_new_length_compiles_only_what_lies_outside_the_frames():
    model, compiler = Causal().double(), Recording()
    decode = torch.compile(model.decode, backend="vae_pp", options={"compiler": compiler})
    decode(clip(5))
    before, z = compiler.count("convolution"), clip(8)
    torch.testing.assert_close(decode(z), model.decode(z))
    assert compiler.count("convolution") == before + 1


def test_bodies_take_whole_weights_and_no_copies_of_their_taps():
    compiler = Recording()
    check_split(Causal().double().decode, clip(3), grid=1, compiler=compiler)
    inputs = (x for body in compiler.graphs for x in body.graph.find_nodes(op="placeholder"))
    shapes = (info_of(x).type.shape for x in inputs)
    assert {shape for shape in shapes if shape[-2:] == (3, 3)} == {(4, 4, 3, 3, 3)}


def test_a_picture_is_one_graph():
    compiler = Recording()
    check_split(residual().double(), ramp(1, 2, 5, 4), grid=1, compiler=compiler)
    assert len(compiler.graphs) == 1


def _loaded_errors(path, lengths):
    model, decode = Causal().double(), fxvae.load(path)
    return [(decode(z) - model.decode(z)).abs().max().item() for z in map(clip, lengths)]


def test_an_artifact_stores_each_body_once(tmp_path):
    path = fxvae.export(Causal().double().decode, [clip(5), clip(8)], tmp_path / "a", world_size=2)
    short, long = json.loads((path / "manifest.json").read_text())["programs"]
    files = [{body["portable"] for body in each["bodies"][0]} for each in (short, long)]
    assert len(files[0]) == len(files[1]) > 3
    assert len(files[1] - files[0]) <= 2
    assert max(map(max, on_ranks(2, _loaded_errors, path, (5, 8)))) < 1e-12


def test_a_long_compile_says_what_it_is_doing(monkeypatch):
    def slow(module, inputs):
        time.sleep(0.05)
        return module.forward

    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0.01)
    lines = []
    monkeypatch.setattr(
        logging.getLogger("fxvae"), "handle", lambda r: lines.append(r.getMessage())
    )
    with torch.no_grad():
        torch.compile(Causal().decode, backend="vae_pp", options={"compiler": slow})(
            clip(3).float()
        )
    assert any("compiling body 2 of" in line for line in lines)
