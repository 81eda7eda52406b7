"""The diff of a long clip: each distinct chunk once, with the totals of the whole clip."""

import pytest
import torch

import fxvae
from tests.models.faulty import blur, defined, misdefined
from tests.models.looping import Looping, latents


def clip(frames):
    return torch.randn(1, 2, frames, 16, 12, generator=torch.Generator().manual_seed(0))


def by_frame(op):
    return Looping(lambda y, index: op(y[:, :, 0])[:, :, None])


@pytest.fixture(scope="module")
def replayed():
    return fxvae.diff(Looping().decode, latents(12), world_size=2)


def test_each_distinct_chunk_is_shown_once_with_its_count(replayed):
    data = replayed.to_dict()
    assert [each["runs"] for each in data["graphs"] if each["role"] == "chunk"] == [1, 11]
    assert [node["runs"] for node in data["nodes"] if node["op"] == "aten.convolution"] == [1, 11]
    longer = fxvae.diff(Looping().decode, latents(40), world_size=2).to_dict()
    assert len(longer["nodes"]) == len(data["nodes"])
    assert (data["inputs"], data["result"]) == ("f32[1,2,12,4,4]", "f32[1,2,12,4,4]")
    assert "replayed in 12 chunks. The 2 distinct ones are shown, and run 1×, 11×" in str(replayed)
    assert "×11\n" in str(replayed.select(fold=False))


def test_totals_are_those_of_explain():
    model, z = Looping(), latents(12)
    data = fxvae.diff(model.decode, z, world_size=2, against={"world_size": 4}).to_dict()
    for number, totals in enumerate(data["variants"]):
        plan = fxvae.explain(model.decode, z, world_size=totals["world_size"])
        for name in ("work", "bytes_received", "peak_memory"):
            assert tuple(totals[name]) == getattr(plan, name)
        for name in ("work", "bytes_received"):
            of_nodes = (node["runs"] * node["fates"][number][name][0] for node in data["nodes"])
            assert sum(of_nodes) == totals[name][0] > 0
        assert sum(each["collectives"] for each in totals["rewrites"].values()) == plan.collectives


@pytest.mark.parametrize("state", ["whole", "sharded"])
def test_against_a_plan_that_cannot_replay_both_are_traced_whole(state):
    against = {"shapes": "static"}
    report = fxvae.diff(Looping().decode, latents(6), world_size=2, state=state, against=against)
    assert {each["role"] for each in report.to_dict()["graphs"]} == {"graph"}
    assert str(report).count("traced whole, as for one of the two plans a replay needs") == 2


@pytest.mark.parametrize(("op", "is_wrong"), [(defined, False), (blur, True), (misdefined, True)])
def test_the_numeric_check_finds_a_wrong_rule_in_a_chunk(op, is_wrong):
    report = fxvae.diff(by_frame(op).decode, clip(9), world_size=2, numeric=True)
    assert "replayed in 9 chunks" in str(report)
    assert bool(report.divergence) == is_wrong
    if is_wrong:
        assert report.divergence.on_seam == (op is blur)
        assert any(node["fates"][0]["wrong"] for node in report.to_dict()["nodes"])


def test_the_numeric_check_compares_every_run_of_a_chunk():
    model, z = by_frame(blur), clip(9)
    model.conv.bias.data.zero_()
    z[:, :, :-1] = 0
    report = fxvae.diff(model.decode, z, world_size=2, numeric=True, against={"world_size": 3})
    assert report.divergence.op == "diff_test.blur"


@pytest.mark.browser
def test_the_page_says_how_often_a_chunk_runs(show, replayed):
    page = show(replayed.select(fold=False, rewrite="halo").to_html())
    assert "12 chunks" in page.inner_text("#subtitle")
    assert "run 1×, 11×" in page.inner_text("#summary")
    assert "runs 11×" in page.inner_text("#tree")
