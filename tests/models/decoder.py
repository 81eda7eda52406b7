"""A small decoder, and ways to make one rank misbehave."""

import contextlib
import time
import warnings

import torch
from torch import nn

import fxvae


class Decoder(nn.Module):
    """Two up blocks, with ``between`` applied from one to the other."""

    def __init__(self, between=None, seed=0):
        super().__init__()
        self.between = between or nn.Identity()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.first = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8))
            self.second = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, 3, 3, padding=1))

    def decode(self, z, gain=1.0):
        return self.second(self.between(self.first(z))) * gain


def latent(rows=9, cols=7, seed=1):
    noise = torch.randn(1, 4, rows, cols, generator=torch.Generator().manual_seed(seed))
    return noise + torch.linspace(-1, 1, rows)[:, None]


def split(function, **options):
    options = {"compiler": "eager", "timeout": 120, **options}
    return torch.compile(function, backend="vae_pp", options=options)


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def assert_split_and_exact(function, expected, *args, **kwargs):
    with fxvae.observe() as seen:
        assert_exact(function(*args, **kwargs), expected)
    assert seen.was_split
    return seen.explanation


@contextlib.contextmanager
def our_warnings():
    """Gives a list that holds, after the block, the text of each warning of ours."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is fxvae.FxvaeWarning]


@contextlib.contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


class Trap:
    """A compiler whose graphs call ``action``, if it is set, after ``after`` collectives."""

    def __init__(self):
        self.action, self.after = None, 1

    def __call__(self, module, inputs):
        waits = [node for node in module.graph.nodes if "wait_tensor" in str(node.target)]
        for count, node in enumerate(waits, 1):
            with module.graph.inserting_after(node):
                module.graph.call_function(self._spring, (count, node))
        self.collectives = len(waits)
        return lambda *args: torch.fx.Interpreter(module).run(*args)

    def _spring(self, count, received):
        if self.action and count == self.after:
            self.action(received)
