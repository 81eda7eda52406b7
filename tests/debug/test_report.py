"""What the diff says of each node, and its views."""

import json
import re

import pytest
import torch
from torch import nn

import fxvae
from tests.models.faulty import Block, Frames, Net, image


def find(report, module, op):
    (node,) = (n for n in report.to_dict()["nodes"] if (n["module"], n["op"]) == (module, op))
    return node


def changed_lines(report):
    return [line for line in str(report).splitlines() if re.match(r"[-+] \w+(: \S+)? = ", line)]


@pytest.mark.parametrize(
    ("module", "op", "rewrites"),
    [
        ("block.norm", "aten.group_norm", ["statistics"]),
        ("block", "aten.silu", ["tiled"]),
        ("block.conv", "aten.convolution", ["halo exchange"]),
        ("edge", "aten.pad", ["boundary pad"]),
        ("down", "aten.convolution", ["channel-split all-to-all"]),
        ("", "aten.scaled_dot_product_attention", ["all-gather KV"]),
        ("up.0", "aten.upsample_nearest2d", ["algebraic"]),
        ("up.1", "aten.convolution", ["algebraic", "slice-and-trim"]),
    ],
)
def test_each_node_names_its_rewrite_and_why(report, module, op, rewrites):
    node = find(report, module, op)
    (outcome,) = node["fates"]
    assert outcome["rewrites"] == rewrites
    assert len(outcome["reasons"]) == len(set(rewrites) - {"tiled"})
    assert re.fullmatch(r"\w+\.py:\d+", node["source"])


def test_a_halo_exchange_reports_its_bytes_code_and_halos(plain):
    node = find(plain, "block.conv", "aten.convolution")
    (outcome,) = node["fates"]
    assert node["shapes"] == [[1, 4, 20, 28]]
    assert outcome["layouts"] == ["rows cut dim 2 at 0|10|20, columns cut dim 3 at 0|14|28"]
    # A row of 14, a column of 10 and a corner, in 4 channels of 4 bytes.
    assert outcome["bytes_received"] == [400] * 4
    assert outcome["code"]["captured"] == [
        ["convolution: f32[1,4,20,28] = convolution(mul, weight, bias, padding=[1, 1])"]
    ]
    assert outcome["code"]["planned"][3] == [
        "t1: f32[1,4,12,16] = fetch(mul[:, :, 9:21, 13:29], fill=0)  # all_to_all: 400 B from all",
        "convolution: f32[1,4,10,14] = convolution(t1, weight, bias)",
    ]
    assert all(sum("all_to_all_single(" in x for x in c) == 1 for c in outcome["code"]["emitted"])
    assert plain.to_dict()["pictures"][outcome["picture"]]["halos"][3] == [
        {"from": 0, "box": [9, 10, 13, 14]},
        {"from": 1, "box": [9, 10, 14, 28]},
        {"from": 2, "box": [10, 20, 13, 14]},
    ]


def test_a_prefetched_halo_still_counts_for_its_convolution(report, plain):
    merged, alone = (find(r, "block.conv", "aten.convolution")["fates"][0] for r in (report, plain))
    assert merged["bytes_received"] == alone["bytes_received"]
    assert "came with the collective before" in merged["reasons"][0]
    assert len(report.to_dict()["pictures"][merged["picture"]]["halos"][3]) == 3


def test_tokens_are_drawn_as_the_pixels_that_they_were(report):
    (outcome,) = find(report, "", "aten.scaled_dot_product_attention")["fates"]
    drawn = report.to_dict()["pictures"][outcome["picture"]]
    assert drawn["tiles"] == [[0, 5, 0, 7], [0, 5, 7, 14], [5, 10, 0, 7], [5, 10, 7, 14]]
    assert [halo["box"] for halo in drawn["halos"][0]] == drawn["tiles"][1:]


def test_totals_are_those_of_explain(report):
    with torch.device("meta"):
        plan = fxvae.explain(Net(), torch.empty(1, 4, 20, 28), world_size=4, grid=(2, 2))
    (totals,) = report.to_dict()["variants"]
    for name in ("work", "bytes_received", "peak_memory", "grid"):
        assert tuple(totals[name]) == getattr(plan, name)
    assert sum(each["collectives"] for each in totals["rewrites"].values()) == plan.collectives


def test_unchanged_runs_fold(plain):
    assert "⋯ 2 unchanged nodes: silu, mul" in str(plain)
    assert "= silu(" not in str(plain)
    assert "+ silu: f32[1,4,10,14] = silu(group_norm)" in str(plain.select(fold=False))


def test_repeated_frames_fold():
    report = fxvae.diff(Frames(), image(5, 8, 8), world_size=2)
    convolutions = [n for n in report.to_dict()["nodes"] if n["op"] == "aten.convolution"]
    assert [node["call"] for node in convolutions] == [1, 2, 3, 4, 5]
    assert [node["repeats"] for node in convolutions] == [None, *[convolutions[0]["index"]] * 4]
    assert re.findall(r"^block\.conv .*?(×5)?$", str(report), re.M) == ["×5"]
    assert len(re.findall(r"^block\.conv ", str(report.select(fold=False)), re.M)) == 5


@pytest.mark.parametrize(
    ("selection", "modules"),
    [
        ({"module": "block"}, {"block", "block.norm", "block.conv"}),
        ({"module": "conv"}, {"block.conv"}),
        ({"module": "up.*"}, {"up.0", "up.1"}),
        ({"rewrite": "halo"}, {"block.conv", "edge"}),
        ({"rewrite": "channel_split"}, {"down"}),
        ({"rewrite": "halo", "module": "up"}, set()),
    ],
)
def test_filters_select_by_module_and_rewrite(report, selection, modules):
    view = report.select(**selection)
    assert {node["module"] for node in view.to_dict()["nodes"]} == modules
    assert set(re.findall(r"^(\S+)  \w+\.py", str(view), re.M)) == modules - {"block"}


def test_comparing_two_stages(report):
    view = report.select(stages=("captured", "simplified"))
    assert set(re.findall(r"^(\S+)  \w+\.py", str(view), re.M)) == {"up.0", "up.1"}
    assert "transposed=True" in changed_lines(view)[-1]
    assert "wait_tensor(" in str(report.select(stages=("planned", "emitted")))


def test_comparing_two_ranks(plain):
    before, after = changed_lines(plain.select(rank=(0, 3), module="block.conv"))
    assert before.startswith("- t1: f32[1,4,12,16] = fetch(mul[:, :, -1:11, -1:15]")
    assert after.startswith("+ t1: f32[1,4,12,16] = fetch(mul[:, :, 9:21, 13:29]")


def test_comparing_two_sets_of_options(two_plans):
    changed = set(re.findall(r"^(\S+)  \w+\.py", str(two_plans), re.M))
    assert changed == {"block.norm", "block.conv", "down", "up.0", "up.1"}
    split, halo = find(two_plans, "down", "aten.convolution")["fates"]
    assert split["rewrites"] == ["channel-split all-to-all"]
    assert halo["rewrites"] == ["halo exchange"]
    assert sum(halo["bytes_received"]) < sum(split["bytes_received"])
    assert "strided_conv='halo', optimize=False" in str(two_plans)


def test_comparing_two_world_sizes():
    report = fxvae.diff(Block(), image(8, 8), world_size=1, against={"world_size": 3})
    one, three = find(report, "conv", "aten.convolution")["fates"]
    assert (len(one["code"]["emitted"]), len(three["code"]["emitted"])) == (1, 3)
    assert "Rank 2 receives" in str(report.select(rank=(0, 2)))


def test_fallback_tuples_and_graph_breaks():
    conv = nn.Conv2d(4, 4, 3)

    def broken(x):
        values, indices = conv(x).sort(dim=-2)
        torch._dynamo.graph_break()
        return conv(values), indices

    report = fxvae.diff(broken, image(12, 8), world_size=2, numeric=True)
    nodes = report.to_dict()["nodes"]
    assert [n["graph"] for n in nodes if n["name"] == "convolution"] == [0, 1]
    assert [n["fates"][0]["rewrites"] for n in nodes if n["op"] == "aten.sort"] == [["fallback"]]
    assert "Warning: Cannot split aten.sort" in str(report)
    assert report.divergence is None


def test_colour_only_on_request(report):
    assert "\x1b[" not in str(report)
    assert "\x1b[32m+ " in report.to_text(color=True)


def test_json_is_strict(faulty):
    assert json.loads(faulty.to_json(), parse_constant=pytest.fail)["format"] == 1


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"rank": 4}, "no rank 4: they run from 0 to 3"),
        ({"rank": (0, 1, 2)}, "one, or two"),
        ({"stages": ("captured", "emited")}, "Did you mean 'emitted'"),
        ({"module": "blok"}, "Did you mean 'block'"),
        ({"rewrite": "all"}, "does not name one rewrite"),
    ],
)
def test_a_bad_selection_is_refused(report, selection, message):
    with pytest.raises(fxvae.OptionError, match=message):
        report.select(**selection)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"against": {"optimise": False}}, "Did you mean 'optimize'"),
        ({"against": "halo"}, "must be a dict"),
        ({"tolerance": 0.1}, "numeric check"),
        ({"tolerance": -1, "numeric": True}, "0 or more"),
    ],
)
def test_bad_keywords_are_refused_before_the_call(keywords, message):
    with pytest.raises(fxvae.OptionError, match=message):
        fxvae.diff(pytest.fail, world_size=2, **keywords)
