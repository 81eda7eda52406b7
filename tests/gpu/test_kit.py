"""The parts of the kit that decide what its report says. They need no compiler."""

import math
import os
import time
import zipfile

import pytest
import torch.distributed as dist

from fxvae.driver.compile import compile_rank
from fxvae.driver.plan import partition
from fxvae.options import Options
from tests.gpu import runner, wheels
from tests.gpu.replay import COLLECTIVES, replay
from tests.gpu.report import Report
from tests.ranks import on_ranks
from tests.smallest import SMALLEST
from tests.splitting import relative_error, visit_graphs

MACHINE, PARTS = {"device": "a GPU"}, ["first", "second", "third"]
RIGHT = {"what": "a model", "error": 1e-6, "allowed": 1e-4, "share": 1.0, "allowed share": 1.25}


def outcome(**changes):
    return {"value": [RIGHT | changes], "seconds": 1.0}


def test_parts_of_separate_commands_make_one_report(tmp_path):
    Report(tmp_path, MACHINE, PARTS).record("first", outcome())
    Report(tmp_path, MACHINE, PARTS).record("third", {"failure": "Out of memory", "seconds": 2})
    text = (tmp_path / "report.md").read_text()
    assert "1 of 3 parts hold. FAILED: third. Not run: second." in text
    assert "Out of memory" in text


def test_results_of_another_machine_are_not_mixed_in(tmp_path):
    Report(tmp_path, MACHINE, PARTS).record("first", outcome())
    assert "0 of 3 parts hold" in str(Report(tmp_path, {"device": "another"}, PARTS))


@pytest.mark.parametrize("change", [{"error": 1e-3}, {"error": math.nan}, {"share": 2.0}], ids=str)
def test_a_wrong_or_unsplit_result_fails(change, tmp_path):
    report = Report(tmp_path, MACHINE, PARTS)
    report.record("first", outcome(**change))
    assert report.has_failed("first")
    assert "WRONG" in str(report)


@pytest.mark.parametrize(
    ("function", "argument", "seconds", "said"),
    [
        (time.sleep, 600, 0.1, "No result in 0.1 s"),
        (os._exit, 3, 60, "status 3"),
        (math.sqrt, -1, 60, "ValueError"),
    ],
)
def test_a_part_that_hangs_dies_or_raises_is_a_failure(function, argument, seconds, said):
    assert said in runner.isolated(function, (argument,), seconds)["failure"]


def test_an_unknown_part_is_refused(capsys):
    with pytest.raises(SystemExit):
        runner.main(["chek-*"])
    assert "check-sd-float32" in capsys.readouterr().err


def test_a_kit_of_64_mib_is_refused(tmp_path):
    (wheel := tmp_path / "large.whl").touch()
    os.truncate(wheel, 64 * 2**20 - 1)
    assert wheels.check_size([wheel]) == 64 * 2**20 - 1
    os.truncate(wheel, 64 * 2**20)
    with pytest.raises(SystemExit, match=r"large\.whl"):
        wheels.check_size([wheel])


def test_wheels_are_unpacked_without_pip(tmp_path, monkeypatch):
    monkeypatch.setattr(wheels, "FOLDER", tmp_path)
    with zipfile.ZipFile(tmp_path / "some.whl", "w") as archive:
        archive.writestr("some/__init__.py", "")
    wheels.unpack(tmp_path / "site")
    assert (tmp_path / "site/some/__init__.py").exists()


@pytest.mark.slow
def test_a_replayed_rank_gives_the_whole_result_from_its_own_work():
    ((kinds, error, with_other_weights),) = on_ranks(1, replay_the_middle_rank)
    assert kinds == len(COLLECTIVES)
    assert error < 1e-5
    assert with_other_weights > 1e-2


def replay_the_middle_rank():
    vae, z, found = SMALLEST["wan21"].build(), SMALLEST["wan21"].latent(9, 4, 3), []
    expected, options = vae.decode(z).sample, Options.parse({"compiler": "eager", "grid": (3, 1)})

    def visit(source, values):
        planned, inputs = partition(source, values, 3, options), source.tensors(values)
        module = replay(planned, inputs, 1, dist.group.WORLD)
        found.append(len({node.target for node in module.graph.nodes} & set(COLLECTIVES)))
        run = compile_rank(planned, module, inputs)
        found.append(relative_error(run(*inputs)[0], expected))
        vae.decoder.conv_out.bias += 0.1
        return planned.results.finish(inputs, run(*inputs))

    changed = visit_graphs(vae.decode, [z], visit).sample
    return *found, relative_error(changed, expected)
