"""Releases of torch that fxvae has not been tested on, and the releases that servers pin."""

import importlib
import runpy
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import fxvae
from fxvae.support import _torch
from tests.splitting import ramp

PINS = {"torch": ["2.10.0", "2.15.0"], "diffusers": ["0.37.0", "0.40.0"], "av": ["16.1.0"]}


def test_the_requirements_admit_what_serving_frameworks_pin():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert [(n, v) for n, versions in PINS.items() for v in versions if v not in wanted[n]] == []


@pytest.mark.parametrize(
    ("version", "count"), [("2.10.0", 0), ("2.14.1+cu130", 0), ("2.15.0a0+git1", 1), ("3.0.0", 1)]
)
def test_a_newer_torch_gets_one_warning(monkeypatch, recwarn, version, count):
    monkeypatch.setattr(torch, "__version__", version)
    runpy.run_path(_torch.__file__)
    said = [str(each.message) for each in recwarn if each.category is fxvae.FxvaeWarning]
    assert [version in message for message in said] == [True] * count


def test_a_name_that_is_missing_at_import_is_explained(monkeypatch):
    path = importlib.import_module("fxvae.support._torch.dispatch").__file__
    monkeypatch.delattr(torch.utils._pytree, "tree_structure")
    with pytest.raises(fxvae.FxvaeError, match=r"lacks a private name.*tree_structure.*2\.10 to"):
        runpy.run_path(path, run_name="fxvae.support._torch.copy")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fxvae.explain(torch.sin, x, world_size=2),
        lambda x: torch.compile(torch.sin, backend="vae_pp")(x),
    ],
)
def test_a_name_that_is_missing_in_a_call_is_explained(monkeypatch, call):
    monkeypatch.delattr(torch._C, "_DisableAutocast")
    with pytest.raises(fxvae.FxvaeError, match=r"lacks a private name.*_DisableAutocast"):
        call(ramp(1, 1, 4, 4))


def test_a_name_that_is_missing_elsewhere_is_not_blamed_on_torch():
    with pytest.raises(AttributeError), _torch.explaining_missing_names():
        torch.no_such_function()
