"""A call is split, or one warning says why not and what to do."""

import contextvars
import inspect
import re
import traceback

import pytest
import torch
import torch.nn.functional as F
import tqdm
from diffusers.models.resnet import ResnetBlock2D
from diffusers.utils import deprecate
from diffusers.utils.torch_utils import randn_tensor
from torch import nn

import fxvae
from fxvae.frontend.audit import Audit, GraphFacts
from fxvae.support._torch.frames import user_place
from fxvae.support.once import WARNED
from fxvae.support.units import in_bytes
from tests.models.decoder import assert_exact, latent, our_warnings, split
from tests.ranks import on_ranks
from tests.splitting import run_split

STATE = contextvars.ContextVar("state", default=0)
#: The multiply-adds of one convolution below.
WORK = 9 * 7 * 4 * 4 * 9


def convolutions(count, kind=nn.Conv2d):
    torch.manual_seed(0)
    return nn.Sequential(*(kind(4, 4, 3, padding=1) for _ in range(count)))


def line_of(function, offset=0):
    return f"test_audit.py:{inspect.getsourcelines(function)[1] + offset}"


def call_twice(function, expected, *args):
    """The second observation, and the warnings of both calls."""
    WARNED.clear()
    with our_warnings() as said:
        for _ in range(2):
            with fxvae.observe() as seen:
                result = function(*args)
                assert_exact(torch.cat(list(result)), torch.cat(list(expected)))
    return seen, said


class Model(nn.Module):
    def __init__(self, count=3, kind=nn.Conv2d):
        super().__init__()
        self.layers = convolutions(count, kind)
        for index, layer in enumerate(self.layers):
            layer.index = index

    def decode(self, z):
        for layer in self.layers:
            z = layer(z)
        return z

    def with_a_bar(self, z):
        for layer in tqdm.tqdm(self.layers, disable=True):
            z = layer(z)
        return z

    def pieces(self, z):
        for part in z.split(1):
            yield self.layers(part)

    def own_lines(self, z):
        yield F.conv2d(z, self.layers[0].weight)

    def partly_disabled(self, z):
        return torch.compiler.disable(self.layers[1:].forward)(self.layers[0](z))


def needing_values(model):
    """With a hook, a call keeps even its harmless breaks."""
    return model.layers[0].register_forward_pre_hook(lambda *_: None)


def _loops_and_generators():
    model, z = Model(), latent()
    seen, (said,) = call_twice(split(model.with_a_bar), model.decode(z), z)
    assert not seen.was_split
    assert re.search(rf"ran unsplit.*{line_of(Model.with_a_bar, 1)}.*parallelize", said), said
    seen, (said,) = call_twice(split(model.pieces), [model.decode(z)], z)
    assert not seen.was_split
    assert re.search("generator ran unsplit.*methods=", said), said

    names = "with_a_bar", "pieces", "own_lines", "partly_disabled"
    expected, own = model.decode(z), list(model.own_lines(z))
    fxvae.parallelize(model, methods=names, compiler="eager", timeout=120)
    with needing_values(model):
        seen, (said,) = call_twice(model.with_a_bar, expected, z)
    assert seen.was_split
    assert sum(seen.explanation.work) == 3 * WORK
    assert "3 graphs" in said
    assert line_of(Model.with_a_bar, 1) in said
    seen, said = call_twice(model.pieces, [expected], z)
    assert seen.was_split
    assert not said
    seen, (said,) = call_twice(model.own_lines, own, z)
    assert not seen.was_split
    assert "Model.own_lines ran unsplit" in said
    seen, (said,) = call_twice(model.partly_disabled, expected, z)
    assert not seen.was_split
    assert re.search(r"2 calls of layers \(Conv2d\).*torch.compiler.disable", said), said


def _nothing_to_cut():
    linear, tokens = nn.Linear(4, 4), torch.ones(1, 6, 4)
    linear.weight.fill_(1), linear.bias.zero_()
    seen, (said,) = call_twice(split(lambda x: linear(x)), linear(tokens), tokens)
    assert not seen.was_split
    assert re.search(r"ran unsplit.*\[1, ?6, ?4\].*split_dims=\(1,\)", said), said
    seen, said = call_twice(split(lambda x: linear(x), split_dims=(1,)), linear(tokens), tokens)
    assert seen.was_split
    assert not said

    def mostly_tokens(z):
        tokens = (z + 1).flatten(2).mT
        torch._dynamo.graph_break()
        return linear(tokens)

    seen, (said,) = call_twice(split(mostly_tokens), mostly_tokens(latent()), latent())
    assert not seen.was_split
    assert "split_dims" in said


def _sound():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv1d(4, 4, 3), nn.ELU(), nn.ConvTranspose1d(4, 1, 4, 2))
    sound = torch.randn(1, 4, 101)
    seen, said = call_twice(split(lambda x: layers(x)), layers(sound), sound)
    assert seen.was_split
    assert seen.explanation.work_share < 1.1
    assert not said


class Curious(nn.Conv2d):
    """Dynamo traces its first line again for each layer, and makes no graph of it."""

    def forward(self, x):
        STATE.get(self.index)
        return super().forward(x)


def _a_break_in_each_layer():
    z, count = latent(), 12
    for bare in (True, False):
        torch.compiler.reset()
        model = Model(count, Curious)
        expected = model.decode(z)
        if not bare:
            needing_values(model)
            fxvae.parallelize(model, compiler="eager", timeout=120)
        with torch._dynamo.config.patch(recompile_limit=8):  # As in a fresh process.
            seen, (said,) = call_twice(split(model.decode) if bare else model.decode, expected, z)
        assert seen.was_split
        assert sum(seen.explanation.work) == count * WORK
        # Of nine rows, the rank that has four receives five, and a token of eight elements.
        extra = in_bytes((count - 1) * (4 * 5 * 7 + 8) * 4)
        assert f"{count} graphs" in said, said
        assert f"{extra} for the busiest rank" in said, said
        assert re.search(rf"{count - 1} × .*ContextVar.*{line_of(Curious.forward, 1)}", said), said
        assert extra in seen.explanation.warnings[0]


def _a_limit_of_the_users():
    if "recompile_limit" not in inspect.signature(torch.compile).parameters:
        return
    torch.compiler.reset()
    model, z = Model(4, Curious), latent()
    options = {"compiler": "eager", "timeout": 120}
    decode = torch.compile(model.decode, backend="vae_pp", options=options, recompile_limit=2)
    seen, (said,) = call_twice(decode, model.decode(z), z)
    assert sum(seen.explanation.work) < 4 * WORK
    assert not seen.was_split
    assert re.search(rf"partly unsplit.*{line_of(Curious.forward)}.*recompile_limit", said), said


def _all():
    _loops_and_generators()
    _nothing_to_cut()
    _sound()
    _a_break_in_each_layer()
    _a_limit_of_the_users()


@pytest.mark.slow
def test_each_call_is_split_or_gets_one_warning():
    on_ranks(2, _all, seconds=400)


@pytest.mark.parametrize(
    ("function", "is_split"),
    [
        (lambda x: x.amax((2, 3)), True),
        (lambda x: x.sum(), True),
        (lambda x: x[:, :, 0, 0] * 2, False),
    ],
    ids=["amax", "sum", "one pixel"],
)
def test_a_picture_is_never_said_to_have_nothing_to_cut(function, is_split):
    (planned,) = run_split(function, latent(), grid=2).partitions
    facts = GraphFacts.of(planned)
    with our_warnings() as said:
        Audit(warned=set(), graphs=[facts]).close()
    assert not said
    assert facts.is_split or not is_split


class Deprecating(Model):
    def decode(self, z):
        z = self.layers[0](z)
        deprecate("this", "99.0.0", "It warns, which breaks the graph.")
        return z + randn_tensor(z.shape, [torch.default_generator] * len(z))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
def test_a_break_inside_a_library_is_blamed_on_the_models_line():
    plan = fxvae.explain(Deprecating().decode, torch.zeros(2, 4, 9, 7), world_size=2)
    places = {re.findall(r"\w+\.py:\d+", each["cause"])[0] for each in plan.graph_breaks}
    assert places == {line_of(Deprecating.decode, 2), line_of(Deprecating.decode, 3)}


def test_an_installed_model_is_no_library():
    files = __file__, inspect.getfile(ResnetBlock2D), inspect.getfile(deprecate), torch.__file__
    assert user_place([traceback.FrameSummary(file, 7, "f") for file in files]) == "resnet.py:7"
