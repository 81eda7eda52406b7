"""``mode=`` of ``torch.compile`` and of ``parallelize``."""

import pytest
import torch

import fxvae
from fxvae.support.once import WARNED
from fxvae.targets import schedule as schedule_target
from fxvae.targets.whole_graph import inductor
from tests.models.decoder import Decoder, assert_exact, latent, our_warnings

MODES = torch._inductor.list_mode_options()


@pytest.fixture(autouse=True)
def _unwarned():
    WARNED.clear()
    with torch.no_grad():
        yield


@pytest.fixture
def settings(monkeypatch):
    """What Inductor was given, by a stand-in that compiles nothing."""
    given = {}

    def compile_(module, inputs, settings, *_, **__):
        given.update(settings)
        module.recompile()
        return module.forward

    monkeypatch.setattr(inductor, "compile_inductor", compile_)
    monkeypatch.setattr(schedule_target, "compile_schedule", compile_)
    monkeypatch.setattr("fxvae.targets.has_cpp_compiler", lambda: True)
    return given


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_reaches_inductor_but_for_cuda_graphs(mode, settings):
    model, expected = Decoder(), dict(MODES[mode])
    wants_graphs = expected.pop("triton.cudagraphs", False)
    decode = torch.compile(model.decode, backend="vae_pp", mode=mode)
    with our_warnings() as said:
        for z in (latent(), latent(4, 4)):
            assert_exact(decode(z), model.decode(z))
    assert settings == expected
    assert ["device graphs" in text for text in said] == [True] * wants_graphs


def test_a_mode_goes_with_options_which_override_it(settings):
    vae, own = Decoder(), {"coordinate_descent_tuning": False}
    fxvae.parallelize(vae, mode="max-autotune-no-cudagraphs", compiler_options=own)
    vae.decode(latent())
    assert settings == {"max_autotune": True, **own}


@pytest.mark.slow
@pytest.mark.parametrize("mode", sorted(MODES.keys() - {"default"}))
def test_kernels_for_every_size_compile_in_each_mode(mode):
    def norm(x):
        return torch.nn.functional.silu(torch.nn.functional.normalize(x, dim=1))

    with our_warnings():
        torch.testing.assert_close(
            torch.compile(norm, backend="vae_pp", mode=mode)(latent()), norm(latent())
        )


def test_another_compiler_leaves_the_mode_out_and_a_wrong_one_is_refused():
    vae = Decoder()
    with pytest.raises(fxvae.OptionError, match="Did you mean 'max-autotune'"):
        fxvae.parallelize(vae, mode="max_autotune")
    with pytest.raises(fxvae.OptionError, match="Choose from"):
        torch.compile(vae.decode, backend="vae_pp", mode="fast")(latent())
    fxvae.parallelize(vae, mode="max-autotune", compiler="eager")
    with pytest.warns(fxvae.FxvaeWarning, match="compiler here is 'eager'"):
        assert_exact(vae.decode(latent()), Decoder().decode(latent()))
