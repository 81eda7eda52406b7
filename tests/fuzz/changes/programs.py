"""A model, its calls and the changes between them, held as Python that a person can run."""

import itertools
import linecache
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import dedent
from types import ModuleType


@dataclass(frozen=True)
class Reading:
    """One thing that the model reads, and the ways to change it."""

    #: Runs once the model ``vae`` exists.
    setup: str
    #: A line of the model. It updates ``y``, and in the loop it sees frame ``i`` of ``n``.
    line: str
    #: Each alters the model's result, if those before it have been made.
    changes: tuple[str, ...] = ()
    #: Puts back what a change has patched outside the program.
    undo: str = ""
    #: Whether a stream must accept a model that has it.
    streams: bool = True
    #: Where the line stands: "before" or "after" the convolution, or at the "end" of the call.
    place: str = "after"


@dataclass(frozen=True)
class Call:
    seed: int
    #: None for a picture.
    frames: int | None

    @property
    def latents(self):
        return f"latents({self.seed}, {self.frames})" if self.frames else f"latents({self.seed})"


@dataclass(frozen=True)
class Change:
    code: str


#: The step that makes a stream begin another clip.
RESET = Change("stream.reset()")

#: For each way into fxvae: how a program enters, and what it then calls.
WAYS = {
    "compile": ('decode = torch.compile(vae.decode, backend="vae_pp", options=OPTIONS)', "decode"),
    "short": ("handle = fxvae.parallelize(vae, **OPTIONS)", "vae.decode"),
    "long": ("handle = fxvae.parallelize(vae, **OPTIONS)", "vae.decode"),
    "stream": ("stream = fxvae.parallelize(vae, **OPTIONS).stream()", "stream.decode"),
}

_HEAD = """\
import collections, contextvars, dataclasses, enum, functools, logging, types
import numpy as np, torch, torch.nn.functional as F, fxvae
from torch import nn
Conv, OPTIONS, seen = nn.Conv{dims}d, {options}, []
def latents(seed, *frames):
    torch.manual_seed(seed)
    return torch.randn(1, 2, *frames, 6, 6)
def layer(seed, size=1, padding=0):
    torch.manual_seed(seed)
    return Conv(2, 2, size, padding=padding)
"""

_PICTURE = """\
class Model(nn.Module):
    def decode(self, y):
        {before}
        y = self.conv(y)
        {after}
        {end}
        return y
vae = Model()
vae.conv = layer(0, 3, 1)
"""

_CLIP = """\
class Model(nn.Module):
    def decode(self, z):
        past, frames, n = torch.zeros_like(z[:, :, :1]), [], z.shape[2]
        for i in range(n):
            past, y = self.step(past, z[:, :, i : i + 1], i, n)
            frames.append(y)
        return self.finish(torch.cat(frames, 2))
    def step(self, past, y, i, n):
        {before}
        past, y = y, self.conv(torch.cat([past, y], 2))
        {after}
        return past, y
    def finish(self, y):
        {end}
        return y
vae = Model()
vae.conv = layer(0, (2, 3, 3), (0, 1, 1))
"""

_numbers = itertools.count()


@dataclass(frozen=True)
class Program:
    #: One of `WAYS`.
    way: str
    readings: tuple[Reading, ...]
    #: The first is a call.
    steps: tuple[Call | Change, ...]
    options: dict

    def __str__(self):
        entry, function = WAYS[self.way]
        steps = (
            f"print({function}({step.latents}).sum())" if isinstance(step, Call) else step.code
            for step in self.steps
        )
        return "\n".join([self._model(), "torch.set_grad_enabled(False)", entry, *steps, ""])

    @contextmanager
    def loaded(self):
        """Yield the globals of a fresh model, and afterwards undo what its changes have patched.

        They belong to a module with a new name, as Dynamo finds a function's globals by that name.
        """
        module, source = ModuleType(f"changing_{next(_numbers)}"), self._model()
        name, file = module.__name__, f"<{module.__name__}>"
        sys.modules[name] = module
        linecache.cache[file] = len(source), None, source.splitlines(True), file
        exec(compile(source, file, "exec"), scope := vars(module))
        try:
            yield scope
        finally:
            for reading in self.readings:
                exec(reading.undo, scope)
            del sys.modules[name]

    def _model(self):
        is_clip = self.steps[0].frames is not None
        lines = {
            place: "\n        ".join(each.line for each in self.readings if each.place == place)
            for place in ("before", "after", "end")
        }
        parts = [
            _HEAD.format(dims=3 if is_clip else 2, options=self.options),
            (_CLIP if is_clip else _PICTURE).format(**lines),
            *(dedent(each.setup) for each in self.readings),
        ]
        return "\n".join(line for part in parts for line in part.splitlines() if line.strip())
