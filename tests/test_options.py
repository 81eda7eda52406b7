import pytest
import torch
import torch.nn.functional as F

import fxvae
from fxvae.options import Options
from tests.splitting import GRIDS, check_split, ramp, run_split, weight


def smooth(x):
    return F.avg_pool2d(x.sin(), 3, 1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gird": (1, 1)}, "Did you mean 'grid'"),
        ({"strided_conv": "hallo"}, "Did you mean 'halo'"),
        ({"compiler": "Inductor"}, "Did you mean 'inductor'"),
        ({"grid": (2, 2)}, "needs 4 ranks, but the group has 1"),
        ({"grid": "2x2"}, "two positive integers"),
        ({"grid": (1, 0)}, "two positive integers"),
        ({"grid": (1.0, 1)}, "two positive integers"),
        ({"optimize": "no"}, "True or False"),
        ({"timeout": -1}, "positive number"),
        ({"split_dims": (1, 1)}, "two different"),
        ({"group": [0]}, "ProcessGroup"),
        ({"compiler": "inductor", "compiler_options": {"max_autotun": 1}}, "'max_autotune'"),
        ({"compiler_options": {"freezing": True}}, "weights of the first"),
        ({"compiler_options": {"frozen_parameter": True}}, "weights of the first"),
        ({"compiler_options": {"experimental_config.frozen_parameter": 1}}, "weights of the first"),
        ({"compiler_options": {"experimental_config": {"frozen_parameter": True}}}, "'frozen_par"),
    ],
)
def test_a_bad_option_reaches_the_caller_as_itself(options, message):
    with pytest.raises(fxvae.OptionError, match=message):
        torch.compile(smooth, backend="vae_pp", options=options)(ramp(1, 1, 4, 4))


def test_freezing_may_be_turned_off():
    settings = {"freezing": False, "experimental_config": {"frozen_parameter": False}}
    assert Options.parse({"compiler_options": settings}).compiler_options == settings


def test_a_bad_option_raises_before_anything_is_traced():
    def never(x):
        raise AssertionError

    with pytest.raises(fxvae.OptionError, match="one of"):
        fxvae.explain(never, None, world_size=4, grid=[3, 1])
    with pytest.raises(fxvae.OptionError, match="world_size"):
        fxvae.simulate(never, None, world_size=0)


@pytest.mark.parametrize("grid", GRIDS[2::2])
def test_exchanges_can_be_gathers_alone(grid):
    w = weight(4, 2, 3, 3)
    outcome = check_split(
        lambda x: F.conv2d(smooth(x), w, stride=2),
        ramp(1, 2, 13, 11),
        grid=grid,
        exchange="all_gather",
    )
    kinds = {kind for node in outcome.nodes("") for kind in node["collectives"]}
    assert kinds == {"all_gather"}


def test_output_on_the_first_rank_or_in_shards():
    x = ramp(1, 2, 7, 5)
    (first,), (local,) = (
        run_split(smooth, x, grid=(2, 1), output=output).returned for output in ("first", "local")
    )
    torch.testing.assert_close(first[0][0], smooth(x))
    assert first[1][0].numel() == 0
    torch.testing.assert_close(torch.cat([shard for (shard,) in local], 2), smooth(x))


def test_shards_cannot_cross_a_graph_break():
    def halves(x):
        for _ in range(2):  # A break in a loop makes Dynamo compile each callee on its own.
            x = smooth(x)
            torch._dynamo.graph_break()
        return x

    with pytest.raises(fxvae.OptionError, match="needs an unbroken graph"):
        fxvae.simulate(halves, ramp(1, 1, 8, 4), world_size=2, output="local")


def test_other_dims_can_be_sharded():
    w, scale = weight(3, 3, 3, 3), torch.randn(3, dtype=torch.float64)
    nhwc = check_split(
        lambda x, s: F.conv2d((x * s).permute(0, 3, 1, 2), w, padding=1),
        *(ramp(1, 8, 6, 3), scale),
        grid=(2, 2),
        split_dims=(1, 2),
    )
    tokens = check_split(lambda x: x @ w[0, 0], ramp(1, 9, 3), grid=3, split_dims=(1,))
    assert nhwc.plan.work_share == tokens.plan.work_share == 1
