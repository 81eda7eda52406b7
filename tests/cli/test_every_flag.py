"""Each command in each dtype, for an image and a video model, encoding and decoding."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.zoo import ZOO

pytestmark = pytest.mark.slow

#: Each command traces the model again, so these have each kind of layer as few times as possible.
SHALLOW = {
    "sd": {
        "block_out_channels": (8, 16),
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    },
    "wan21": {"dim_mult": [1, 1, 1], "num_res_blocks": 0},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("direction", ["decode", "encode"])
@pytest.mark.parametrize(("model", "frames"), [("sd", ""), ("wan21", "--frames 5")])
def test_commands(fxvae, model, frames, direction, dtype):
    replace(ZOO[model], config=ZOO[model].config | SHALLOW[model]).build().save_pretrained("vae")
    size = f"--size 32x48 {frames}"
    common = f"--model ./vae --dtype {dtype} {size}"
    inspecting = common + " --encode" * (direction == "encode")

    fxvae(f"plan {inspecting} --ranks 3 --nodes --json plan.json")
    plan = json.loads(Path("plan.json").read_text())
    assert plan["work_share"] < 2
    checked = fxvae(f"diff {inspecting} --ranks 2 --numeric --html a.html --json a.json")
    assert "No divergence" in checked.stdout
    assert Path("a.html").stat().st_size

    fxvae(f"{direction} {common} --compiler eager --check -o direct.pt")
    fxvae(f"export {inspecting} --ranks 1 -o artifact")
    fxvae(f"{direction} --model artifact {size} -o exported.pt")
    torch.testing.assert_close(torch.load("exported.pt"), torch.load("direct.pt"))
