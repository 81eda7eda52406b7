"""Every model of the zoo converts to GE."""

import functools

import pytest
import torch

import fxvae
from tests.targets.ascend import reference  # noqa: F401
from tests.targets.ascend.models import lower_distinct_calls, on_cpu, partitions, to_npu, zoo_call
from tests.targets.ascend.test_exact import legalised, relative_error
from tests.targets.ascend.test_models import ON_EVERY_RANK
from tests.zoo import ZOO

#: CI takes each decoder but these, which test_models.py lowers on all ranks.
LOWERED = " ".join(ON_EVERY_RANK).split()


def marks_of(name, direction):
    return [] if direction == "decode" and name not in LOWERED else [pytest.mark.exhaustive]


CALLS = [
    pytest.param(name, direction, marks=marks_of(name, direction))
    for name, case in ZOO.items()
    for direction in ("decode", "encode")[: 1 + case.has_encoder]
]


@pytest.mark.parametrize(("name", "direction"), CALLS)
def test_an_interior_rank_lowers(name, direction):
    # This decoder's scheduler reads values between graphs, and a fake tensor has none.
    real = (name, direction) == ("consistency", "decode")
    place = on_cpu if real else functools.partial(to_npu, dtype=torch.bfloat16)
    # A second frame reads the caches, as a third does. These two models need all of theirs.
    frames = 2 if ZOO[name].frames == 3 and name not in ("allegro", "ltx2_diffusion") else None
    fn, args = zoo_call(name, direction, (12, 12), place, frames)
    planned = partitions(fn, args, 9, {"grid": (3, 3)})
    graphs = [lower_distinct_calls(each, inputs, rank=4) for each, inputs in planned]
    assert any(graph.collectives() for graph in graphs)
    assert max(value.dim() for graph in graphs for value in graph.values) <= 8, "CANN's limit"


# The models with the rarest ops.
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["cogvideox", "cosmos", "dc", "h3image", "hunyuanvideo", "ltx2_diffusion", "vq"]
)
def test_legal_decoder_is_exact(name):
    fn, args = zoo_call(name, "decode", (8, 8), on_cpu)
    with torch.no_grad():
        torch.manual_seed(0)
        expected = fn(*args)
    torch.manual_seed(0)
    result = fxvae.simulate(fn, *args, world_size=2, compiler=legalised)
    assert relative_error(result, expected) < 1e-4
