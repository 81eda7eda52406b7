"""Winograd's forms on one CPU thread: the speed of single layers, and the rounding of a decode."""

import statistics
from functools import partial
from unittest import mock

import pytest
import skimage.data
import torch
import torch.nn.functional as F

import fxvae
from bench.rank_pool import seconds_of
from fxvae.cli.models.loading import locate
from fxvae.cost.winograd import _fastest, every_form, predicted_share
from fxvae.ir.types import TensorType, body_format
from fxvae.ir.winograd import CONVOLUTION, WEIGHTS, Layer, empty_output
from fxvae.lower import winograd_formula
from fxvae.targets.schedule.kernel_cache import handwritten_kernel
from fxvae.targets.schedule.winograd import convolve, kernel_source, load_kernel

#: A rank's input with its halo, the output channels, and the taps. Four taps are an upsampling.
LAYERS = {
    "32 channels": ((1, 32, 66, 128), 32, (3, 3)),
    "64 channels": ((1, 64, 66, 128), 64, (3, 3)),
    "128 channels": ((1, 128, 130, 256), 128, (3, 3)),
    "512 channels": ((1, 512, 34, 64), 512, (3, 3)),
    "128 channels to 3": ((1, 128, 130, 256), 3, (3, 3)),
    "upsampling, 256 channels": ((1, 256, 66, 128), 256, (4, 4)),
    "one frame, 192 channels": ((1, 192, 3, 66, 64), 192, (3, 3, 3)),
    "four frames, 192 channels": ((1, 192, 6, 34, 64), 192, (3, 3, 3)),
}
TRAINED, PIXELS = "stabilityai/sd-vae-ft-mse", 192
#: All three come with scikit-image. NASA's is in the public domain, and the others are CC0.
PHOTOGRAPHS = skimage.data.astronaut, skimage.data.chelsea, skimage.data.coffee
LARGEST_ERROR, LARGEST_HALF_ERROR = 5e-5, 1.2
#: So many multiply-adds on registers alone, in enough chains to hide their latency.
BARE_LOOP = """
#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(const int64_t* count, float* memory) {
  Vector totals[12], factor = load(memory);
#pragma GCC unroll 12
  for (int i = 0; i < 12; ++i) totals[i] = load(memory + i * LANES);
  for (int64_t left = *count; left > 0; left -= 12 * LANES) {
#pragma GCC unroll 12
    for (int i = 0; i < 12; ++i) totals[i] = multiply_add(factor, factor, totals[i]);
  }
#pragma GCC unroll 12
  for (int i = 0; i < 12; ++i) store(memory + i * LANES, totals[i]);
}
"""

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(autouse=True)
def _one_thread_and_no_gradients():
    torch.set_num_threads(1)
    with torch.no_grad():
        yield


def laid_out(*shape):
    return torch.randn(shape).contiguous(memory_format=body_format(len(shape), True))


def speed_up(call, direct, rounds):
    call(), direct()
    ratios = (seconds_of(direct, "cpu") / seconds_of(call, "cpu") for _ in range(rounds))
    return statistics.median(ratios)


def share_of_peak(layer, x, weight, rounds):
    """The multiply-adds of a layer's products in a second, of those of a loop with nothing else.

    The layer's time includes its transforms, in memory that is already mapped, as in a schedule.
    """
    packed = WEIGHTS(weight, layer.stride, layer.transposed, layer.form, layer.upsamples)
    memory = empty_output(x, layer), torch.empty(48 * layer.floats_per_tile)
    kernel = partial(convolve, layer, x, packed, None, None, *memory)
    count = torch.tensor([layer.tiles * packed.numel()])
    bare_loop = handwritten_kernel(["const int64_t*", "float*"], kernel_source() + BARE_LOOP)
    return speed_up(kernel, partial(bare_loop, [count, torch.zeros(16 * 12)]), rounds)


@pytest.mark.parametrize("name", LAYERS)
def test_the_chosen_form_is_faster_than_the_library(name, rounds, report):
    load_kernel()
    shape, channels, taps = LAYERS[name]
    is_upsampling, ones = taps == (4, 4), [1] * len(taps)
    stride, padding = ([2, 2], [3, 1]) if is_upsampling else (ones, [*[0] * (len(taps) - 1), 1])
    x, weight = laid_out(*shape), laid_out(channels, shape[1], *taps)
    settings = stride, padding, ones, is_upsampling, [0] * len(taps), 1
    direct = partial(torch.convolution, x, weight, None, *settings)
    layer = Layer.of(
        TensorType.of(x), (channels, taps, stride, padding, is_upsampling, ones, is_upsampling)
    )
    chosen, found = _fastest(layer, is_forced=False), {}
    for each in sorted(every_form(layer), key=predicted_share)[:3] + [chosen] * bool(chosen):
        packed = WEIGHTS(weight, stride, is_upsampling, each.form, is_upsampling)
        call = partial(CONVOLUTION, x, packed, None, None, 48, *each.settings)
        found[each] = speed_up(call, direct, rounds)
    report(f"{name}: auto takes {chosen or 'none'}")
    for each, measured in found.items():
        report(f"  {each}: {measured:.2f}×, predicted {1 / predicted_share(each):.2f}×")
    if is_upsampling:
        phases = laid_out(4 * channels, shape[1], 2, 2)
        convolved = partial(F.conv2d, x, phases, padding=(0, 1))
        report(f"  2×2 with four times the channels: {speed_up(convolved, direct, rounds):.2f}×")
    if chosen:
        report(f"  The kernel reaches {share_of_peak(chosen, x, weight, rounds):.0%} of the peak")
    assert not chosen or found[chosen] > 1


@pytest.fixture(scope="module")
def trained():
    """SD's trained VAE, the latents of photographs, and what one eager device makes of them."""
    try:
        vae = locate(TRAINED).load(torch.float32, torch.device("cpu"))
    except fxvae.InputError as error:
        pytest.skip(str(error))
    images = (torch.from_numpy(each()).movedim(-1, 0)[None] / 127.5 - 1 for each in PHOTOGRAPHS)
    pixels = torch.cat([F.interpolate(x, (PIXELS, PIXELS), mode="area") for x in images])
    with torch.no_grad():
        latents = vae.encode(pixels).latent_dist.mode()
        return vae, latents, vae.decode(latents).sample


def test_rounding_in_float32(trained, report):
    vae, latents, truth = trained
    for convolution in ("direct", "auto"):
        options = {"compiler": "inductor", "convolution": convolution, "grid": (2, 1)}
        result = fxvae.simulate(vae.decode, latents, world_size=2, **options).sample
        error = (result - truth).abs().max() / (truth.max() - truth.min())
        report(f"float32, {convolution}: the largest error is {error:.1e} of the range")
        assert error <= LARGEST_ERROR


def test_rounding_of_an_accelerators_form_in_bfloat16(trained, report):
    """A CPU stands in for a GPU's convolution, which sums in float32 and rounds once."""

    def convolution(x, weight, bias, *settings):
        bias = None if bias is None else bias.float()
        return torch.convolution(x.float(), weight.float(), bias, *settings).to(x.dtype)

    def emulating(module, _):
        for node in module.graph.nodes:
            if node.target is torch.ops.aten.convolution.default:
                node.target = convolution
        module.recompile()
        return module

    def error(form):
        options = {"world_size": 1, "compiler": emulating, "convolution": form}
        result = fxvae.simulate(vae.decode, latents.bfloat16(), **options).sample
        return ((result - truth).norm() / truth.norm()).item()

    _, latents, truth = trained
    vae = locate(TRAINED).load(torch.bfloat16, torch.device("cpu"))
    with mock.patch.object(winograd_formula, "product_dtype", return_value=torch.float16):
        direct, winograd = error("direct"), error("winograd")
    report(f"bfloat16: relative L2 error {winograd:.2e}, {winograd / direct:.2f}× that of direct")
    assert winograd <= LARGEST_HALF_ERROR * direct
