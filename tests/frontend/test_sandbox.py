"""A recording leaves the user's model and variables as eager would."""

import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxvae
from tests.models.looping import Looping, is_replayed, latents

GAIN, FRAMES = {"value": 1.0}, 0
FEATURES, COUNTS, LORAS, RECIPES = [], {"frames": 0}, {}, {}


@pytest.fixture(autouse=True)
def _clean():
    with torch.no_grad():
        yield
    GAIN["value"], COUNTS["frames"] = 1.0, 0
    for each in (FEATURES, LORAS, RECIPES):
        each.clear()


class Caching(Looping):
    """Keeps its cache on itself during a call, and adds an attribute for it, as Wan does."""

    def decode(self, z):
        self.cache = [None]
        frames = super().decode(z)
        self.cache = [None]
        return frames

    def finish(self, y, index):
        last, self.cache[0] = self.cache[0], y
        return y if last is None else y + last


def test_a_recording_assigns_nothing_to_the_model():
    class Watched(Caching):
        def __setattr__(self, name, value):
            assert id(self) != vars(self).get("original"), f"{name} was assigned"
            super().__setattr__(name, value)

    model, z = Watched(), latents(6)
    handle = fxvae.parallelize(model, compiler="eager")
    model.original = id(model)
    explanation = fxvae.explain(model.decode, z, world_size=2)
    assert "chunk" in {each.role for each in explanation._partitions}
    assert not hasattr(model, "cache")

    torch.testing.assert_close(model.decode(z), Caching().decode(z))
    assert is_replayed(handle)
    assert model.cache == [None]  # As after an eager call.


def test_what_another_thread_sets_during_a_recording_stands():
    class Pausing(Caching):
        def finish(self, y, index):
            if index == 3 and not is_done.is_set():
                is_running.set()
                assert is_done.wait(30)
            return super().finish(y, index) * GAIN["value"]

    is_running, is_done = threading.Event(), threading.Event()
    model, z, bias = Pausing(), latents(6), nn.Parameter(torch.ones(2))
    fxvae.parallelize(model, compiler="eager")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(torch.no_grad()(model.decode), z)
        assert is_running.wait(30)
        assert not torch.compiler.is_compiling()
        model.note, model.conv.bias, GAIN["value"] = "mine", bias, 2.0
        is_done.set()
        call.result(60)
    assert (model.note, GAIN["value"]) == ("mine", 2.0)
    assert model.conv.bias is bias
    torch.testing.assert_close(model.decode(z), Pausing.decode(model, z))


def collecting(y, index):
    FEATURES.append(y)
    return y


def counting_frames(y, index):
    global FRAMES
    FRAMES += 1
    COUNTS["frames"] += 1
    return y


@pytest.mark.parametrize("finish", [collecting, counting_frames, lambda y, _: y * random.random()])
@pytest.mark.filterwarnings("ignore::fxvae.FxvaeWarning", "ignore:Dynamo does not know")
def test_a_call_that_writes_to_a_global_does_so_once_and_with_values(finish):
    def outcome(model):
        global FRAMES
        random.seed(0)
        FEATURES.clear()
        FRAMES = COUNTS["frames"] = 0
        return model.decode(latents(5)), FEATURES.copy(), COUNTS.copy(), FRAMES, random.random()

    model, expected = Looping(finish), outcome(Looping(finish))
    handle = fxvae.parallelize(model, compiler="eager")
    with ThreadPoolExecutor(1) as pool:  # With two threads, a write may also be the other's.
        actual = pool.submit(torch.no_grad()(outcome), model).result(60)
    torch.testing.assert_close(actual, expected)
    assert "traced whole, as it changes the model's own state" in str(handle.explanation)


@functools.lru_cache
def ramp(width):
    return torch.arange(float(width))


def with_caches(y, index):
    """Fills a table on its first call, as einops does, and caches a tensor."""
    return y * RECIPES.setdefault(y.shape, 2) + ramp(y.shape[-1])


@pytest.mark.filterwarnings("ignore:Dynamo detected")
def test_a_librarys_cache_is_no_state_and_keeps_no_tensor_without_values():
    ramp.cache_clear()
    model, z = Looping(with_caches), latents(6)
    handle = fxvae.parallelize(model, compiler="eager")
    torch.testing.assert_close(model.decode(z), Looping.decode(model, z))
    assert is_replayed(handle)


class Adapted(Caching):
    def finish(self, y, index):
        return super().finish(y, index) * LORAS.get(self, 1) * LORAS.get(id(self.conv), 1)


def test_a_table_that_is_keyed_by_the_model_finds_it():
    model, z = Adapted(), latents(6)
    LORAS.update({model: 2, id(model.conv): 3})
    handle = fxvae.parallelize(model, compiler="eager")
    torch.testing.assert_close(model.decode(z), Adapted.decode(model, z))
    assert is_replayed(handle)


def test_a_method_that_wraps_the_models_own_is_replayed():
    model, z = Caching(), latents(6)
    inner = model.decode
    model.decode = plain = lambda z: inner(z) * 2
    handle = fxvae.parallelize(model, compiler="eager")
    torch.testing.assert_close(model.decode(z), plain(z))
    assert is_replayed(handle)


def test_a_list_among_the_arguments_is_written_to():
    class Reporting(Looping):
        def decode(self, z, last):
            last[0] = super().decode(z)
            return last[0]

    model, last = Reporting(), [None]
    fxvae.parallelize(model, compiler="eager")
    torch.testing.assert_close(model.decode(latents(5), last), last[0])
