"""A decoder small enough to export in a second, and one comparison for all results."""

import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import nn


class Small(nn.Module):
    """Needs a halo and statistics, and has each kind of tensor that a module can hold."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.conv = nn.Conv2d(2, 4, 3, padding=1)
            self.norm = nn.GroupNorm(2, 4)
            self.unused = nn.Linear(2, 2)
            self.register_buffer("gain", torch.rand(4, 1, 1) + 1)
        self.register_buffer("shift", torch.tensor(0.25), persistent=False)
        self.scale = torch.tensor(1.5)

    def decode(self, z, return_dict=True, generator=None):
        x = self.norm(self.conv(z * self.scale + self.shift)) * self.gain
        x = nn.functional.pixel_shuffle(x, 2).clamp(max=float("inf"))
        return DecoderOutput(sample=x) if return_dict else (x,)


def latent(height, width):
    return torch.randn(1, 2, height, width, generator=torch.Generator().manual_seed(height))


def assert_exact(actual, expected):
    limit = 1e-4 * float(expected.detach().abs().max())
    torch.testing.assert_close(actual, expected.detach(), rtol=0, atol=limit)
