import torch
import torch.nn.functional as F

from tests.splitting import check_rule, ramp, weight


def test_pointwise_ops_keep_their_shards(grid):
    channels, position, slope = weight(4, 1, 1), weight(7, 5), weight(4)
    activations = F.gelu, F.silu, F.mish, F.softplus, F.hardswish, F.elu, F.relu6, F.logsigmoid

    def fn(x):
        x = torch.where(x > 0, x * channels, 1 - position).clamp(-2, 2).masked_fill(x < -2, 0)
        x[x > 1.5] = 0.5
        x = sum(f(x) for f in (*activations, F.leaky_relu, F.hardsigmoid, F.selu, F.softsign))
        x = F.glu(F.prelu(x, slope), 1).cumsum(1).sort(1).values
        return x.unfold(1, 2, 1) + 1, x.float() // 2, (-1) ** x.long()

    outcome = check_rule(fn, ramp(1, 4, 7, 5), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)


def test_operands_that_are_sharded_differently_take_one_exchange(grid):
    outcome = check_rule(lambda x: x.sin() + x.cos().mT, ramp(1, 2, 7, 7), grid=grid)
    assert outcome.exchanges == 1


def test_noise_is_drawn_as_one_device_would(grid):
    def fn(x):
        x = x.sin().contiguous(memory_format=torch.channels_last)
        return x + torch.randn_like(x) * torch.rand(7, 5) + torch.empty_like(x).normal_()

    outcome = check_rule(fn, ramp(1, 4, 7, 5), grid=grid)
    assert (outcome.exchanges, outcome.stays_sharded) == (0, True)
