"""With the same seed, a split call draws the numbers that eager draws."""

import pytest
import torch
import torch.nn.functional as F

import fxvae
from tests.splitting import check_split, ramp, weight
from tests.targets.schedule.interpreter import interpreted


def into_views(x):
    x[..., ::2].normal_()
    x[:, :1].mT.uniform_()
    x[:, 1].exponential_()
    x[..., 1:3, :].bernoulli_(0.3)
    return x


def unread(x):
    torch.rand_like(x)
    x.clone().normal_()
    return x + torch.randn(x.shape, dtype=x.dtype)


def after_a_reshape(x):
    """The stride of the batch, which is never stepped along, decides the format of the ``cat``."""
    y = x[:1].flatten(2).mT.contiguous().mT.reshape(1, 3, 7, 6)
    return F.dropout(torch.cat([y, y[:, :, :2]], 2))


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.4) + F.dropout2d(x) + F.alpha_dropout(x, training=True),
    "dropout in place": lambda x: F.dropout(x, 0.4, inplace=True),
    "stochastic depth": lambda x: x * x.new_empty(2, 1, 1, 1).bernoulli_(0.5),
    "like": lambda x: torch.randn_like(x) + torch.rand_like(x.mT).mT + torch.randint_like(x, 9),
    "into views": into_views,
    "unread": unread,
    "after a reshape": after_a_reshape,
}
DRAWS_FROM_VALUES = {
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()) + x.clone().bernoulli_(x.sigmoid()),
    "normal": lambda x: torch.normal(x, x.abs()) + torch.poisson(x.abs().round()),
    "rrelu": lambda x: F.rrelu(x, training=True),
}


def check(middle, is_channels_last, grid, **options):
    w, x = weight(3, 3, 3, 3), ramp(2, 3, 7, 6)
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x

    def fn(x):
        return F.conv2d(middle(F.conv2d(x, w, padding=1)), w, padding=1)

    with interpreted():
        return check_split(fn, x, grid=grid, compiler="inductor", **options)


@pytest.mark.parametrize(("is_channels_last", "grid"), [(False, 1), (True, (2, 1))])
@pytest.mark.parametrize("name", DRAWS)
def test_noise_is_eagers_and_gathers_nothing(name, is_channels_last, grid):
    check(DRAWS[name], is_channels_last, grid)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("name", DRAWS_FROM_VALUES)
def test_noise_that_depends_on_values_is_eagers(name, is_channels_last):
    check(DRAWS_FROM_VALUES[name], is_channels_last, (1, 2), on_unsupported="gather")


@pytest.mark.parametrize(
    "how", ["default", "export", pytest.param("static", marks=pytest.mark.slow)]
)
def test_dropout_after_a_convolution_with_real_kernels(how, tmp_path):
    w, x = torch.ones(4, 4, 3, 3), torch.randn(1, 4, 8, 8)

    def fn(x):
        y = F.dropout(F.conv2d(x, w, padding=1), 0.5)
        y[..., ::2].normal_()
        return y

    def seeded(function):
        torch.manual_seed(1)
        return function(x), torch.rand(1)

    if how == "export":
        split = fxvae.load(fxvae.export(fn, [x], tmp_path / "artifact", world_size=1))
    else:
        split = torch.compile(
            fn, backend="vae_pp", options={"shapes": how} if how == "static" else {}
        )
    torch.testing.assert_close(seeded(split), seeded(fn))


def test_a_generator_of_the_callers_own_and_another_dtype():
    generator = torch.Generator()

    def fn(x):
        return x.clone().mT.normal_(1, 2, generator=generator).mT + torch.rand_like(
            x, dtype=torch.float32
        )

    def seeded(function):
        torch.manual_seed(1)
        generator.manual_seed(2)
        return function(x)

    x = ramp(1, 2, 6, 5)
    torch.testing.assert_close(seeded(lambda x: fxvae.simulate(fn, x, world_size=1)), seeded(fn))
