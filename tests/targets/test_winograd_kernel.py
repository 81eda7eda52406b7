"""The CPU's Winograd kernel, in every form, against a direct convolution in float64."""

import pytest
import torch

from fxvae.cost.winograd import every_form
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, WEIGHTS, Layer, empty_output
from fxvae.targets.schedule.winograd import convolve
from tests.splitting import relative_error

#: The input, the output channels, the taps, the padding, and whether it is transposed.
LAYERS = {
    "1D": ((2, 5, 13), 7, (3,), (1,), False),
    "2D": ((2, 64, 9, 11), 96, (3, 3), (0, 1), False),
    "one pixel": ((1, 17, 1, 1), 1, (3, 3), (1, 1), False),
    "one channel": ((1, 1, 6, 7), 80, (3, 3), (3, 2), False),
    "other taps": ((1, 8, 9, 12), 33, (3, 7), (1, 3), False),
    "3D": ((1, 19, 6, 7, 6), 130, (3, 3, 3), (0, 1, 1), False),
    "along time": ((2, 16, 7, 2, 3), 16, (3, 1, 1), (1, 0, 0), False),
    "upsampling": ((1, 20, 6, 7), 12, (4, 4), (3, 1), True),
    "upsampling of frames": ((1, 6, 5, 4, 5), 6, (3, 4, 4), (2, 2, 0), True),
}


def example(name, extreme=None):
    shape, channels, taps, padding, transposed = LAYERS[name]
    stride = [2 if count == 4 else 1 for count in taps]
    x, bias, ones = torch.randn(shape), torch.randn(channels), [1] * len(taps)
    weight = torch.randn(*(shape[1], channels)[:: 1 if transposed else -1], *taps)
    if extreme:  # Amid the first image and in its corner. The weights keep the results in range.
        x[0, 0, *(size // 2 for size in shape[2:])] = x[0, 0, *[-1] * len(taps)] = extreme
        weight /= 8
    settings = stride, padding, ones, transposed, [0] * len(taps), 1
    expected = torch.convolution(x.double(), weight.double(), bias.double(), *settings)
    direct = Layer.of(TensorType.of(x), (channels, taps, stride, padding, transposed, ones))
    forms = [(f, WEIGHTS(weight, stride, transposed, f.form)) for f in every_form(direct)]
    assert forms
    return x, bias, expected, forms


@pytest.mark.parametrize("name", LAYERS)
def test_every_form_is_right(name):
    x, bias, expected, forms = example(name)
    addend = torch.randn(expected.shape)
    for layer, packed in forms:
        actual = CONVOLUTION(x, packed, bias, None, 7, *layer.settings)
        assert relative_error(actual, expected) < 1e-5, layer
        actual = CONVOLUTION(x, packed, None, addend, 48, *layer.settings)
        unbiased = (expected.movedim(1, -1) - bias).movedim(-1, 1)
        assert relative_error(actual, unbiased + addend) < 1e-5, layer


def test_the_bits_depend_on_neither_the_strip_nor_the_threads():
    x, bias, _, (*_, (layer, packed)) = example("2D")
    results, threads = [], torch.get_num_threads()
    try:
        for count, strip in (1, 1), (1, 48), (2, 5), (3, 12):
            torch.set_num_threads(count)
            results.append(CONVOLUTION(x, packed, bias, None, strip, *layer.settings))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("name", ["2D", "3D", "upsampling"])
def test_it_touches_nothing_around_its_windows(name):
    def in_frame(x, fill):
        frame = torch.full([size + 2 for size in x.movedim(1, -1).shape], fill).movedim(-1, 1)
        return frame, frame[(slice(1, -1),) * x.ndim].copy_(x)

    x, bias, expected, forms = example(name)
    for layer, packed in forms:
        (_, window), (frame, out) = in_frame(x, torch.nan), in_frame(empty_output(x, layer), 7.0)
        workspace = torch.full([6 * layer.floats_per_tile], torch.nan)
        convolve(layer, window, packed, bias, None, out, workspace)
        assert relative_error(out, expected) < 1e-5
        assert (frame == 7).sum() == frame.numel() - out.numel()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 3e38])
def test_an_extreme_input_reaches_only_the_outputs_that_read_it(name, value):
    x, bias, expected, forms = example(name, value)
    addend = torch.randn(expected.shape)
    expected = (expected + addend).float()
    for layer, packed in forms:
        actual = CONVOLUTION(x, packed, bias, addend, 7, *layer.settings)
        rounding = 1e-5 * expected.nan_to_num(0, 0, 0).abs().max()
        torch.testing.assert_close(actual, expected, rtol=0, atol=rounding, equal_nan=True)


def test_a_weight_that_is_nan_spoils_only_its_own_channel():
    x, weight = torch.randn(1, 5, 41, 42), torch.randn(20, 5, 3, 3)
    weight[17, 2, 1, 1] = torch.nan
    layer = Layer.of(TensorType.of(x), (20, (3, 3), (1, 1), (1, 1), False, (4, 4)))
    packed = WEIGHTS(weight, layer.stride, False, layer.form)
    actual = CONVOLUTION(x, packed, None, None, 24, *layer.settings)
    expected = torch.conv2d(x, weight, padding=1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4, equal_nan=True)
