"""``unfold`` and ``fold``, and the spectrograms that are made of them."""

import pytest
import torch
import torch.nn.functional as F

import fxvae
from tests.ranks import on_ranks
from tests.splitting import check_rule, check_split, ramp, weight


def windows(rng):
    def pair(*choices):
        return rng.choices(choices, k=2)

    kernel, dilation, stride = pair(1, 2, 3, 4), pair(1, 1, 2), pair(1, 2, 3)
    return {"kernel_size": kernel, "dilation": dilation, "padding": pair(0, 1, 2), "stride": stride}


def test_frames_cost_one_exchange(grid, rng):
    dim, size, step = rng.choice([2, -1]), rng.randint(1, 6), rng.randint(1, 4)
    outcome = check_rule(lambda x: x.cos().unfold(dim, size, step), ramp(2, 2, 17, 14), grid=grid)
    assert outcome.exchanges <= 1
    assert outcome.stays_sharded


def test_patches_are_cut_and_added_up_with_an_exchange_for_each_sharded_dim(grid, rng):
    how, x = windows(rng), ramp(*rng.choice([(2, 2), (1, 3)]), 19, 17)

    def there_and_back(x):
        return F.fold(F.unfold(x.cos(), **how).sin(), (19, 17), **how)

    outcome = check_rule(there_and_back, x, grid=grid)
    assert outcome.exchanges <= 2 * sum(parts > 1 for parts in grid)
    assert outcome.stays_sharded


def test_patches_of_a_picture_with_no_batch():
    def there_and_back(x):
        return F.fold(F.unfold(x[0], 3, padding=1), (7, 5), 3, padding=1)

    assert check_rule(there_and_back, ramp(1, 2, 7, 5), grid=(2, 2)).stays_sharded


@pytest.mark.parametrize("shape", [(301,), (2, 301)], ids=str)
@pytest.mark.parametrize(
    "how",
    [{}, {"hop_length": 5, "win_length": 12, "normalized": True}, {"onesided": False}],
    ids=["default", "short window", "two sides"],
)
def test_a_spectrogram_and_its_inverse_cost_one_exchange_each(shape, how):
    def filtered(x):
        window = torch.hann_window(how.get("win_length", 16), dtype=x.dtype)
        spectrum = torch.stft(x.sin(), 16, window=window, return_complex=True, **how)
        spectrum = torch.polar(spectrum.abs().sqrt(), spectrum.real)
        return torch.istft(spectrum, 16, window=window, length=301, **how)

    x = torch.randn(shape, dtype=torch.float64)
    outcome = check_rule(filtered, x, grid=3, split_dims=(-1,))
    assert (outcome.exchanges, outcome.stays_sharded) == (2, True)


def test_a_spectrogram_is_split_along_time_by_default():
    spectrum, window = torch.randn(2, 9, 40, dtype=torch.complex128), weight(16)
    assert check_split(lambda x: torch.istft(x, 16, window=window), spectrum, grid=3).stays_sharded


class Codec(torch.nn.Module):
    """It treats a spectrogram as a picture, and returns a loss beside its sound."""

    def __init__(self):
        super().__init__()
        self.window = torch.nn.Parameter(torch.hann_window(8) + 0.1)

    def forward(self, x):
        spectrum = torch.stft(x, 8, window=self.window, return_complex=True)
        picture = torch.view_as_real(spectrum).movedim(-1, 1)
        mixed = F.fold(F.unfold(picture, 3, padding=1).sin(), picture.shape[2:], 3, padding=1)
        warped = F.grid_sample(mixed, picture.movedim(1, -1).tanh(), align_corners=False)
        sound = torch.istft(torch.complex(*warped.unbind(1)), 8, window=self.window)
        return sound, F.mse_loss(sound, x), spectrum


def test_the_gradients_of_a_codec_are_those_of_one_device():
    model, x = Codec().double(), torch.randn(2, 40, dtype=torch.float64, requires_grad=True)

    def gradients(sound, loss, spectrum):
        total = sound.sin().sum() + loss + (spectrum * (1 + 2j)).real.sum()
        return torch.autograd.grad(total, [x, model.window])

    with torch.enable_grad():
        split = fxvae.simulate(model, x, world_size=3, compiler="eager", on_unsupported="error")
        torch.testing.assert_close(gradients(*split), gradients(*model(x)))


@torch.no_grad()
def _load_and_call(path, x):
    return fxvae.load(path)(x)


@torch.no_grad()
@pytest.mark.parametrize("compiler", ["eager", pytest.param("auto", marks=pytest.mark.exhaustive)])
def test_a_codec_is_exported(tmp_path, compiler):
    model, x, path = Codec(), torch.randn(2, 40), tmp_path / "artifact"
    fxvae.export(model, [x], path, world_size=2, compiler=compiler, on_unsupported="error")
    for result in on_ranks(2, _load_and_call, path, x):
        torch.testing.assert_close(tuple(result), model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_codec_is_exact_under_default_options():
    model, x = Codec(), torch.randn(2, 40)
    result = fxvae.simulate(model, x, world_size=2)
    torch.testing.assert_close(result, model(x), rtol=1e-4, atol=1e-4)
