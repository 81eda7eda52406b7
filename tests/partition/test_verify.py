"""A wrong rule fails the static check, which names its node."""

from dataclasses import replace

import pytest
import torch

import fxvae
from fxvae.geometry.layout import DimSharding
from fxvae.partition.registry import rule


@torch.library.custom_op("fxvae_tests::misruled", mutates_args=())
def misruled(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


misruled.register_fake(lambda x: torch.empty_like(x))


def forgets_to_trim(op):
    wide = op.input.layout.each_dim(lambda dim, own: own.span(0, op.shape[dim]))
    return op.run(op.input.layout, x=op.fetch(op.input, wide))


def reads_past_the_edge(op):
    shifted = op.input.layout.each_dim(lambda dim, own: own.shifted(dim == 2))
    return op.run(op.input.layout, x=op.fetch(op.input, shifted))


def leaves_a_gap(op):
    layout = replace(op.input.layout, shardings=(DimSharding(2, (1, 4, 8)), None))
    return op.run(layout, x=op.fetch(op.input, layout))


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (forgets_to_trim, "would make"),
        (reads_past_the_edge, "outside"),
        (leaves_a_gap, "not valid"),
    ],
)
def test_a_wrong_rule_is_caught(wrong, fault):
    rule("fxvae_tests::misruled")(wrong)
    with pytest.raises(fxvae.PlanError, match=f"fxvae_tests.misruled.*{fault}"):
        fxvae.explain(lambda x: misruled(x), torch.ones(1, 1, 8, 4), world_size=2, grid=(2, 1))
