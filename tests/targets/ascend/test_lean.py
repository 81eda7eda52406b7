"""GE gets no node that changes nothing, and the vendor's fused norm where that is exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxvae.targets.ascend import dialects
from fxvae.targets.ascend.legalize import legalize
from tests.targets.ascend import reference  # noqa: F401
from tests.targets.ascend.lowering import lower, on_npu, trace
from tests.targets.ascend.models import lower_ranks, partitions, to_npu


def pieces(x):
    return [x.flatten()[start : start + 6].view(1, 2, 3) for start in (0, 6, 18)]


#: A function, and the most nodes of some kinds that GE may get for it.
CASES = {
    "neutral operands": (lambda x: (x.sin() / 1.0 + 0.0) * 1, {"RealDiv": 0, "Add": 0, "Muls": 0}),
    "a repeated slice": (lambda x: x[:, 1:].sin() + x[:, 1:].cos(), {"StridedSliceV2": 1}),
    "an expanded divisor": (lambda x: F.normalize(x, dim=1), {"BroadcastTo": 0}),
    "a buffer in pieces": (
        lambda x: torch.cat(pieces(x)),
        {"StridedSliceV2": 0, "SplitV": 1, "Reshape": 2},
    ),
    "casts of parts": (lambda x: torch.cat([x.float(), x.sin().float()], 1), {"Cast": 1}),
    "equal constants": (lambda x: x.sum(1) * x.sin().sum(1), {"Const": 1}),
    # These look like the above, and are not.
    "overlapping pieces": (lambda x: sum(x.flatten()[i : i + 4] for i in range(3)), {"SplitV": 0}),
    "a neutral operand that casts": (lambda x: (x > 0).int() / 1, {}),
    "an expansion that sets the shape": (lambda x: x[:1, :1] * x[:, :1].expand(2, 3, 4), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_is_lean_and_exact(name):
    (fn, most), x = CASES[name], torch.randn(2, 3, 4, dtype=torch.float64)
    legal = legalize(trace(fn, x), [x], dialects.ge())
    torch.testing.assert_close(legal.bind(legal.gm)(x)[0], fn(x), rtol=1e-12, atol=0)
    (fake,) = on_npu([x])
    with fake.fake_mode:
        gm = trace(fn, fake)
    types = lower(gm, [fake]).types
    assert {kind: types[kind] for kind in most if types[kind] > most[kind]} == {}


def test_results_share_no_memory_with_each_other_or_an_input():
    x = torch.randn(2, 3)
    gm = trace(lambda x: (x.clone(), x[1:] * 1, x.sin(), x.sin()), x)
    legal = legalize(gm, [x], dialects.ge())
    results = legal.bind(legal.gm)(x)
    assert len({each.untyped_storage().data_ptr() for each in (x, *results)}) == 5
    (fake,) = on_npu([x])
    (output,) = (n for n in lower(gm, [fake]).nodes.values() if n.type == "NetOutput")
    assert len(set(output.input)) == 4


@pytest.mark.parametrize("shape", [(2, 8, 6, 6), (2, 8, 3, 6, 6)])
def test_the_fused_norm_is_exact(shape):
    inputs = [torch.randn(each, dtype=torch.float64) for each in (shape, (8,), (8,))]
    gm = trace(lambda x, w, b: F.silu(F.group_norm(x, 4, w, b, 1e-3)), *inputs)
    legal = legalize(gm, on_npu(inputs, torch.float64), dialects.ge())
    assert "npu_group_norm_silu" in legal.gm.code
    torch.testing.assert_close(legal.gm(*inputs), gm(*inputs))


@pytest.mark.parametrize(("ranks", "fused"), [(1, 1), (2, 0)])
def test_a_norm_is_fused_only_where_no_cut_crosses_it(ranks, fused):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(4, 8), nn.SiLU(), nn.Conv2d(8, 4, 3))
    args = to_npu(model, torch.empty(1, 4, 12, 12))
    (graph,) = lower_ranks(partitions(model, args, ranks, {}), [0])
    assert graph.types["GroupNormSilu"] == fused
