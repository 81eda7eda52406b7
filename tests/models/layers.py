"""Small models with the structure of large ones."""

import torch
import torch.nn.functional as F
from torch import nn


class Causal(nn.Module):
    """Decodes frame by frame, and caches the last two frames of each layer, as Wan does."""

    def __init__(self, width=4, layers=3, mode="constant"):
        super().__init__()
        torch.manual_seed(0)
        self.mode, self.first = mode, nn.Conv3d(2, width, 1)
        self.layers = nn.ModuleList(nn.Conv3d(width, width, 3) for _ in range(layers))
        self.last = nn.Conv3d(width, 1, 1)
        self.eval()

    def frame(self, x, caches):
        for index, layer in enumerate(self.layers):
            x = F.silu(x.repeat(1, 1, 4, 1, 1) if index == 1 and caches[index] is not None else x)
            clip = x if caches[index] is None else torch.cat([caches[index], x], 2)
            caches[index] = clip[:, :, -2:].clone()
            missing = x.shape[2] + 2 - clip.shape[2]
            x = layer(F.pad(clip, [1, 1, 1, 1, missing, 0], self.mode))
        return self.last(x)

    def decode(self, z):
        x, caches = self.first(z), [None] * len(self.layers)
        clip = self.frame(x[:, :, :1], caches)
        for index in range(1, z.shape[2]):
            clip = torch.cat([clip, self.frame(x[:, :, index : index + 1], caches)], 2)
        return clip


class Block(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.layers = nn.Sequential(
            *(
                m
                for _ in range(2)
                for m in (norm(width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, 1))
            )
        )

    def forward(self, x):
        return x + self.layers(x)


def residual(width=4, norm=lambda width: nn.GroupNorm(2, width), blocks=1):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, width, 3, padding=1),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(width, width, 3, padding=1),
        *(Block(width, norm) for _ in range(blocks)),
        nn.Conv2d(width, 1, 3, padding=1),
    ).eval()


class Recording:
    """A compiler that counts the nodes it is given."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        self.graphs.append(module)
        return module.forward

    @property
    def nodes(self):
        return sum(len(module.graph.nodes) for module in self.graphs)

    def count(self, op):
        return sum(op in str(n.target) for module in self.graphs for n in module.graph.nodes)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func in (torch.conv2d, torch.conv3d) else result
