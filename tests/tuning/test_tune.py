"""``handle.tune`` in one process: what it chooses, what it refuses, and who takes its choices."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import fxvae
from fxvae.lower.winograd_formula import Formula
from fxvae.tuning import layers
from fxvae.tuning.rounding import Reference
from tests.frontend.test_chunk_size import frames_by_chunk
from tests.models.decoder import Decoder, assert_exact, latent, split
from tests.models.looping import Looping, latents
from tests.replaying import replaying
from tests.tuning.rigging import favouring

SHAPE = 1, 4, 9, 7
#: The form of the library's convolution, which any compiler can run.
ROWS = 4, 1
#: Of the range, for the CPU's largest forms.
LARGEST_ERROR = 5e-5

pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 3, padding=1)

    def decode(self, z):
        return self.conv(z)


def test_the_default_compiler_is_measured_and_its_tuned_call_repeats_its_bits():
    model, z, stages = Wide(), torch.randn(1, 64, 32, 32), []
    expected, state = model.decode(z), torch.get_rng_state()
    with fxvae.parallelize(model) as handle:
        (tuning,) = handle.tune([z.shape], on_progress=lambda *step: stages.append(step))
        first, explanation = model.decode(z), handle.explanation
    assert torch.equal(state, torch.get_rng_state())
    assert (first - expected).abs().max() <= LARGEST_ERROR * (expected.max() - expected.min())
    assert explanation.measured == tuning.measured
    assert explanation.seconds == pytest.approx(tuning.seconds)
    assert tuning.seconds <= tuning.untuned_seconds
    assert not tuning.rejected
    assert not tuning.skipped
    assert tuning.file.parent == Path(os.environ["FXVAE_TUNING_DIR"])
    fractions = [fraction for _, fraction in stages]
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert torch.equal(torch.compile(model.decode, backend="vae_pp")(z), first)


def test_an_upsampling_is_timed_in_the_forms_that_it_would_run_in():
    model = Wide()
    model.conv = nn.Sequential(nn.Upsample(scale_factor=2), model.conv)
    timed, probe = [], layers.on_this_device

    def noting(*args):
        timed.extend((made := probe(*args)).planned.decisions.winograd_layers.values())
        return made

    with mock.patch.object(layers, "on_this_device", noting), fxvae.parallelize(model) as handle:
        handle.tune([(1, 64, 8, 8)])
    assert [layer.upsamples for layer in timed] == [True] * layers._MOST_FORMS


def test_auto_takes_a_measured_form_wherever_a_call_is_planned_and_an_option_overrides_it():
    model, z = Wide(), torch.randn(1, 64, 32, 32)
    earlier, expected = split(model.decode), model.decode(z)

    def explained(z=z, **options):
        return fxvae.explain(model.decode, z, world_size=1, compiler="eager", **options)

    assert not explained().measured
    earlier(z)
    with fxvae.parallelize(model, compiler="eager") as handle, favouring(ROWS):
        handle.tune([z])
    with fxvae.observe() as seen:
        assert_exact(earlier(z), expected)
    for explanation in (seen.explanation, explained(), explained(torch.randn(1, 64, 8, 40))):
        assert explanation.winograd == {"F(4×1, 3×3)": 1}
        assert "Measured by tuning: hardware=1 figure, convolution=1 kind" in str(explanation)
    overridden = explained(convolution="direct", hardware="cpu")
    assert not overridden.winograd
    assert not overridden.measured


def test_a_form_that_won_on_a_tiny_picture_is_not_taken_at_other_sizes():
    model = Decoder()
    with fxvae.parallelize(model, compiler="eager") as handle, favouring(ROWS):
        handle.tune([SHAPE])
        assert handle.explanation.winograd
        model.decode(latent(12, 12))
        assert not handle.explanation.winograd


def test_a_form_that_rounds_badly_is_no_candidate():
    def coarse(*args, convolve=Formula.__call__):
        return torch.ops.aten.mul.Tensor(convolve(*args), 1.001)

    with fxvae.parallelize(Decoder(), compiler="eager") as handle, favouring(ROWS):
        with mock.patch.object(Formula, "__call__", coarse):
            (tuning,) = handle.tune([SHAPE])
        assert not handle.explanation.winograd
    assert "Rejected F(4×1, 3×3) for 4 to 8 channels: its result differs" in str(tuning)


@pytest.mark.parametrize("fault", ["differs by more than rounding", "ZeroDivisionError"])
def test_a_whole_plan_that_is_wrong_or_fails_is_rejected(fault):
    def compiler(module, inputs):
        """It spoils a whole model's graph, if that has the slices of a Winograd form."""
        if len(inputs) <= 2 or "slice" not in module.code:
            return module
        factor = 1.001 if "rounding" in fault else 1 / 0
        return lambda *args: [x * factor for x in module(*args)]

    model = Decoder()
    with fxvae.parallelize(model, compiler=compiler) as handle, favouring(ROWS):
        (tuning,) = handle.tune([SHAPE])
        assert fault in tuning.rejected["the fastest form of each layer"]
        assert_exact(model.decode(latent()), Decoder().decode(latent()))
        assert not handle.explanation.winograd


def test_all_trials_draw_the_same_noise():
    model = Decoder(lambda x: x + torch.randn_like(x))
    with fxvae.parallelize(model, compiler="eager") as handle, favouring(ROWS):
        (tuning,) = handle.tune([SHAPE])
        assert handle.explanation.winograd
    assert not tuning.rejected


def test_the_check_of_rounding_allows_what_a_model_adds_up_and_no_more():
    x = torch.ones(4, dtype=torch.bfloat16)
    reference = Reference.of(x)
    assert not reference.allows(x * 1.05)
    assert reference.widened(x * 1.03).allows(x * 1.05)
    assert not reference.widened(x * 9).allows(x * 1.2)
    assert not reference.allows(x * torch.nan)
    assert not reference.allows(x[:2])


def test_the_passes_of_a_chunk_hold_for_any_length():
    model = Looping()
    with fxvae.parallelize(model, compiler="eager") as handle, favouring(passes=2):
        handle.tune([latents(9).shape])
        torch.testing.assert_close(model.decode(latents(14)), Looping.decode(model, latents(14)))
        assert handle.explanation.measured["passes"] == 2
        assert max(frames_by_chunk(handle.explanation)) == 2
    for options, most in (({}, 2), ({"hardware": "cpu"}, 1)):
        explanation = fxvae.explain(model.decode, latents(9), world_size=1, **options)
        assert max(frames_by_chunk(explanation)) == most


@pytest.mark.parametrize(("options", "replays"), [({}, True), ({"device_graphs": False}, False)])
def test_device_graphs_are_taken_where_they_were_faster(options, replays):
    model = Decoder()  # It has too few ops for the cost model to take a graph.
    with replaying() as log:
        with fxvae.parallelize(model, compiler="eager") as handle, favouring(device_graphs=True):
            handle.tune([SHAPE])
        with fxvae.parallelize(model, compiler="eager", **options) as handle:
            handle.warm_up([SHAPE])
            log.take()
            assert_exact(model.decode(latent()), Decoder().decode(latent()))
        assert ("replay" in log.take()) is replays


def test_tuning_leaves_the_lowest_limit_as_it_was():
    def lowest(**options):
        return fxvae.explain(model.decode, z, world_size=1, compiler="eager", **options)

    model, z = Decoder(), latent(32, 32)
    before = lowest().smallest_limit
    with fxvae.parallelize(model, compiler="eager") as handle, favouring(ROWS):
        handle.tune([z])
    assert lowest().winograd
    assert lowest().smallest_limit == before
    assert not lowest(memory_limit="min").measured


def test_a_spent_budget_leaves_the_untuned_plan_and_says_so():
    with fxvae.parallelize(Decoder(), compiler="eager") as handle, favouring(ROWS):
        (tuning,) = handle.tune([SHAPE], budget=1e-6)
        assert not handle.explanation.measured
    assert "no time for: the device's figures, 2 kinds of layer" in str(tuning)


def test_bad_arguments_are_refused_before_anything_runs(monkeypatch):
    with fxvae.parallelize(Decoder()) as handle:
        with pytest.raises(fxvae.InputError, match="tune takes a list of shapes"):
            handle.tune(SHAPE)
        with pytest.raises(fxvae.InputError, match="Cannot tune 'encode'"):
            handle.tune([SHAPE], "encode")
        with pytest.raises(fxvae.OptionError, match="positive number of seconds"):
            handle.tune([SHAPE], budget=0)
        monkeypatch.setenv("FXVAE_TUNING_DIR", os.devnull)
        with pytest.raises(fxvae.InputError, match="Set FXVAE_TUNING_DIR"):
            handle.tune([SHAPE])
        assert handle.explanation is None
