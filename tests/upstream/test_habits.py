"""Small models with the habits of other people's VAEs. `make test-upstream` runs the real ones."""

import torch
import torch.nn.functional as F
from torch import nn

import fxvae
from tests.ranks import on_ranks
from tests.splitting import relative_error


class FrameByFrame:
    """Like Wan: no module, lists of clips, a cache that it keeps itself, and a clamp in place."""

    def __init__(self):
        self.layers = nn.ModuleList(nn.Conv3d(4, 4, (2, 3, 3), padding=(0, 1, 1)) for _ in "ab")
        self.shift = torch.randn(4, 1, 1, 1)

    def decode(self, clips):
        return [self._clip(z[None] + self.shift).float().clamp_(-1, 1)[0] for z in clips]

    def _clip(self, z):
        self.past, frames = {}, []
        for x in z.split(1, 2):
            for place, layer in enumerate(self.layers):
                before = self.past.get(place, torch.zeros_like(x))
                self.past[place] = x[:, :, -1:].clone()
                x = F.silu(layer(torch.cat([before, x], 2)))
            frames.append(x)
        self.past = None
        return torch.cat(frames, 2)


class MaskByRows(nn.Conv3d):
    """Like HunyuanVideo: it pads by repeating, and fills its causal mask one row at a time."""

    def decode(self, z):
        x = self(F.pad(z, (1, 1, 1, 1, 2, 0), "replicate"))
        area, tokens = x.shape[3] * x.shape[4], x.flatten(2).mT[:, None]
        hidden = x.new_full((tokens.shape[2],) * 2, -torch.inf)
        for row in range(len(hidden)):
            hidden[row, : row - row % area + area] = 0
        mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, hidden[None, None])
        return [x + mixed[:, 0].mT.reshape(x.shape)]


class InOneWorkspace(nn.Conv3d):
    """Like LTX-2: it works in place in views of one buffer, across graph breaks, and yields."""

    def decode(self, z):
        frames = self._residual(z.sin())[0].permute(1, 2, 3, 0)
        yield frames.add_(1).mul_(0.5)

    def _residual(self, x):
        room = torch.empty_like(F.pad(x, (0, 0, 0, 0, 1, 1)))
        inside = room[:, :, 1:-1]
        inside.copy_(x)
        self._convolve(room)
        F.silu(inside.div_(inside.square().mean(1, keepdim=True).add(1).sqrt()), inplace=True)
        self._convolve(room)
        return x.add_(inside)

    def _convolve(self, room):
        room[:, :, 0], room[:, :, -1] = room[:, :, 1], room[:, :, -2]
        assert room.untyped_storage().nbytes() < 2**31  # Dynamo cannot trace this.
        room[:, :, 1:-1] = self(room)


def decode_each():
    torch.manual_seed(0)
    z, found = torch.randn(1, 4, 2, 6, 4), {}
    workspace = InOneWorkspace(4, 4, 3, padding=(0, 1, 1), padding_mode="reflect")
    for model, argument in ((FrameByFrame(), list(z)), (MaskByRows(4, 4, 3), z), (workspace, z)):
        (expected,) = model.decode(argument)
        fxvae.parallelize(model, compiler="eager", on_unsupported="error", grid=(3, 1))
        with fxvae.observe() as seen:
            (actual,) = model.decode(argument)
        plan = seen.explanation
        found[type(model).__name__] = relative_error(actual, expected), plan.work_share, plan.graphs
    return found


def test_they_are_exact_and_split_on_three_ranks():
    for found in on_ranks(3, decode_each):
        for name, (error, work_share, graphs) in found.items():
            assert error < 1e-5, name
            assert work_share < 1.05, name
            assert (graphs > 1) == (name == "InOneWorkspace")
