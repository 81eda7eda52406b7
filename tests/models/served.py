import dataclasses
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxvae
from tests.splitting import relative_error


@dataclasses.dataclass
class Picture:
    sample: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Look:
    gain: float
    crop: slice


@torch.library.custom_op("fxvae_tests::misbehave", mutates_args=())
def misbehave(x: torch.Tensor, how: str, rank: int) -> torch.Tensor:
    """Copy a shard. On one rank, go wrong first."""
    is_child = "worker_main" in sys.argv[0]
    if rank == (dist.get_rank() if dist.is_initialized() else int(is_child)):
        if how == "die":
            os._exit(3)
        if how == "memory":
            raise torch.OutOfMemoryError("no room")
        if how == "raise":
            raise KeyError("no such thing")
        time.sleep(float(how))
    return x.clone()


misbehave.register_fake(lambda x, how, rank: torch.empty_like(x))
fxvae.register_rule(misbehave)(lambda x, how, rank: fxvae.Local())


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.out = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 1, 3, padding=1)
        self.down = nn.Conv2d(1, 2, 3, stride=2, padding=1)
        self.register_buffer("shift", torch.zeros(1))
        self.is_flipped, self.previous = False, None
        self.eval()

    def decode(self, z, look=None):
        x = self.out(F.silu(F.interpolate(self.up(z + self.shift), scale_factor=2)))
        x = x.flip(-1) if self.is_flipped else x
        return Picture(x[..., look.crop] * look.gain if look else x)

    def encode(self, x):
        return self.down(x)

    def both(self, z):
        return self.encode(self.decode(z).sample)

    def noisy(self, z, generator=None):
        x = self.up(z)
        return self.out(x + torch.randn(x.shape, generator=generator))

    def remembering(self, z):
        x = self.up(z)
        y = self.out(x if self.previous is None else x + self.previous)
        self.previous = x
        return y

    def each(self, latents):
        for z in latents:
            yield self.decode(z).sample
        return "end"

    def failing(self, z, how, rank):
        return self.out(misbehave(self.up(z), str(how), rank))

    def in_place(self, z):
        return self.up(z.mul_(2))


METHODS = ("decode", "encode", "both", "noisy", "remembering", "each", "failing", "in_place")


def latent(height=12, width=6):
    return torch.randn(1, 2, height, width)


def plain(vae, name="decode"):
    return getattr(type(vae), name).__get__(vae)


def assert_decodes(vae, z=None):
    z = latent() if z is None else z
    actual, expected = vae.decode(z).sample, plain(vae)(z).sample
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < (1e-5 if actual.element_size() > 2 else 3e-2)
