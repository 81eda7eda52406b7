"""``fxvae bench`` on two GPUs. No kernel computes, so all results are zeros."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from fxvae.cli import main
from tests.smallest import SMALLEST


@pytest.mark.timeout(1800)
def test_every_contender_runs_to_its_end(tmp_path, log):
    # A narrow head in half precision would go to cuDNN's attention, which the stand-in lacks.
    config = SMALLEST["sd"].config | {"mid_block_add_attention": False}
    replace(SMALLEST["sd"], config=config).build().save_pretrained(tmp_path / "vae")
    flags = ["--model", tmp_path / "vae", "--size", "32x32", "--json", tmp_path / "a.json"]
    result = CliRunner().invoke(main, ["bench", "--devices", "2,5", *map(str, flags)])
    print(result.stdout)
    assert result.exit_code == 0
    found = json.loads((tmp_path / "a.json").read_text())
    assert found["dtype"] == "bfloat16"
    results = [row["result"] for row in found["rows"]]
    assert results == ["reference", "approximate", *["exact"] * 4]
    assert all(row["peak_memory"] > 0 for row in found["rows"])
    log.assert_matched()
