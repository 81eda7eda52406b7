"""Models lower to GE in half precision, with exactly the collectives of their plans."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

from fxvae.cli.models import conventions
from fxvae.cli.models.loading import locate
from fxvae.driver.compile import compile_rank, graph_for_target
from fxvae.driver.fit import fit_graph
from fxvae.driver.plan import lower_rank
from fxvae.ir.metadata import type_of
from fxvae.lower.emit import emit
from fxvae.lower.prologue import Prologue, recipe_sizes
from fxvae.targets.ascend import compile_ge
from tests.models.layers import Causal, residual
from tests.targets.ascend.lowering import ge_graphs
from tests.targets.ascend.models import collectives_of, lower_ranks, partitions, to_npu, zoo_call
from tests.targets.ascend.standin import as_rank

STRICT = {"on_unsupported": "error"}
#: Models, with their latent frames.
ON_EVERY_RANK = {
    "wan21": 2,  # The second latent frame reads the cache, as do all later ones.
    "wan22": 2,
    "hunyuanvideo": 3,
    "cogvideox": 3,
    "sd flux2": None,  # Together, so that a graph which they share is lowered once.
    "qwenimage": 1,
    "ltx2": 3,
}


@pytest.mark.parametrize("direction", ["decode", "encode"])
@pytest.mark.parametrize(("names", "frames"), ON_EVERY_RANK.items())
def test_every_rank_lowers(names, frames, direction):
    ways = "channel_split", "halo"
    variants = [{"grid": (2, 2), "strided_conv": way, **STRICT} for way in ways]
    calls = (zoo_call(name, direction, (7, 8), to_npu, frames) for name in names.split())
    planned = [each for call in calls for each in partitions(*call, 4, *variants)]
    graphs = lower_ranks(planned, range(4))
    assert len(graphs) >= 4
    assert all(graph.types["HcomAllToAllV"] for graph in graphs)


@pytest.mark.parametrize(
    ("preset", "latents"),
    [("flux", (1, 16, 128, 128)), ("wan2.1", (1, 16, 3, 90, 160))],
    ids=["flux 1024x1024", "wan2.1 1280x720x9"],
)
def test_an_interior_rank_lowers_at_full_size(preset, latents):
    vae = locate(preset).skeleton(torch.float32)
    args = to_npu(vae, torch.empty(latents, device="meta"), dtype=torch.bfloat16)
    planned = partitions(conventions.decoder(vae), args, 8, {"grid": (2, 4), **STRICT})
    (graph,) = lower_ranks(planned, [1])
    assert graph.types["FusedInferAttentionScore"] > 0
    assert not graph.types["SoftmaxV2"]
    assert preset != "flux" or graph.types.total() <= 9431 // 2


def test_bodies_lower_once_each():
    args = to_npu(model := Causal(8), torch.empty(1, 2, 5, 48, 24))
    planned, inputs = partitions(model.decode, args, 2, {"grid": (1, 2), **STRICT})[0]
    with as_rank(0, 2) as group, ge_graphs() as graphs:
        compile_rank(planned, lower_rank(planned, 0, group, torch.device("cpu")), inputs)
    lowered = [str(each) for graph in graphs for each in graph.collectives()]
    expected = list(map(str, collectives_of(planned.plan, 0)))
    assert len(graphs) > 3
    assert 0 < len(lowered) < len(expected)
    assert set(lowered) == set(expected)


def test_the_steps_of_bands_lower():
    args = to_npu(model := residual(8), torch.empty(1, 2, 16, 8))
    planned, _ = partitions(model, args, 2, {"memory_limit": "min", **STRICT})[0]
    with_host_constants = partial(lower_rank, device=torch.device("cpu"))
    with mock.patch("fxvae.driver.compile.lower_rank", with_host_constants):
        steps = {id(each): each for each in fit_graph(planned).script.plans}.values()
    assert {step.decisions.target.name for step in steps} == {"eager"}  # They are small.
    with as_rank(0, 2) as group, ge_graphs() as graphs:
        for step in steps:
            module = lower_rank(step, 0, group, torch.device("cpu"))
            with args[0].fake_mode:
                inputs = [type_of(x).empty() for x in module.graph.find_nodes(op="placeholder")]
            compile_ge(module, inputs, {})
    assert len(graphs) == len(steps) > 3


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_winograd_forms_lower_when_they_are_asked_for(dims, dtype):
    layer = getattr(torch.nn, f"Conv{dims}d")(16, 16, 3, padding=1)
    args = to_npu(layer, torch.empty(1, 16, *(5, 13, 9)[-dims:]), dtype=dtype)
    variants = ({"grid": (2, 1), "convolution": each} for each in ("auto", "winograd"))
    (auto, _), (asked, inputs) = partitions(layer, args, 2, *variants)
    assert not auto.decisions.winograd_layers
    assert asked.decisions.winograd_layers
    with as_rank(0, 2) as group, ge_graphs() as graphs:
        compile_rank(asked, lower_rank(asked, 0, group, torch.device("cpu")), inputs)
    assert sum(graph.types[f"Conv{dims}D"] for graph in graphs) == 1


def test_a_warm_call_of_ge_folds_no_weights():
    def folded(**options):
        call = zoo_call("wan21", "decode", (4, 4), to_npu, 1)
        ((planned, _),) = partitions(*call, 2, options | STRICT)
        module, prepared = graph_for_target(planned, 0)
        first = len(module.graph.find_nodes(op="placeholder")) - len(prepared)
        weights = [*planned.captured.weights, *range(first, first + len(prepared))]
        left = Prologue(module.graph, dict(module.named_buffers()), weights, False).recipes
        return sum(recipe_sizes(left).values())

    assert folded(weight_cache="off") > 0
    assert folded() == 0


def test_exchanges_by_all_gather_alone():
    options = {"grid": (2, 2), "exchange": "all_gather", **STRICT}
    planned = partitions(*zoo_call("sd", "encode", (7, 9), to_npu), 4, options)
    (graph,) = lower_ranks(planned, [2])
    assert {kind for kind, _, _ in graph.collectives()} == {"all_gather"}


def test_a_rank_that_owns_nothing_joins_every_collective():
    options = {"grid": (4, 1), "output": "first", **STRICT}
    planned = partitions(*zoo_call("qwenimage", "decode", (1, 3), to_npu), 4, options)
    assert all(graph.collectives() for graph in lower_ranks(planned, [0, 3]))


def test_aclgraph_takes_npu_tensors():
    seen = []
    watch = {"post_grad_custom_post_pass": lambda gm, *_: seen.extend(gm.graph.nodes)}
    options = {"grid": (2, 2), "compiler": "ascend_aclgraph", "compiler_options": watch}
    ((planned, inputs),) = partitions(*zoo_call("qwenimage", "decode", (7, 9), to_npu), 4, options)
    with as_rank(1, 4) as group:
        compile_rank(planned, emit(planned.plan, 1, group, torch.device("cpu")), inputs)
    ops = Counter(str(node.target) for node in seen)
    assert ops["npu.npu_fused_infer_attention_score.default"] == 1
    assert ops["_c10d_functional.wait_tensor.default"] == len(planned.plan.collectives)
