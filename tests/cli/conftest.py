import functools
import shlex
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from fxvae.cli import main
from fxvae.cli.models.loading import locate
from fxvae.cli.models.shapes import Shapes
from fxvae.frontend.levels import HostCopy, Levels
from tests.zoo import ZOO


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Return the folder that a zoo model is saved in."""

    @functools.cache
    def save(name):
        if not ZOO[name].available:
            pytest.skip(f"This diffusers has no {ZOO[name].class_name}.")
        folder = tmp_path_factory.mktemp(name)
        ZOO[name].build().save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def shapes(saved):
    return functools.cache(lambda name: Shapes.of(locate(saved(name))))


@pytest.fixture
def fxvae():
    """Run a command line that has to succeed, and return its result."""

    def run(line):
        torch.compiler.reset()
        result = CliRunner().invoke(main, shlex.split(line))
        assert result.exit_code == 0, result.output
        return result

    return run


@pytest.fixture
def unsplit(monkeypatch):
    """Leave the model as it is, where a test is not about the split. Tracing takes seconds."""

    def plain(holder, **_):
        def frames(z):
            yield HostCopy(Levels(holder)(holder.decode(z))).wait()

        return nullcontext(SimpleNamespace(frames=frames))

    monkeypatch.setattr("fxvae.cli.launch.calls.parallelize", plain)


@pytest.fixture
def refused(tmp_path):
    """Run a command line that has to fail with one line and write nothing; return that line."""

    def run(line):
        torch.compiler.reset()
        before = set(tmp_path.rglob("*"))
        result = CliRunner().invoke(main, shlex.split(line))
        assert result.exit_code != 0, result.output
        (message,) = [line for line in result.stderr.splitlines() if not line.endswith(" ...")]
        assert message.startswith("fxvae: error: ")
        assert set(tmp_path.rglob("*")) == before
        return message

    return run
