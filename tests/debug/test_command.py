"""``fxvae diff``, and ``FXVAE_DEBUG_DIR``."""

import json
import resource
import shlex
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import fxvae
from fxvae.cli import main
from fxvae.partition import registry
from tests.models.faulty import Block, image
from tests.ranks import on_ranks
from tests.zoo import ZOO


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    ZOO["tiny"].build().save_pretrained(folder)
    return lambda flags: CliRunner().invoke(main, shlex.split(f"diff -m {folder} {flags}"))


def test_it_writes_all_forms_and_allocates_no_activations(run):
    # One activation of this size would take 18 GB. A larger one would be cut into bands.
    flags = "--size 24000x24000 -n 4 --rank 3 --rewrite halo --against grid=4x1"
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = run(f"{flags} --html a.html --json a.json")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**20  # In KiB.
    assert result.exit_code == 0, result.output
    assert "--- planned, rank 3 (4 ranks on a 2×2 grid)" in result.stdout
    assert "+++ planned, rank 3 (4 ranks on a 4×1 grid)" in result.stdout
    nodes = json.loads(Path("a.json").read_text())["nodes"]
    assert {node["op"] for node in nodes} == {"aten.convolution"}
    assert Path("a.html").read_text("utf-8").startswith("<!doctype html>")


def test_numeric_finds_no_divergence_in_a_correct_model(run):
    result = run("--size 32x24 --numeric --encode --color")
    assert result.exit_code == 0, result.output
    assert "\x1b[32m\x1b[1mNo divergence" in result.stdout


def test_numeric_fails_on_a_wrong_rule_and_still_writes(run, monkeypatch):
    def flipped(op):
        return op.compute(op.input.layout, torch.ops.aten.neg.default, op.fetch(op.input))

    monkeypatch.setattr(registry, "_RULES", dict(registry._RULES))
    registry.rule(torch.ops.aten.tanh.default)(flipped)
    result = run("--size 32x24 --numeric --html a.html")
    assert result.exit_code == 1
    assert "First divergence: node tanh" in result.stdout
    assert "diverges at node tanh" in result.stderr
    assert Path("a.html").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rank 2", "no rank 2"),
        ("--rank first", "not a rank"),
        ("--stages captured,linked", "no stage 'linked'"),
        ("--rewrite nothing", "does not name one rewrite"),
        ("--against optimize", "not OPTION=VALUE"),
        ("--against strided-conv=hallo", "Did you mean 'halo'"),
        ("--tolerance 0.1", "numeric check"),
        ("--html no/a.html", "no folder"),
        ("--html a --json a", "a file of its own"),
    ],
)
def test_bad_flags_get_one_line_before_any_tracing(run, flags, cause):
    result = run(flags)
    assert result.exit_code != 0
    assert cause in result.stderr.splitlines()[-1]
    assert "tracing" not in result.stderr
    assert not list(Path().iterdir())


def compile_and_call(*sizes):
    torch.manual_seed(0)
    model = Block()
    split = torch.compile(model, backend="vae_pp", options={"compiler": "eager"})
    with torch.no_grad():
        for size in sizes:
            torch.testing.assert_close(split(image(size, 8)), model(image(size, 8)))


def test_a_live_run_writes_a_report_for_each_shape(monkeypatch):
    monkeypatch.setenv("FXVAE_DEBUG_DIR", "new/folder")
    compile_and_call(8, 8, 10)
    names = {path.name for path in Path("new/folder").iterdir()}
    assert names == {f"diff-00{n}.{suffix}" for n in (0, 1) for suffix in ("txt", "json", "html")}
    assert json.loads(Path("new/folder/diff-001.json").read_text())["inputs"] == "f32[1,4,10,8]"


def test_a_folder_that_cannot_be_written_only_warns(monkeypatch):
    Path("taken").write_text("mine")
    monkeypatch.setenv("FXVAE_DEBUG_DIR", "taken")
    with pytest.warns(fxvae.FxvaeWarning, match="FXVAE_DEBUG_DIR=taken"):
        compile_and_call(8)
    assert Path("taken").read_text() == "mine"


@pytest.mark.slow
def test_real_ranks_write_the_report_that_diff_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("FXVAE_DEBUG_DIR", str(tmp_path))
    on_ranks(2, compile_and_call, 12)
    (path,) = tmp_path.glob("*.json")
    expected = fxvae.diff(Block(), image(12, 8), world_size=2, compiler="eager").to_dict()
    assert json.loads(path.read_text()) | {"title": "Block"} == expected
