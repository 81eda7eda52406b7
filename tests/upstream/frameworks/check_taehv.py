"""TAEHV loops over its layers under a progress bar."""

import runpy

import pytest
import torch

import fxvae
from tests.splitting import relative_error
from tests.upstream.frameworks.common import repository, unbroken_bytes


@torch.no_grad()
@pytest.mark.parametrize("parallel", [True, False])
def test_its_progress_bar_costs_no_traffic(parallel):
    class Vae(runpy.run_path(str(repository("taehv") / "taehv.py"))["TAEHV"]):
        def decode(self, z):
            return self.decode_video(z, parallel)

    model, z = Vae(None), torch.randn(1, 2, 16, 12, 8)
    plan, unbroken = fxvae.explain(model.decode, z, world_size=3), unbroken_bytes(model, z, 3)
    print(f"{plan.graphs} graphs, {max(plan.bytes_received) / unbroken:.2f}× the bytes")
    assert max(plan.bytes_received) <= 2 * unbroken
    assert plan.work_share < 1.3
    actual = fxvae.simulate(model.decode, z, world_size=3, compiler="eager")
    assert relative_error(actual, model.decode(z)) < 1e-4
