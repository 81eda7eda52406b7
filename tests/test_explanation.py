import json

import pytest
import torch

import fxvae
from fxvae.cli.models.presets import PRESETS
from tests.zoo import ZOO


def test_a_plan_reads_the_same_on_real_and_meta_tensors():
    case = ZOO["sd"]
    vae, z = case.build(), case.latent(8, 6)
    real = fxvae.explain(vae.decode, z, world_size=2)
    meta = fxvae.explain(vae.to("meta").decode, z.to("meta"), world_size=2)
    assert real.to_dict()["work"] == meta.to_dict()["work"]
    assert real.rewrites.keys() >= {
        "halo exchange",
        "statistics",
        "all-gather KV",
        "slice-and-trim",
    }
    assert "2 ranks on a 2×1 grid" in str(meta)
    assert "decoder.up_blocks.0.resnets.1.conv2" in meta.table()
    assert json.loads(json.dumps(meta.to_dict()))["collectives"] == real.collectives


def test_a_short_golden_plan():
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Conv2d(2, 2, 3, padding=1))
    options = {"world_size": 2, "grid": (2, 1), "compiler": "eager"}  # So it names no kernel.
    table = fxvae.explain(model, torch.ones(1, 2, 7, 4), **options).table()
    assert [" ".join(line.split()) for line in table.splitlines()[1:]] == [
        "relu 0 1×2×7×4 rows cut dim 2 at 0|4|7 tiled",
        "convolution 1 1×2×7×4 rows cut dim 2 at 0|4|7 halo exchange 32 B "
        "its window reaches across the cuts, where it spans 3",
        'output 1×2×7×4 rows cut dim 2 at 0|4|7 output 160 B output="all"',
    ]


def test_full_size_sd_is_even_on_eight_ranks():
    z = torch.empty(1, 4, 256, 256, device="meta")
    plan = fxvae.explain(PRESETS["sd"].empty().decode, z, world_size=8)
    nodes = plan.to_dict()["nodes"][:-1]
    allowed = ("aten.convolution", "aten.group_norm", "aten.scaled_dot_product_attention")
    assert plan.work_share <= 1.05
    assert all(len(node["collectives"]) <= (node["op"] in allowed) for node in nodes)


def test_a_function_with_no_graph_is_an_error():
    with pytest.raises(fxvae.CaptureError, match="no graph"):
        fxvae.explain(lambda x: x, torch.ones(1), world_size=2)
