"""An export destroys no other files, and a load refuses damaged or foreign ones."""

import dataclasses
import json
import pickle
from pathlib import Path
from types import MethodType
from unittest import mock

import pytest
import torch

import fxvae
from fxvae.aot import folder, owners
from fxvae.aot.manifest import Manifest
from tests.cli.models.test_loading import apply_forward_hook
from tests.models.exported import Small, assert_exact, latent
from tests.zoo import ZOO

Z = latent(7, 5)
HOLDS = r"It holds Small\.decode for 1 rank, .*\[1, 2, 7, 5\]"


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def export_negation(path):
    return fxvae.export(lambda x: -x, [Z], path, world_size=1)


@pytest.mark.parametrize("swap", [folder._swap, lambda *_: False], ids=["one step", "two steps"])
def test_an_export_replaces_all_of_an_old_artifact(copy, swap):
    with mock.patch.object(folder, "_swap", swap):
        export_negation(copy)
    assert_exact(fxvae.load(copy)(Z), -Z)
    assert list(copy.parent.iterdir()) == [copy]
    assert not (copy / "programs" / "1").exists()


def test_an_export_may_go_through_a_link_to_an_empty_folder(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    export_negation(tmp_path / "link")
    assert_exact(fxvae.load(tmp_path / "empty")(Z), -Z)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_a_failed_export_leaves_the_old_artifact(copy, failure):
    before = contents(copy.parent)
    with (
        mock.patch.object(Manifest, "write", side_effect=failure),
        pytest.raises((KeyboardInterrupt, fxvae.ArtifactError)),
    ):
        export_negation(copy)
    assert contents(copy.parent) == before


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("file", "file"),
        ("file", "file/inside"),
        ("photos/cat.png", "photos"),
        ("site/manifest.json", "site"),
        ("artifact/programs/notes.txt", "artifact"),
    ],
)
def test_an_export_replaces_nothing_but_an_artifact(copy, tmp_path, file, target):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text('{"files": {}}')
    before = contents(tmp_path)
    with pytest.raises(fxvae.ArtifactError, match=r"Will not replace|Cannot write"):
        export_negation(tmp_path / target)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["weights.safetensors", "programs/1/rank0.pt2"])
def test_a_damaged_file_is_named(copy, name):
    data = (copy / name).read_bytes()
    (copy / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(fxvae.ArtifactError, match=f"{name} is corrupt.*{HOLDS}"):
        fxvae.load(copy)
    (copy / name).unlink()
    with pytest.raises(fxvae.ArtifactError, match=f"{name} is missing.*{HOLDS}"):
        fxvae.load(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: json.dumps({**m, "format_version": 2}), f"version 2.*Upgrade.*{HOLDS}"),
        (lambda m: json.dumps({"format": "fxvae", "format_version": 2}), "version 2.*Upgrade"),
        (lambda m: json.dumps({**m, "device": "cuda"}), f"was edited.*{HOLDS}"),
        (lambda m: json.dumps(m)[:100], "is corrupt"),
        (lambda m: "[]", "is no artifact"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(copy, change, message):
    path = copy / "manifest.json"
    path.write_text(change(json.loads(path.read_text())))
    with pytest.raises(fxvae.ArtifactError, match=message):
        fxvae.load(copy)


def test_a_path_that_is_no_artifact_is_refused(tmp_path):
    with pytest.raises(fxvae.ArtifactError, match="no such folder"):
        fxvae.load(tmp_path / "absent")
    with pytest.raises(fxvae.ArtifactError, match=r"has no manifest\.json"):
        fxvae.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"result": {"object": {"class": "pathlib.Path", "fields": {}}}}, "does not know"),
        ({"ranks": [{"portable": "../outside.pt2"}]}, "outside the artifact"),
    ],
)
def test_a_manifest_names_only_known_classes_and_own_files(copy, change, message):
    manifest = Manifest.read(copy)
    entry = dataclasses.replace(manifest.programs[0], **change)
    dataclasses.replace(manifest, programs=[entry]).write(copy)
    with pytest.raises(fxvae.ArtifactError, match=message):
        fxvae.load(copy)


def test_a_stored_setting_that_would_freeze_weights_is_left_out(copy):
    manifest = Manifest.read(copy)
    options = {**manifest.options, "compiler_options": {"frozen_parameter": True}}
    dataclasses.replace(manifest, options=options).write(copy)
    assert_exact(fxvae.load(copy)(Z).sample, Small().decode(Z).sample)


def test_loading_unpickles_and_traces_nothing(exported):
    refuse = mock.Mock(side_effect=AssertionError)
    with (
        mock.patch.multiple(pickle, load=refuse, loads=refuse, Unpickler=refuse),
        mock.patch.multiple(torch, load=refuse, compile=refuse),
    ):
        result = fxvae.load(exported)(Z)
    assert_exact(result.sample, Small().decode(Z).sample)


def test_an_artifact_holds_no_path_of_the_exporting_machine(exported):
    for data in filter(None, contents(exported).values()):
        assert bytes(exported.parent) not in data
        assert bytes(Path(__file__).parent) not in data


def test_without_the_ascend_toolkit_only_the_air_files_are_left_out(tmp_path):
    missing = fxvae.CompilerError("Ascend needs torch_npu.")
    with (
        mock.patch("fxvae.targets.ascend.vendor.load_front_end", side_effect=missing),
        pytest.warns(fxvae.FxvaeWarning, match=r"no \.air files.*needs torch_npu"),
    ):
        fxvae.export(lambda x: -x, [Z], tmp_path, world_size=1, compiler="ascend_ge")
    assert_exact(fxvae.load(tmp_path, compiler="eager")(Z), -Z)


def test_the_forms_of_a_program_include_those_of_its_bodies(exported):
    entry = Manifest.read(exported).programs[0]
    assert entry.kinds == ["portable"]
    clip = dataclasses.replace(entry, bodies=[[{"portable": "a.pt2", "inductor": "a.aoti.pt2"}]])
    assert clip.kinds == ["portable", "inductor"]


def test_a_vae_is_recognised_behind_the_decorator_of_diffusers_0_37():
    vae = ZOO["sd"].build()
    decode = MethodType(apply_forward_hook(type(vae).decode), vae)
    assert owners.function_name(decode) == "AutoencoderKL.decode"
    assert owners.describe_autoencoder(decode)["method"] == "decode"
