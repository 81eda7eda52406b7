import pytest
import torch
import torch.nn.functional as F

import fxvae
from tests.splitting import check_rule, ramp, weight


def custom(name, schema, function):
    op = torch.library.custom_op(f"fxvae_tests::{name}", function, mutates_args=(), schema=schema)
    op.register_fake(lambda x, *_: torch.empty_like(x))
    return op


def _blur(x, radius):
    return F.avg_pool2d(F.pad(x, [radius] * 4, "replicate"), 2 * radius + 1, 1)


blur = custom("blur", "(Tensor x, int radius) -> Tensor", _blur)
scale = custom(
    "scale", "(Tensor x, Tensor w) -> Tensor", lambda x, w: F.normalize(x) * w[:, None, None]
)
norm = custom("norm", "(Tensor x) -> Tensor", lambda x: F.group_norm(x, 2))

fxvae.register_rule(blur)(lambda x, radius: fxvae.Local(halo={-2: radius, -1: radius}))
fxvae.register_rule("fxvae_tests::scale")(lambda x, w: fxvae.Local(whole=[1]))
fxvae.register_rule(torch.ops.fxvae_tests.norm)(lambda x: F.group_norm(x, 2))


def test_registered_ops_are_split(rng, grid):
    radius, w = rng.randint(1, 3), weight(4)
    outcome = check_rule(
        lambda x: norm(scale(blur(x.sin(), radius), w)), ramp(1, 4, 7, 4), grid=grid
    )
    assert (outcome.exchanges, outcome.stays_sharded) == (2, True)


def test_what_is_no_op_is_refused():
    with pytest.raises(fxvae.InputError, match="needs an op"):
        fxvae.register_rule(_blur)


def test_a_rule_that_returns_nothing_is_refused():
    op = custom("forgetful", "(Tensor x) -> Tensor", torch.sin)
    fxvae.register_rule(op)(lambda x: None)
    with pytest.raises(fxvae.InputError, match="must return"):
        fxvae.simulate(lambda x: op(x), ramp(1, 1, 4, 4), world_size=2)
