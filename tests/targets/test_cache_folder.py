"""Code is loaded only from folders that no other user can change, and those may be read-only."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import fxvae
from fxvae.support.once import WARNED
from fxvae.targets.cache_folder import cache_folders, compiling_in
from fxvae.targets.schedule import codegen
from fxvae.targets.whole_graph import inductor

NOBODY = 65534


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (folder := tmp_path / "shared" / "cache").mkdir(parents=True)
    (folder / "fxvae").mkdir()
    (folder / "fxgraph").mkdir()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    WARNED.clear()
    return folder


@pytest.fixture
def spare(tmp_path):
    return tmp_path / "home" / "fxvae"


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder)):
        assert builds(torch.tanh) == 1
    return folder


def builds(op):
    """Run an op through the default compiler, and count the kernels that this writes."""
    x = torch.randn(1, 2, 3, 4)
    with mock.patch.object(codegen, "generate", wraps=codegen.generate) as generate:
        torch.testing.assert_close(torch.compile(lambda x: op(x), backend="vae_pp")(x), op(x))
    return generate.call_count


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def give_away(path, owner=-1, group=-1):
    if os.geteuid():
        pytest.skip("Only root can give a folder away.")
    os.chown(path, owner, group)


@pytest.mark.parametrize(
    "expose",
    [
        lambda cache: cache.chmod(0o777),
        lambda cache: cache.chmod(0o1777),
        lambda cache: cache.parent.chmod(0o777),
        lambda cache: (cache / "fxvae").chmod(0o757),
        lambda cache: (cache / "fxgraph").chmod(0o757),
        lambda cache: give_away(cache, NOBODY),
        lambda cache: (give_away(cache, group=NOBODY), cache.chmod(0o775)),
    ],
    ids=["open", "sticky", "above", "kernels", "graphs", "owner", "group"],
)
def test_a_folder_that_others_can_change_is_not_used(cache, spare, expose):
    assert cache_folders() == [cache]
    expose(cache)
    with pytest.warns(fxvae.FxvaeWarning, match=f"{cache}.*kept in {spare}"):
        assert cache_folders() == [spare]
    assert spare.stat().st_mode & 0o777 == 0o700


def test_with_no_private_home_the_folder_is_temporary(cache, spare):
    spare.mkdir(parents=True)
    for folder in (cache, spare):
        folder.chmod(0o777)
    with pytest.warns(fxvae.FxvaeWarning):
        (folder,) = cache_folders()
    assert folder not in (cache, spare)
    assert folder.stat().st_mode & 0o777 == 0o700


def test_headers_and_triton_stay_out_of_an_open_folder(cache, tmp_path, monkeypatch):
    (opened := tmp_path / "open").mkdir()
    opened.chmod(0o777)
    monkeypatch.setattr(tempfile, "tempdir", str(opened))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(opened))
    with compiling_in(cache):
        assert not torch._inductor.config.cpp_cache_precompile_headers
    assert os.environ["TRITON_CACHE_DIR"] == str(cache / "triton")


@pytest.mark.filterwarnings("ignore:Another user")
def test_whole_graphs_are_compiled_in_the_private_folder(cache, spare, monkeypatch):
    def compile_(module, *_):
        seen.append(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        return module

    seen = []
    cache.chmod(0o777)
    monkeypatch.setattr(inductor, "inductor_compile", compile_)
    torch.compile(lambda x: x + 1, backend="vae_pp", options={"shapes": "static"})(torch.ones(2))
    assert seen == [str(spare)]
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(cache)


@pytest.mark.filterwarnings("ignore:Another user")
def test_kernels_in_an_open_folder_are_not_loaded(cache, spare, warm):
    shutil.copytree(warm, cache, dirs_exist_ok=True).chmod(0o777)
    before = contents(cache)
    assert builds(torch.tanh) == 1
    assert contents(cache) == before
    assert len(list(spare.glob("fxvae/*/kernel.py"))) == 1


def test_a_read_only_cache_serves_its_kernels_and_others_go_elsewhere(
    cache, spare, warm, monkeypatch
):
    shutil.copytree(warm / "fxvae", cache / "fxvae", dirs_exist_ok=True)
    for lock in cache.glob("fxvae/*.lock"):
        lock.unlink()
    before, access = contents(cache), os.access

    def as_if_mounted_read_only(path, mode, **others):  # Root ignores a folder's own mode.
        is_refused = mode & os.W_OK and Path(path).is_relative_to(cache)
        return not is_refused and access(path, mode, **others)

    monkeypatch.setattr(os, "access", as_if_mounted_read_only)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxvae.FxvaeWarning)
        assert builds(torch.tanh) == 0
        assert builds(torch.cos) == 1
    assert contents(cache) == before
    assert len(list(spare.glob("fxvae/*/kernel.py"))) == 1
