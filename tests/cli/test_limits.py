"""What the commands refuse, so as not to run for hours or to destroy their input."""

import stat
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fxvae.cli import console, limits

ALLOCATING = ["decode -o a.mp4", "encode -o a.pt", "export -o a", "diff --numeric"]
TOO_MUCH = ["--frames 100000001", "--size 8x8000000", "--ranks 100000", "--grid 1000x1000"]
TOO_LARGE = ["--size 800000x800000", "--size 8192x8192 --frames 10001"]


@pytest.mark.parametrize(
    ("command", "flags"),
    [*product(["plan", "diff", *ALLOCATING], TOO_MUCH), *product(ALLOCATING, TOO_LARGE)],
)
def test_sizes_past_a_limit_are_refused(refused, command, flags):
    assert "past the limit of" in refused(f"{command} --model wan2.1 {flags}")


def test_files_and_comparisons_have_the_same_limits(refused, saved):
    assert "past the limit" in refused("diff --model sd --against ranks=100000")
    Image.new("L", (limits.SIDE + 1, 1)).save("wide.png")
    assert "past the limit" in refused(f"encode wide.png --model {saved('sd')} -o a.pt")
    torch.save(torch.zeros(1, 16, limits.FRAMES // 2, 1, 1), "long.pt")
    assert "long.pt: " in refused("decode long.pt --model wan2.1 -o a.mp4")


def test_the_manual_states_the_limits():
    manual = (Path(__file__).parents[2] / "docs/reference.md").read_text("utf-8")
    for limit in (limits.SIDE, limits.PLANNED_SIDE, limits.FRAMES, limits.PIXELS, limits.RANKS):
        assert f"{limit:,}" in manual


def test_running_out_of_memory_has_a_remedy():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert "Use a smaller --size" in console.describe(failure.value)


def test_no_output_replaces_an_input(refused, saved):
    model = saved("sd")
    np.save("z.npy", np.zeros((1, 4, 4, 4)))
    Path("link.npy").symlink_to("z.npy")
    for line in (
        "decode z.npy -o ./z.npy",
        "decode z.npy -o link.npy",
        "encode z.npy -o z.npy",
        f"encode -o {model}/diffusion_pytorch_model.safetensors",
        f"plan --json {model}/config.json",
        f"diff --json {model}/config.json",
    ):
        assert "this command reads it" in refused(f"{line} --model {model}")


def test_a_file_that_is_replaced_keeps_its_mode(fxvae, saved):
    (path := Path("plan.json")).touch(0o600)
    fxvae(f"plan --model {saved('sd')} --size 32x32 --json plan.json")
    assert path.stat().st_size
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
