"""The demo's choice of weights, with a stand-in for the Hub."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from examples import demo


def test_without_the_hub_it_says_so_and_uses_random_weights(monkeypatch, capsys):
    def offline(*args, **kwargs):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert demo.choose_model() == "sd"
    assert "cannot be downloaded, so the demo uses random weights" in capsys.readouterr().out


@pytest.mark.parametrize("has_weights", [True, False])
def test_the_trained_model_is_used_only_if_its_weights_came_too(has_weights, saved, monkeypatch):
    monkeypatch.setattr(demo, "TRAINED", "./vae")
    shutil.copytree(saved("sd"), "vae")
    if not has_weights:
        Path("vae/diffusion_pytorch_model.safetensors").unlink()
    assert demo.choose_model() == ("./vae" if has_weights else "sd")
