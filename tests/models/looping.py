"""A tiny causal model whose loop a test can add to, and what such tests share."""

from unittest import mock

import torch
from torch import nn


class Looping(nn.Module):
    """Decodes frame by frame. ``finish(y, index)`` is the last step of each frame."""

    def __init__(self, finish=None):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv3d(2, 2, (2, 3, 3), padding=(0, 1, 1))
        if finish:
            self.finish = finish

    def finish(self, y, index):
        return y

    def decode(self, z):
        past, frames = torch.zeros_like(z[:, :, :1]), []
        for index in range(z.shape[2]):
            x = z[:, :, index : index + 1]
            frames.append(self.finish(self.conv(torch.cat([past, x], 2)), index))
            past = x
        return torch.cat(frames, 2)


def latents(frames):
    return torch.randn(1, 2, frames, 4, 4, generator=torch.Generator().manual_seed(frames))


def is_replayed(handle):
    return {each.role for each in handle.explanation._partitions} == {"chunk", "delivery"}


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
