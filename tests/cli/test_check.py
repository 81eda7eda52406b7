"""``fxvae check``, on the CPU."""

import shlex
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

from fxvae.cli import main
from fxvae.cli.assumptions import _Trials
from fxvae.cli.commands.check import _tasks, _trials
from fxvae.cli.flags import SizeFlags
from fxvae.cli.models.loading import locate
from fxvae.errors import FxvaeError
from fxvae.ir import row_sums


def test_npu_trials_cover_both_compilers_and_both_exchanges(saved):
    tasks = list(_tasks(locate(saved("ltx")), torch.bfloat16, SizeFlags((32, 32), None)))
    trials = [(t.direction, *x.values()) for t in tasks for x in _trials(t.direction, {}, "npu")]
    assert trials == [
        ("decode", "eager"),
        ("decode", "ascend_ge"),
        ("decode", "ascend_aclgraph"),
        ("encode", "ascend_ge"),
    ]
    assert tasks[-1].input.shape == (1, 3, 9, 32, 32)
    with mock.patch("fxvae.parallelize") as split:
        _Trials([torch.device("cpu")], 60).gathers()
    assert (
        split.call_args.kwargs.items()
        >= {"compiler": "ascend_ge", "exchange": "all_gather"}.items()
    )


@pytest.mark.exhaustive
def test_the_report_lists_each_trial(fxvae, saved):
    flags = "--size 32x32 --device cpu --compiler eager --exchange all_gather"
    report = fxvae(f"check -m {saved('tiny')} {flags}").stdout
    assert f"torch {torch.__version__}" in report
    assert report.count("| exact ") == 2


@pytest.mark.exhaustive
def test_a_failed_trial_is_reported_and_the_rest_still_run(saved):
    flags = "--size 32x32 -n 1 --compiler eager --exchange all_gather --compiler-option bad=1"
    result = CliRunner().invoke(main, shlex.split(f"check -m {saved('tiny')} {flags}"))
    assert result.exit_code == 1
    assert result.stdout.count("| FAILED ") == 2
    assert "takes no compiler_options" in result.stdout


def test_a_device_that_rounds_its_integers_fails_the_trial_of_the_hash():
    trials, by_ops = _Trials([torch.device("cpu")], 60), row_sums._by_ops
    trials.hash()
    ways = [by_ops, lambda x: (part.double().long() for part in by_ops(x))]
    with (
        mock.patch.object(row_sums, "_by_ops", lambda x: ways.pop()(x)),
        pytest.raises(FxvaeError, match="weight_cache"),
    ):
        trials.hash()


def test_torchrun_is_refused(refused, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "decode --check" in refused("check")
