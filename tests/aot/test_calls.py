"""A loaded artifact takes what the function took, and returns what it returned."""

import contextvars
import dataclasses
import io
import json
import logging
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import nn
from tqdm import tqdm

import fxvae
from fxvae.aot.portable import write_portable
from fxvae.aot.reader import Portable
from fxvae.lower.emit import emit
from tests.models.exported import Small, assert_exact, latent
from tests.splitting import run_split

Z = latent(7, 5)


@pytest.fixture
def round_trip(tmp_path):
    def run(fn, *examples):
        return fxvae.load(fxvae.export(fn, examples, tmp_path / "artifact", world_size=1))

    return run


def test_the_shape_picks_the_program(exported):
    decode = fxvae.load(exported)
    for z in (Z, latent(4, 9), Z.contiguous(memory_format=torch.channels_last)):
        result = decode(z)
        assert type(result) is DecoderOutput
        assert_exact(result.sample, Small().decode(z).sample)


def test_defaults_and_keywords_do_not_change_the_program(exported):
    decode, expected = fxvae.load(exported), Small().decode(Z).sample
    with torch.inference_mode():
        assert_exact(decode(z=Z, generator=None).sample, expected)
    assert_exact(decode(Z, True).sample, expected)
    for result in (decode(Z, False), decode(Z, return_dict=False, generator=torch.Generator())):
        assert type(result) is tuple
        assert_exact(*result, expected)


@pytest.mark.parametrize("args", [(latent(5, 5),), (Z.double(),), (Z, 1), ()])
def test_a_call_with_no_program_lists_the_exported_ones(exported, args):
    holds = r"Small.decode for 1 rank, .*z=float32\[1, 2, 7, 5\]; z=float32\[1, 2, 4, 9\]"
    with pytest.raises(fxvae.ArtifactError, match=f"no program for.*{holds}"):
        fxvae.load(exported)(*args)


def test_another_device_is_refused(exported):
    with pytest.raises(fxvae.InputError, match="is on meta"):
        fxvae.load(exported)(Z.to("meta"))
    with pytest.raises(fxvae.OptionError, match="device 'gpu'"):
        fxvae.load(exported, device="gpu")


def test_a_posterior_is_rebuilt_as_its_diffusers_class(round_trip):
    def encode(x):
        return AutoencoderKLOutput(latent_dist=DiagonalGaussianDistribution(x * 2))

    actual, expected = round_trip(encode, Z)(Z).latent_dist, encode(Z).latent_dist
    assert type(actual) is DiagonalGaussianDistribution
    assert_exact(actual.kl(), expected.kl())
    assert_exact(*(each.sample(torch.Generator().manual_seed(1)) for each in (actual, expected)))


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


@dataclasses.dataclass
class Box:
    content: object


def test_nested_arguments_and_results(round_trip):
    table = torch.arange(3.0)

    def fn(pair, unused, *, gain, more):
        a, b = pair
        y = (a - 2 * b) * gain + more["bias"]
        return {"pair": Pair(y, [None, 3, y]), "box": Box((b, table))}

    loaded = round_trip(fn, (((Z, Z), Z), {"more": {"bias": Z}, "gain": 0.5}))
    a, b, bias = torch.randn(3, *Z.shape)
    result = loaded([a, b], Z, gain=0.5, more={"bias": bias})
    assert_exact(result["pair"].first, (a - 2 * b) * 0.5 + bias)
    assert result["pair"].second[:2] == [None, 3]
    assert result["box"].content[0] is b
    assert_exact(result["box"].content[1], table)
    with pytest.raises(fxvae.ArtifactError, match=r"gain=0\.25.*gain=0\.5"):
        loaded([a, b], Z, gain=0.25, more={"bias": bias})


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x.mul_(2) + self.calls


@pytest.mark.filterwarnings("error::fxvae.FxvaeWarning")
def test_writes_in_place_happen_once_a_call(round_trip):
    model, x = Counter(), Z.clone()
    loaded = round_trip(model, x)
    assert model.calls == 0
    assert_exact(loaded(x), 2 * Z + 1)
    assert_exact(loaded(x), 4 * Z + 2)


def test_a_written_argument_may_not_share_memory_with_another(round_trip):
    room = Z.clone()
    loaded = round_trip(lambda a, b: a + b.mul_(2), (room, room))
    assert_exact(loaded(Z + 1, Z.clone()), 3 * Z + 1)
    with pytest.raises(fxvae.InputError, match=r"shares memory.*\.clone\(\)"):
        loaded(room, room.view_as(room))
    assert room.equal(Z)


def test_noise_equals_that_of_the_original_function(tmp_path):
    def fn(x, generator=None):
        noise = torch.randn_like(x) + torch.rand_like(x.mT).mT + torch.empty_like(x).normal_(1)
        return nn.functional.dropout(x + noise)

    path = fxvae.export(fn, [Z], tmp_path / "artifact", world_size=1)
    torch.manual_seed(3)
    loaded = fxvae.load(path)
    actual = loaded(Z)
    torch.manual_seed(3)
    assert_exact(actual, fn(Z))
    with pytest.raises(fxvae.InputError, match="global generator"):
        loaded(Z, generator=torch.Generator())


@pytest.mark.parametrize("form", ["state dict", "module", "file", "folder"])
def test_other_weights_replace_the_stored_ones(exported, tmp_path, form):
    other, file = Small(seed=1), tmp_path / "diffusion_pytorch_model.safetensors"
    safetensors.torch.save_file({k: x.double() for k, x in other.state_dict().items()}, file)
    forms = {"state dict": other.state_dict(), "module": other, "file": file, "folder": tmp_path}
    assert_exact(fxvae.load(exported, weights=forms[form])(Z).sample, other.decode(Z).sample)


def test_a_gradient_through_an_artifact_is_an_error_and_not_zero(exported):
    z = Z.clone().requires_grad_()
    image = fxvae.load(exported)(z).sample
    assert_exact(image.detach(), Small().decode(Z).sample)
    with pytest.raises(fxvae.FxvaeError, match="no backward"):
        (image.sum() + z.sum()).backward()


def test_weights_of_another_architecture_are_refused(exported):
    state = Small().state_dict()
    with pytest.raises(fxvae.InputError, match=r"gain has shape \[5\].*\[4, 1, 1\]"):
        fxvae.load(exported, weights={**state, "gain": torch.ones(5)})
    with pytest.raises(fxvae.InputError, match=r"1 that the exported model lacks.*later\.weight"):
        fxvae.load(exported, weights={**state, "later.weight": torch.ones(4, 4, 3, 3)})
    del state["conv.bias"]
    with pytest.raises(fxvae.InputError, match=r"lack 1 of the 5.*conv\.bias"):
        fxvae.load(exported, weights=state)


def test_weights_are_named_through_a_closure(round_trip, tmp_path):
    pipeline = Box(Small())
    round_trip(lambda z: pipeline.content.decode(z / 2).sample, Z)
    stored = safetensors.torch.load_file(tmp_path / "artifact" / "weights.safetensors")
    layers = {f"{layer}.{kind}" for layer in ("conv", "norm") for kind in ("weight", "bias")}
    assert stored.keys() == {*layers, "gain", "shift", "scale"}


def test_load_changes_only_options_that_did_not_shape_the_graphs(exported):
    graphs = []

    def compiler(module, inputs, tag):
        graphs.append(tag)
        return module

    fxvae.load(exported, compiler=compiler, compiler_options={"tag": 7}, optimize=True)(Z)
    assert graphs == [7, 7]
    with pytest.raises(fxvae.OptionError, match="exported with optimize=True"):
        fxvae.load(exported, optimize=False)
    with pytest.raises(fxvae.OptionError, match="Did you mean 'timeout'"):
        fxvae.load(exported, timeuot=1)


def breaks_late(x):
    y = x + 1
    return y * 2 if y.sum() > 0 else y


SCALE = contextvars.ContextVar("scale", default=2.0)


class Chatty(nn.Module):
    """Nothing here depends on a tensor's values, and each line of the loop breaks a graph."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(2, 2, 3, padding=1) for _ in range(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        for layer in tqdm(self.layers, file=io.StringIO()):
            logging.getLogger(__name__).debug("at %s", x.shape)
            x = torch.compiler.disable(torch.sin)(layer(x)) * SCALE.get() + layer.bias[0]
        self.calls += 1
        return DecoderOutput(x + self.calls + torch.tensor([1.0, 2.0]).view(2, 1, 1))


def test_export_sees_through_harmless_breaks(tmp_path):
    model = Chatty()
    loaded = fxvae.load(fxvae.export(model, [Z], tmp_path / "one", world_size=1))
    for _ in range(2):
        assert_exact(loaded(Z).sample, model(Z).sample)
    folder = fxvae.export(model, [Z], tmp_path / "two", world_size=2)
    assert json.loads((folder / "manifest.json").read_text())["programs"][0]["grid"] == [2, 1]
    assert "layers.2.weight" in safetensors.torch.load_file(folder / "weights.safetensors")


class Custom:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    ("fn", "examples", "options", "message"),
    [
        (breaks_late, [Z], {}, r"test_calls.py:\d+ needs the values of a tensor.* graph break"),
        (lambda x: Custom(x + 1), [Z], {}, "returns a Custom"),
        (lambda x: x @ x, [Z], {}, "fails on an example"),
        (lambda x: x + 1, [Z.to("meta")], {}, "meta device"),
        (torch.add, [(Z, object())], {}, "holds a object"),
        (torch.neg, Z, {}, "must be a list"),
        (torch.neg, [], {}, "at least one"),
        (torch.neg, [Z], {"compiler": print}, "Pass it to load"),
        (None, [Z], {}, "Expected a function"),
    ],
)
def test_what_cannot_be_exported_leaves_nothing(tmp_path, fn, examples, options, message):
    with pytest.raises(fxvae.FxvaeError, match=message):
        fxvae.export(fn, examples, tmp_path / "artifact", world_size=2, **options)
    assert not list(tmp_path.iterdir())


def test_every_kind_of_argument_survives_the_file(tmp_path):
    """A user's rule may put plain torch code like this into a rank's graph."""

    def fn(x):
        rows = torch.tensor([2, 0])
        top, places = x.topk(2, dim=-1)
        left, _ = x.split([2, 3], dim=-1)
        return (
            top + places,
            left[:, :, rows].masked_fill(left[:, :, rows] > 0, -torch.inf),
            x.to(torch.bfloat16).clone(memory_format=torch.channels_last),
            nn.functional.interpolate(x, scale_factor=1.5) + torch.ones(1, device="cpu"),
            torch.div(x * 1j, 2).imag + nn.functional.gelu(x, approximate="tanh"),
        )

    write_portable(tmp_path / "a.pt2", emit(run_split(fn, Z, grid=1).partitions[0].plan, 0, ""), [])
    ours = Portable((tmp_path / "a.pt2").read_bytes()).module("", torch.device)
    for module in (ours, torch.export.load(tmp_path / "a.pt2").module()):
        torch.testing.assert_close(module(Z), fn(Z), rtol=0, atol=0)
