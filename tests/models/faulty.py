"""Small models for the diff, and ops whose rules are wrong on purpose."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxvae


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return x + self.conv(F.silu(self.norm(x)) * 2)


class Net(nn.Module):
    """One node for each rewrite."""

    def __init__(self):
        super().__init__()
        self.block = Block()
        self.edge = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        self.down = nn.Conv2d(4, 4, 3, stride=2, padding=1)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 3, 3, padding=1))

    def forward(self, x):
        x = self.down(self.edge(self.block(x)))
        tokens = x.flatten(2).transpose(1, 2)[:, None]
        tokens = F.scaled_dot_product_attention(tokens, tokens, tokens)
        return self.up(tokens[:, 0].transpose(1, 2).reshape(x.shape))


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return torch.stack([self.block(frame) for frame in x.unbind(2)], 2)


def _op(name, function, rule=lambda x: fxvae.Local()):
    """An op that keeps its input's shape. Its default rule runs it on each shard, with no halo."""
    op = torch.library.custom_op(
        f"diff_test::{name}", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    fxvae.register_rule(op)(rule)
    return op


def _blur(x):
    return F.avg_pool2d(x, 3, 1, 1)


def _blur_rows(x):
    return F.avg_pool2d(x, (5, 1), 1, (2, 0))


# These rules are wrong.
blur = _op("blur", _blur)
blur_rows = _op("blur_rows", _blur_rows)
short_halo = _op("short_halo", _blur_rows, lambda x: fxvae.Local(halo={-2: 1}))
centre = _op("centre", lambda x: x - x.mean((-2, -1), keepdim=True))
over_first = _op("over_first", lambda x: x / x[..., :1, :1])
misdefined = _op(
    "misdefined", _blur, lambda x: _blur(F.pad(x, [1] * 4, "reflect"))[..., 1:-1, 1:-1]
)

# These are right.
double = _op("double", lambda x: x * 2)
with_halo = _op("with_halo", _blur_rows, lambda x: fxvae.Local(halo={-2: 2}))
defined = _op("defined", _blur, _blur)


class Apply(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class Faulty(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.first, self.suspect, self.last = Block(), Apply(op), Block()

    def forward(self, x):
        return self.last(self.suspect(self.first(x)))


def image(*size):
    return torch.randn(1, 4, *size, generator=torch.Generator().manual_seed(1))
