"""The CPU's Winograd kernel, in every form, against a direct convolution in float64."""

import ctypes
import platform
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F

from fxvae.cost.winograd import every_form
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, WEIGHTS, Layer, empty_output
from fxvae.targets.schedule import winograd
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
    "transposed": ((2, 9, 5, 6), 18, (4, 4), (1, 2), True),
    "upsampling": ((1, 20, 6, 7), 12, (4, 4), (3, 1), True),
    "upsampling of frames": ((1, 6, 5, 4, 5), 6, (3, 4, 4), (2, 2, 0), True),
}


def example(name, extreme=None):
    shape, channels, taps, padding, transposed = LAYERS[name]
    stride = [2 if count == 4 else 1 for count in taps]
    x, bias, ones = torch.randn(shape), torch.randn(channels), [1] * len(taps)
    weight = torch.randn(*(shape[1], channels)[:: 1 if transposed else -1], *taps)
    if upsamples := name.startswith("upsampling"):
        rows = F.pad(weight[..., :3, :3], (0, 1)) + F.pad(weight[..., :3, :3], (1, 0))
        weight = (F.pad(rows, (0, 0, 0, 1)) + F.pad(rows, (0, 0, 1, 0))) / 2
    if extreme:  # Amid the first image and in its corner. The weights keep the results in range.
        x[0, 0, *(size // 2 for size in shape[2:])] = x[0, 0, *[-1] * len(taps)] = extreme
        weight /= 8
    settings = stride, padding, ones, transposed, [0] * len(taps), 1
    expected = torch.convolution(x.double(), weight.double(), bias.double(), *settings)
    direct = Layer(
        TensorType.of(x), channels, taps, (*stride,), padding, transposed, ones, upsamples
    )
    forms = [
        (f, WEIGHTS(weight, stride, transposed, f.form, upsamples)) for f in every_form(direct)
    ]
    assert forms
    return x, bias, expected, forms


def tolerance(layer):
    """Tiles of 6 round about twice as much as tiles of 4, along each dim."""
    return 1e-5 * 2 ** layer.form.count(6)


def with_moments(layer, x, packed, bias, strip, addend=None):
    out, workspace = empty_output(x, layer), torch.empty(strip * layer.floats_per_tile)
    moments = torch.empty(2, *out.shape[:2])
    x, addend = (
        each if each is None else each.movedim(1, -1).contiguous().movedim(-1, 1)
        for each in (x, addend)
    )
    convolve(layer, x, packed, bias, addend, out, workspace, moments.unbind())
    return out, *moments


@pytest.mark.parametrize("name", LAYERS)
def test_every_form_is_right(name):
    x, bias, expected, forms = example(name)
    addend = torch.randn(expected.shape)
    for layer, packed in forms:
        actual = CONVOLUTION(x, packed, bias, None, 7, *layer.settings)
        assert relative_error(actual, expected) < tolerance(layer), layer
        actual = CONVOLUTION(x, packed, None, addend, 48, *layer.settings)
        unbiased = (expected.movedim(1, -1) - bias).movedim(-1, 1)
        assert relative_error(actual, unbiased + addend) < tolerance(layer), layer


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("extreme", [None, torch.nan])
def test_the_moments_are_those_of_the_result_even_at_a_large_mean(name, extreme):
    x, bias, expected, forms = example(name, extreme)
    addend = torch.randn(expected.shape) + 1e4
    for layer, packed in forms:
        out, *moments = with_moments(layer, x, packed, bias, 7, addend)
        variance, mean = torch.var_mean(out.double().flatten(2), 2, correction=0)
        torch.testing.assert_close(moments[0], variance.float(), rtol=1e-3, atol=0, equal_nan=True)
        torch.testing.assert_close(moments[1], mean.float(), rtol=2e-7, atol=0, equal_nan=True)


def test_the_bits_depend_on_neither_the_strip_nor_the_threads():
    x, bias, _, ((layer, packed), *_) = example("2D")
    results, threads = [], torch.get_num_threads()
    try:
        for count, strip in (1, 1), (1, 48), (2, 5), (3, 12):
            torch.set_num_threads(count)
            results.append(with_moments(layer, x, packed, bias, strip))
    finally:
        torch.set_num_threads(threads)
    assert all(all(map(torch.equal, each, results[0])) for each in results)


def build(folder, *flags):
    (folder / "kernel.cpp").write_text(winograd.kernel_source())
    command = "g++", "-std=c++17", "-fopenmp", "-fPIC", "-shared", *flags, "kernel.cpp"
    subprocess.run(command, cwd=folder, check=True, timeout=300)
    return folder / "a.out"


@pytest.mark.parametrize("lanes", [4, 16])
def test_the_vectors_of_other_processors(lanes, tmp_path, monkeypatch):
    """Those of NEON and AVX-512, as generic vectors, which run anywhere."""
    kernel = ctypes.CDLL(build(tmp_path, f"-DFXVAE_LANES={lanes}", "-Wno-psabi")).convolve

    def run(tensors):
        kernel(*(ctypes.c_void_p(x.data_ptr()) for x in tensors))

    monkeypatch.setattr(winograd, "load_kernel", lambda: run)
    for name in "2D", "3D", "one channel", "upsampling":
        x, bias, expected, (*_, (layer, packed)) = example(name)
        out, variance, _ = with_moments(layer, x, packed, bias, 7)
        assert relative_error(out, expected) < tolerance(layer)
        assert relative_error(variance, out.flatten(2).var(2, correction=0)) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the compiler must know AVX-512")
def test_it_compiles_for_avx_512(tmp_path):
    library = build(tmp_path, "-O3", "-march=skylake-avx512", "-DCPU_CAPABILITY_AVX512")
    code = subprocess.check_output(["objdump", "-d", library], text=True, timeout=60)
    assert re.search(r"vfmadd\w+ps .*%zmm2\d", code)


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
        assert relative_error(out, expected) < tolerance(layer)
        assert (frame == 7).sum() == frame.numel() - out.numel()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 3e38])
def test_an_extreme_input_reaches_only_the_outputs_that_read_it(name, value):
    x, bias, expected, forms = example(name, value)
    addend = torch.randn(expected.shape)
    expected = (expected + addend).float()
    for layer, packed in forms:
        actual = CONVOLUTION(x, packed, bias, addend, 7, *layer.settings)
        rounding = tolerance(layer) * expected.nan_to_num(0, 0, 0).abs().max()
        torch.testing.assert_close(actual, expected, rtol=0, atol=rounding, equal_nan=True)


def test_a_weight_that_is_nan_spoils_only_its_own_channel():
    x, weight = torch.randn(1, 5, 41, 42), torch.randn(20, 5, 3, 3)
    weight[17, 2, 1, 1] = torch.nan
    layer = Layer.of(TensorType.of(x), (20, (3, 3), (1, 1), (1, 1), False, (4, 4)))
    packed = WEIGHTS(weight, layer.stride, False, layer.form)
    actual = CONVOLUTION(x, packed, None, None, 24, *layer.settings)
    expected = torch.conv2d(x, weight, padding=1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4, equal_nan=True)
