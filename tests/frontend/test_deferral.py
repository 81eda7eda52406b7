"""A harmless graph break costs no gather, and any other leaves the call as it is in eager."""

import contextlib
import contextvars
import functools
import io
import logging
import os
import queue
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from tqdm import tqdm

import fxvae
from tests.models.decoder import assert_exact, latent, our_warnings
from tests.ranks import on_ranks

LOG, LEVEL = logging.getLogger(__name__), contextvars.ContextVar("level", default=1.0)
pytestmark = pytest.mark.filterwarnings("ignore")


class Model(nn.Module):
    """Calls ``aside(self, x)`` after each layer, and goes on with its result if it has one."""

    def __init__(self, aside):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))
        self.aside, self.kept, self.calls = aside, {}, 0
        self.requires_grad_(False)

    def decode(self, z, out=None):
        for layer in self.layers:
            z = layer(z)
            z = z if (other := self.aside(self, z)) is None else other
        return z if out is None else out.copy_(z)


def by_thread(model, x):
    model.kept[threading.get_ident()] = x
    return model.kept.pop(threading.get_ident()) * 2


def under_a_bar(_, x):
    return torch.cat([each.sin() for each in tqdm(x.split(2, 1), file=io.StringIO())], 1)


@functools.cache
def table(size):
    return torch.arange(size) + torch.tensor(0.5)


HARMLESS = {
    "a thread's id": by_thread,
    "free memory": lambda _, x: x * (2 if psutil.virtual_memory().available > 1 else 3),
    "a progress bar": under_a_bar,
    "a log line": lambda _, x: LOG.warning("at %s", x.shape),
    "a clock and a cache": lambda _, x: x + table(7) * (time.time() > 0),
    "noise": lambda _, x: x + torch.randn_like(x) * (os.getpid() > 0),
}


@pytest.mark.parametrize("aside", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_call_costs_no_gather(aside):
    model, z = Model(aside), latent()
    plan = fxvae.explain(model.decode, z, world_size=3)
    unbroken = fxvae.explain(Model(lambda *_: None).decode, z, world_size=3)
    assert (plan.graphs, plan.bytes_received) == (1, unbroken.bytes_received)
    assert "without values" in str(plan)
    torch.manual_seed(1)
    actual = fxvae.simulate(model.decode, z, world_size=3, compiler="eager")
    torch.manual_seed(1)
    assert_exact(actual, model.decode(z))
    assert not model.kept


def test_each_call_runs_its_python_once_and_gets_its_own_answers(monkeypatch, capsys):
    def aside(model, x):
        model.calls += 1
        print(model.calls, end=" ")
        LEVEL.set(LEVEL.get() + 1)
        return x * psutil.virtual_memory().available + threading.get_ident() % 5 + LEVEL.get()

    def outcomes(model):
        found = []
        for free in (2, 2, 3):
            monkeypatch.setattr(
                psutil, "virtual_memory", lambda n=free: SimpleNamespace(available=n)
            )
            found.append(model.decode(latent()))
        return torch.cat(found), model.calls, LEVEL.get(), capsys.readouterr().out

    expected, *effects = contextvars.copy_context().run(outcomes, Model(aside))
    handle = fxvae.parallelize(model := Model(aside), compiler="eager", memory_limit=None)
    actual, *own = contextvars.copy_context().run(outcomes, model)
    assert_exact(actual, expected)
    assert own == effects
    assert handle.explanation.graphs == 1


def reseeded(_, x):
    torch.manual_seed(3)
    return x + torch.randn_like(x)


def swallowing(_, x):
    try:
        return x * x.max().item()
    except:  # noqa: E722
        return x


def into_an_array(model, x):
    torch.from_numpy(model.array).copy_(x[0, 0, 0])


@torch.library.custom_op("fxvae_tests::by_level", mutates_args=())
def by_level(x: torch.Tensor) -> torch.Tensor:
    return x * LEVEL.get()


by_level.register_fake(torch.empty_like)


def under_a_setting(_, x):
    token = LEVEL.set(2.0)
    os.getpid()
    x = by_level(x)
    os.getpid()
    LEVEL.reset(token)
    return x


NOT_HARMLESS = {
    "a value": lambda _, x: x * x.max().item(),
    "a value under a bare except": swallowing,
    "a printed tensor": lambda model, x: model.kept.update(text=repr(x[0, 0, 0, :1].round())),
    "a kept tensor": lambda model, x: model.kept.update(last=x),
    "a kept weight": lambda model, x: model.kept.update(last=model.layers[0].bias.to(x.dtype)),
    "a storage": lambda _, x: x * x.untyped_storage().nbytes(),
    "an op that reads a setting": under_a_setting,
    "a queue": lambda model, x: model.queue.put(x),
    "a seed": reseeded,
    "an array": into_an_array,
    "a break on request": lambda *_: torch._dynamo.graph_break(),
    "a layer that is left out": lambda model, x: torch.compiler.disable(model.layers[0])(x),
}


@pytest.mark.parametrize("then", NOT_HARMLESS.values(), ids=NOT_HARMLESS)
def test_any_other_call_is_undone_and_made_with_its_breaks(then):
    def aside(model, x):
        os.getpid()
        model.calls += 1
        return then(model, x * model.calls + model.random.random())

    def outcome(run):
        model = Model(aside)
        model.queue, model.array, model.random = queue.Queue(), np.zeros(7), random.Random(0)
        result, text = run(model), model.kept.pop("text", "")
        return text, (result, model.calls, model.kept, list(model.queue.queue), model.array)

    def parallelized(model):
        with fxvae.parallelize(model, compiler="eager") as handle:
            result = model.decode(latent())
            assert handle.explanation.graphs > 1
        return result

    (text, actual), (same, expected) = outcome(parallelized), outcome(lambda m: m.decode(latent()))
    assert text == same
    torch.testing.assert_close(actual, expected)


def test_a_weight_is_never_given_a_blank():
    def aside(model, x):
        os.getpid()
        model.layers[1].bias.data = model.layers[1].bias * 1

    fxvae.parallelize(model := Model(aside), compiler="eager")
    with contextlib.suppress(fxvae.CaptureError):  # So it is up to torch 2.13.
        model.decode(latent())
    assert torch.equal(model.layers[1].bias, Model(aside).layers[1].bias)


def test_what_another_thread_sets_is_not_undone():
    def aside(model, x):
        if other.ident is None:
            other.start()
            other.join()
        return x * x.max().item()

    fxvae.parallelize(model := Model(aside), compiler="eager")
    other = threading.Thread(target=setattr, args=(model, "calls", 7))
    model.decode(latent())
    assert model.calls == 7


def test_the_models_own_error_reaches_the_caller_and_costs_later_calls_nothing():
    model = Model(lambda model, x: x * (os.getpid() > 0) * model.kept["gain"])
    handle = fxvae.parallelize(model, compiler="eager")
    with pytest.raises(KeyError):
        model.decode(latent())
    model.kept["gain"] = 2
    assert_exact(model.decode(latent()), Model.decode(model, latent()))
    assert handle.explanation.graphs == 1


def test_a_call_that_trains_does_not_cost_later_calls_their_one_graph():
    handle = fxvae.parallelize(model := Model(by_thread), compiler="eager")
    model.decode(latent().requires_grad_()).sum().backward()
    model.decode(latent())
    assert handle.explanation.graphs == 1


def _with_default_options():
    def aside(model, x):
        return under_a_bar(model, by_thread(model, x))

    model, z, out = Model(aside), latent(), torch.zeros(1, 4, 9, 7)
    expected = model.decode(z)
    with fxvae.parallelize(model) as handle, our_warnings() as said:
        for _ in range(2):
            assert model.decode(z, out=out) is out
            assert_exact(out, expected)
            assert (handle.was_split, handle.explanation.graphs) == (True, 1)
    assert not said


def test_ranks_with_default_options_share_one_graph():
    on_ranks(2, _with_default_options)
