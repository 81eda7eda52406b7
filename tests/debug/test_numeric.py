"""The numeric check finds wrong rules, and raises no false alarm."""

import math

import pytest
import torch

import fxvae
from tests.models import faulty as models
from tests.models.faulty import Faulty, Net, image
from tests.zoo import ZOO


def check(fn, *args, grid=(2, 2), **keywords):
    return fxvae.diff(fn, *args, world_size=math.prod(grid), grid=grid, numeric=True, **keywords)


def compared(report):
    return [node for node in report.to_dict()["nodes"] if node["fates"][0]["error"] is not None]


def test_a_missing_halo_is_pinned_to_its_node_and_seams(faulty):
    found = faulty.divergence
    assert (found.node, found.op, found.module) == ("blur", "diff_test.blur", "suspect")
    assert found.source.startswith("faulty.py:")
    assert found.ranks == (0, 1, 2, 3, 4, 5)
    assert (found.on_seam, found.seams) == (True, ((12,), (10, 20)))
    assert "on a seam, within 1 of the cuts at row 12 and columns 10, 20" in str(faulty)
    # Later nodes go on from the original's values, so they are not blamed.
    assert [node["name"] for node in compared(faulty) if node["fates"][0]["wrong"]] == ["blur"]

    heat = torch.tensor(found.to_dict()["heat"]["errors"])
    seams = torch.zeros(23, 29, dtype=torch.bool)
    seams[11:13] = seams[:, 9:11] = seams[:, 19:21] = True
    assert torch.equal(heat > found.tolerance, seams)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_seam_at_fault_is_named(dtype):
    found = check(Faulty(models.blur_rows).to(dtype), image(20, 14).to(dtype)).divergence
    assert (found.on_seam, found.seams) == (True, ((10,), ()))
    row, column = divmod(found.rank, 2)
    assert found.rows == (range(8, 10), range(10, 12))[row]
    assert found.columns == (range(7), range(7, 14))[column]


def test_a_halo_that_is_too_narrow_is_found():
    found = check(Faulty(models.short_halo), image(21, 6), grid=(3, 1)).divergence
    assert (found.node, found.ranks, found.seams) == ("short_halo", (0, 1, 2), ((7, 14), ()))


def test_a_wrong_definition_of_an_op_is_found():
    found = check(Faulty(models.misdefined), image(8, 10)).divergence
    assert (found.module, found.op, found.on_seam) == ("suspect", "diff_test.misdefined", False)
    assert "even on one device" in str(found)


def test_correct_registered_rules_pass():
    assert check(lambda x: models.defined(models.with_halo(x)), image(9, 7)).divergence is None


def test_per_shard_statistics_are_not_blamed_on_a_seam():
    found = check(Faulty(models.centre), image(12, 12)).divergence
    assert (found.node, found.on_seam, found.seams) == ("centre", False, ((), ()))


def test_an_infinite_error_on_one_rank_is_found():
    x = image(8, 8)
    x[..., 4, 0] = 0
    x[..., 0, 4] = x[..., 4, 4] = x[..., 0, 0]
    report = check(models.Apply(models.over_first), x)
    assert (report.divergence.ranks, report.divergence.error) == ((2,), math.inf)
    assert report.to_dict()["variants"][0]["divergence"]["error"] is None


def test_a_large_tolerance_hides_an_error():
    assert check(Faulty(models.blur), image(8, 8), tolerance=10).divergence is None


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_built_in_rules_pass(dtype):
    report = check(Net().to(dtype), image(13, 17).to(dtype), grid=(3, 2))
    assert report.divergence is None
    ops = [node["op"] for node in compared(report)]
    assert (ops.count("aten.convolution"), ops[-1]) == (4, "output")
    assert "No divergence" in str(report)


def test_noise_cancellation_and_integers_raise_no_alarm():
    def awkward(x):
        x = models.double(x + torch.randn_like(x))
        rest = (x - x.mean()).sum()
        far = torch.nn.functional.group_norm(x + 3000, 2)
        return rest, far, x.argmax(1), x.log(), torch.rand(x.shape) > x

    report = check(awkward, image(9, 2), grid=(2, 3))
    assert report.divergence is None
    assert {"sum", "group_norm", "argmax", "log", "gt"} <= {
        node["op"].removeprefix("aten.") for node in compared(report)
    }


@pytest.mark.parametrize("output", ["first", "local"])
def test_other_output_options_and_split_dims_pass(output):
    def channels_last(x):
        return torch.nn.functional.max_pool2d(x.movedim(-1, 1), 2).movedim(1, -1)

    report = check(channels_last, image(10, 3), split_dims=(1, 2), output=output)
    assert (report.divergence, compared(report)[-1]["op"]) == (None, "output")


def test_an_input_changed_in_place_is_changed_once():
    x = image(6, 6)
    assert check(lambda x: models.defined(x.add_(1)), x).divergence is None
    assert torch.equal(x, image(6, 6) + 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("sd", marks=pytest.mark.exhaustive), "wan21"])
def test_real_architectures_pass(name):
    case = ZOO[name]
    report = check(case.build().decode, case.latent(7, 5, case.frames and 2))
    assert report.divergence is None
    nodes = report.to_dict()["nodes"]
    assert all(n["fates"][0]["error"] is not None for n in nodes if n["op"] == "aten.convolution")


def test_meta_tensors_and_unchecked_reports_are_refused(report):
    with pytest.raises(fxvae.InputError, match="meta device"):
        check(lambda x: x + 1, torch.empty(1, 1, 4, 4, device="meta"))
    with pytest.raises(fxvae.OptionError, match="numeric=True"):
        _ = report.divergence
