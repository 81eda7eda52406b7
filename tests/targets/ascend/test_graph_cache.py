"""What CANN has compiled lasts on disk, and only the same graph finds it."""

import gc
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fxvae
from fxvae.targets import cache_folder
from fxvae.targets.ascend import compile_ge, vendor
from tests.models.exported import Small, latent
from tests.targets.ascend.standin import NPU, as_rank, graphs_in
from tests.targets.ascend.test_handoff import aten, c10d, one_call


def is_cached(log, op=aten.neg.default, *args, size=4, options=None):
    compile_ge(one_call(op, *args), [torch.ones(size, device=NPU)], options or {})
    return graphs_in(log)[-1]["is_cached"]


def entry_of(log):
    return log.with_name("cache") / "fxvae" / f"ge-{graphs_in(log)[-1]['key']}"


def test_all_that_changes_the_code_changes_the_key(ge_log, monkeypatch):
    assert [is_cached(ge_log), is_cached(ge_log)] == [False, True]
    assert not is_cached(ge_log, aten.abs.default)
    assert not is_cached(ge_log, size=5)
    assert not is_cached(ge_log, options={"experimental_config.memory_efficiency": False})
    others = [
        mock.patch.object(vendor, "cann_version", return_value="9.9"),
        mock.patch.object(vendor.load_torch_npu(), "__version__", "2.13.1"),
        mock.patch.object(torch.npu, "get_device_name", return_value="Ascend950"),
        mock.patch.dict("os.environ", HCCL_OP_EXPANSION_MODE="AIV"),
    ]
    for other in others:
        with other:
            assert not is_cached(ge_log)
    assert is_cached(ge_log)


def test_each_rank_has_its_own_entry_for_a_collective(ge_log):
    def as_one(rank):
        with as_rank(rank, 2) as group:
            return is_cached(ge_log, c10d.all_gather_into_tensor.default, 2, group)

    assert list(map(as_one, [0, 1, 0])) == [False, False, True]


def _cut_short(entry):
    next(entry.glob("*.om")).write_bytes(b"")


def _swap_in_another(entry):
    shutil.rmtree(entry)
    shutil.copytree(next(entry.parent.glob("ge-*/")), entry)


@pytest.mark.parametrize(
    "damage",
    [
        _cut_short,
        _swap_in_another,
        lambda entry: (entry / "manifest.json").unlink(),
        lambda entry: next(entry.glob("*.om")).chmod(0o666),
    ],
    ids=["cut short", "foreign", "unfinished", "open to others"],
)
def test_a_bad_entry_is_rebuilt(ge_log, damage):
    is_cached(ge_log, aten.abs.default)
    is_cached(ge_log)
    damage(entry_of(ge_log))
    assert [is_cached(ge_log), is_cached(ge_log)] == [False, True]


def test_an_entry_that_cann_cannot_load_is_rebuilt(ge_log):
    is_cached(ge_log)
    engine = sys.modules["torchair.core._torchair"].TorchNpuGraphBase
    with mock.patch.object(engine, "_is_cached", side_effect=[RuntimeError("E13026"), False]):
        assert not is_cached(ge_log)


def test_a_read_only_cache_is_used(ge_log, monkeypatch, tmp_path):
    is_cached(ge_log)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    monkeypatch.setattr(cache_folder, "_is_writable", lambda folder: folder.name != "cache")
    assert is_cached(ge_log)
    assert list((tmp_path / "own").rglob("*.om"))


def test_an_artifact_uses_the_cache(ge_log, tmp_path):
    fxvae.export(Small().decode, [latent(7, 5)], tmp_path / "artifact", world_size=1)
    for _ in range(2):
        fxvae.load(tmp_path / "artifact", device="npu")
        gc.collect()
    assert [each["is_cached"] for each in graphs_in(ge_log)] == [False, True]


SCRIPT = """
import sys, torch, fxvae
from tests.models.looping import Looping, latents
vae = Looping().to("npu")
with torch.no_grad(), fxvae.parallelize(vae, devices=["npu:0", "npu:1"]):
    for frames in sys.argv[1:]:
        vae.decode(latents(int(frames)).to("npu"))
"""


def test_another_length_or_process_compiles_nothing(ge_log):
    def graphs_for(*lengths):
        ge_log.unlink(missing_ok=True)
        command = [sys.executable, "-c", SCRIPT, *lengths]
        subprocess.run(command, check=True, timeout=600, cwd=Path(__file__).parents[3])
        return sorted((each["key"], each["is_cached"]) for each in graphs_in(ge_log))

    first = graphs_for("9", "14", "21")
    assert [is_cached for _, is_cached in first] == [False] * 4  # Two chunks on each rank.
    assert graphs_for("11") == [(key, True) for key, _ in first]
