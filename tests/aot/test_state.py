"""A function that keeps state is refused, and no export changes the model."""

import contextvars
import copy
from itertools import product

import pytest
import torch
from torch import nn

import fxvae

Z = torch.linspace(-1, 1, 40).view(1, 2, 5, 4)
STEP = 0
UNTRACEABLE = contextvars.ContextVar("untraceable", default=1.0)


class Model(nn.Module):
    inherited = None

    def __init__(self, action, breaks=False):
        super().__init__()
        self.conv, self.action, self.breaks = nn.Conv2d(2, 2, 3, padding=1), action, breaks
        self.past, self.count, self.frames, self.table = torch.zeros_like(Z), 0, [], {}
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, z):
        return self.action(self, self.conv(z * UNTRACEABLE.get() if self.breaks else z))

    def state(self):
        own = {**vars(self), **self._buffers, "STEP": STEP}
        return {name: (id(value), repr(value)) for name, value in own.items()}


def past(self, y):
    y, self.past = y + self.past, y
    return y


def returned(self, y):
    self.past = y + self.past
    return self.past


def for_another_method(self, y):
    self.skips = {"first": [y]}
    return y


def counter(self, y):
    self.count += 1
    return y * self.count


def inherited(self, y):
    y, self.inherited = y * (self.inherited or 1), 2
    return y


def appended(self, y):
    self.frames.append(y)
    return sum(self.frames)


def in_a_dict(self, y):
    self.table["n"] = self.table.get("n", 0) + 1
    return y * self.table["n"]


def replaced_buffer(self, y):
    self.mean = self.mean + y.mean()
    return y - self.mean


def in_a_global(self, y):
    global STEP
    STEP += 1
    return y * STEP


def first_call(self, y):
    y = y * 2 if hasattr(self, "is_warm") else y
    self.is_warm = True
    return y


STATEFUL = {
    past: "past",
    returned: "past",
    for_another_method: "skips",
    counter: "count",
    inherited: "inherited",
    appended: "frames",
    in_a_dict: "table",
    replaced_buffer: "buffers|mean",
    in_a_global: "STEP",
    first_call: "is_warm",
}


@pytest.mark.parametrize("action", STATEFUL)
def test_state_is_refused_and_left_as_it_was(action, tmp_path):
    model = Model(action)
    before = model.state()
    with pytest.raises(fxvae.CaptureError, match=rf"assigns state \(_?({STATEFUL[action]})\)"):
        fxvae.export(model, [Z], tmp_path / "artifact", world_size=2)
    assert model.state() == before
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("action", STATEFUL)
def test_state_behind_a_graph_break_is_refused_too(action, tmp_path):
    model = Model(action, breaks=True)
    before = model.state()
    with pytest.raises(fxvae.CaptureError, match="assigns state"):
        fxvae.export(model, [Z], tmp_path / "artifact", world_size=2)
    assert model.state() == before


@pytest.mark.parametrize("breaks", [False, True])
def test_state_in_a_closure_or_an_argument_is_refused(breaks, tmp_path):
    last = 0

    def summing(z):
        nonlocal last
        last = last + z * (UNTRACEABLE.get() if breaks else 1)
        return last

    def caching(z, cache):
        cache[0] = z + cache[0] * (UNTRACEABLE.get() if breaks else 1)
        return z * 2

    with pytest.raises(fxvae.CaptureError, match="assigns state"):
        fxvae.export(summing, [Z], tmp_path / "artifact", world_size=1)
    with pytest.raises(fxvae.CaptureError, match=r"assigns state \(an argument\)"):
        fxvae.export(caching, [(Z, [Z])], tmp_path / "artifact", world_size=1)
    assert last == 0


def cleared(self, y):
    self.frames.append(y)
    self.scratch = [y]
    y = self.frames.pop() + self.scratch[0]
    self.scratch = [None]
    return y


def restored(self, y):
    self.count += 1
    y = y * self.count
    self.count -= 1
    return y


def never_read_first(self, y):
    self.count, self.past = y.shape[-1], self.conv.bias.view(2, 1, 1) * 2  # As a weight norm does.
    return y * self.count + self.past


def in_place(self, y):
    self.mean += y.mean()
    return y - self.mean


@torch.no_grad()
@pytest.mark.parametrize(
    ("action", "breaks"),
    [*product([cleared, restored, in_place], [False, True]), (never_read_first, False)],
)
def test_what_no_later_call_can_tell_is_no_state(action, breaks, tmp_path):
    model = Model(action, breaks)
    before, twin = model.state(), copy.deepcopy(model)
    loaded = fxvae.load(fxvae.export(model, [Z], tmp_path / "artifact", world_size=1))
    assert model.state() == before
    for _ in range(2):
        torch.testing.assert_close(loaded(Z), twin(Z))
