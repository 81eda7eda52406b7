"""Reports show what the compiler does: algorithms, kernels, prepared weights, breaks and shards."""

import re

import pytest
import torch
from torch import nn

import fxvae
from tests.models.faulty import Faulty, blur, image
from tests.zoo import ZOO


def blocks():
    torch.manual_seed(0)
    layers = (each for _ in range(3) for each in (nn.Conv2d(16, 16, 3, padding=1), nn.SiLU()))
    return nn.Sequential(*layers).eval()


def broken(model):
    def function(x):
        x = model[:2](x)
        torch._dynamo.graph_break()
        return model[2:](x)

    return function


X = torch.randn(1, 16, 12, 8, generator=torch.Generator().manual_seed(0))


def test_equal_pieces_share_a_kernel_and_the_compiler_gets_prepared_weights():
    options = {"world_size": 2, "compiler": "inductor", "convolution": "direct"}
    plan, report = fxvae.explain(blocks(), X, **options), fxvae.diff(blocks(), X, **options)
    ((kernel, launches),) = plan.kernels.items()
    assert launches == 3
    assert f"{kernel} ×3" in str(plan)
    assert plan.table().count(kernel) == 3
    assert sum(node["prepared_weights"] for node in plan.to_dict()["nodes"]) == 3 * 16 * 16 * 9 * 4
    text = str(report.select(stages=("emitted", "compiled"), rank=1, fold=False))
    assert text.count(f"# {kernel}") == 3
    assert text.count("direct convolution; 9 KiB of prepared weights") == 3
    assert len(re.findall(r"\n\+ .*convolution\(\S+, prepared_\d", text)) == 3


def test_a_report_with_no_weights_names_the_kernels_of_a_cpu():
    vae, z = ZOO["sd"].build(), ZOO["sd"].latent(8, 8)
    real = fxvae.explain(vae.decode, z, world_size=2).kernels
    assert real
    planned = fxvae.explain(vae.to("meta").decode, z.to("meta"), world_size=2, hardware="cpu")
    assert list(planned.kernels.values()) == list(real.values())
    assert next(iter(planned.kernels)) == next(iter(real))


def test_the_totals_are_those_of_the_bands():
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), blocks(), nn.Conv2d(16, 1, 1))
    x = torch.empty(1, 1, 256, 64)
    options = {"world_size": 2, "compiler": "inductor", "shapes": "static", "convolution": "direct"}
    with pytest.raises(fxvae.MemoryLimitError) as refusal:
        fxvae.explain(model, x, memory_limit=1, **options)
    report = fxvae.diff(model, x, memory_limit=refusal.value.smallest, **options)
    (variant,) = report.to_dict()["variants"]
    assert max(variant["peak_memory"]) <= refusal.value.smallest
    assert "Bands: " in str(report)


@pytest.mark.parametrize("state", ["whole", "sharded"])
def test_breaks_have_a_cause_and_a_cost(state):
    function, is_sharded = broken(blocks()), state == "sharded"
    plan = fxvae.explain(function, X, world_size=2, state=state)
    (found,) = plan.graph_breaks
    assert "test_compiled.py" in found["cause"]
    assert found["bytes"] < X.nbytes / 2 if is_sharded else found["bytes"] >= X.nbytes / 2
    report = fxvae.diff(function, X, world_size=2, state=state, numeric=True)
    assert report.divergence is None
    for text in (f"{plan}\n{plan.table()}", str(report), report.to_html()):
        assert "Graph break, 1 time" in text
        assert ("Sharded between graphs: up to 1 tensor" in text) == is_sharded
    assert ("stays sharded" in plan.table()) == ("stays sharded" in str(report)) == is_sharded


def test_sharded_state_is_compared_with_whole():
    report = fxvae.diff(broken(blocks()), X, world_size=2, against={"state": "sharded"})
    whole, sharded = report.to_dict()["variants"]
    assert max(sharded["bytes_received"]) < max(whole["bytes_received"])


def test_overlapping_tiles_are_refused_as_another_graph():
    with pytest.raises(fxvae.OptionError, match="different graphs"):
        fxvae.diff(blocks(), X, world_size=2, against={"strategy": "overlap", "margin": 1})


def test_winograd_rounding_is_not_taken_for_a_wrong_rule():
    options = {"world_size": 2, "numeric": True, "convolution": "winograd"}
    # Few results round to another bfloat16, so a small picture may have none.
    x = torch.randn(1, 16, 64, 64, generator=torch.Generator().manual_seed(0))
    report = fxvae.diff(blocks().bfloat16(), x.bfloat16(), tolerance=0, **options)
    assert report.divergence is None
    fates = (node["fates"][0] for node in report.to_dict()["nodes"])
    errors = [fate["winograd_error"] for fate in fates if fate["algorithm"]]
    assert len(errors) == 3
    assert all(0 < error < 0.05 for error in errors)
    assert "Winograd rounds 3 convolutions differently" in str(report)
    assert fxvae.diff(Faulty(blur), image(23, 29), **options).divergence.node == "blur"


@pytest.mark.parametrize("exchange", ["all_to_all", "all_gather"])
def test_each_byte_has_a_sender_and_counts_once(exchange):
    case = ZOO["sd"]
    report = fxvae.diff(case.build().decode, case.latent(8, 8), world_size=4, exchange=exchange)
    data = report.to_dict()
    for fate in (node["fates"][0] for node in data["nodes"]):
        for rank, lines in enumerate(fate["code"]["planned"]):
            said = re.findall(r"B from ", str(lines))
            assert bool(said) == bool(fate["senders"][rank]) == (fate["bytes_received"][rank] > 0)
            assert fate["bytes_received"][rank] >= 0
