"""Runs the ops of ``ir/winograd.py`` on a CPU, with one C++ kernel that serves every form and size.

The products are small matrix multiplications, whose weights outgrow the caches. A library is fast
at those only with weights that were packed for one size of input. This kernel's serve all sizes,
and its operands and products never leave the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.winograd import Axis
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, LIBRARY, WEIGHTS, Layer, empty_output, layer_for
from fxvae.support.pages import prefer_huge_pages
from fxvae.targets.schedule.winograd import transforms
from fxvae.targets.schedule.winograd.spoilt import add_directly

_PARAMETERS = ["const int64_t*", *["const float*"] * 4, "float*", "float*", "double*", "uint8_t*"]
_AXES = 4


def kernel_source() -> str:
    """The C++ of the function ``convolve``."""
    return _read("vector.h") + transforms.source() + _read("kernel.cpp")


@cache
def load_kernel() -> Callable[[list[Tensor]], object]:
    """Compile the kernel, unless a cache has it."""
    from fxvae.targets.schedule.kernel_cache import handwritten_kernel  # Whose package calls this.

    return handwritten_kernel(_PARAMETERS, kernel_source() + _read("binding.cpp"))


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def pack_weights(weight: Tensor, *settings: Any) -> Tensor:
    layer = layer_for(weight, *settings)
    transposed = layer.transposed
    _, panels, _, width = layer.packed_shape
    padded = weight.new_zeros(panels * width, layer.input.shape[1], *layer.taps)
    padded[: layer.channels] = weight.transpose(0, 1) if transposed else weight
    matrices = {dim: a.algorithm.weigh for dim, a in enumerate(layer.axes, 3) if a.algorithm}
    direct = [dim for dim in range(3, weight.ndim + 1) if dim not in matrices]
    taps = padded.unflatten(0, (panels, width))
    taps = (taps.flip(direct) if transposed else taps).permute(*matrices, 0, *direct, 2, 1)
    taps = taps.contiguous().view(-1, *layer.packed_shape[1:])
    packed = weight.new_empty(layer.packed_shape)
    prefer_huge_pages(packed.untyped_storage())
    packed.zero_()
    for total, rows in zip(packed, product(*matrices.values()), strict=True):
        for tap, factors in zip(taps, product(*rows), strict=True):
            if all(factors):
                total.add_(tap, alpha=float(math.prod(factors)))
    return packed


def convolve(
    layer: Layer,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    addend: Tensor | None,
    out: Tensor,
    workspace: Tensor,
    moments: Sequence[Tensor] = (),
) -> None:
    """Write the result to ``out``, which may be ``addend``. Channels must have a stride of 1.

    Any ``moments`` get the variance and the mean of each of its channels, for each picture.
    """
    wanted = bias is not None, addend is not None, bool(moments)
    addend = out if addend is None else addend  # The kernel does not read what is missing.
    bias = out if bias is None else bias.contiguous()
    strip = workspace.numel() // layer.floats_per_tile
    numbers = _describe(layer, (x.stride(), out.stride(), addend.stride()), strip, wanted)
    totals = torch.zeros(len(x), 3, layer.padded_channels, dtype=torch.float64, device="cpu")
    spoilt = torch.zeros(layer.tiles, dtype=torch.uint8, device="cpu")
    load_kernel()([numbers, x, weights, bias, addend, out, workspace, totals, spoilt])
    if is_spoilt := spoilt.any():
        add_directly(layer, spoilt, x, weights, out)
    if moments:
        count, mean, squares = totals[..., : layer.channels].unbind(1)
        pixels = list(range(2, out.ndim))
        found = torch.var_mean(out, pixels, correction=0) if is_spoilt else (squares / count, mean)
        for moment, value in zip(moments, found, strict=True):
            moment.copy_(value.view(moment.shape))


@lru_cache(maxsize=256)
def _describe(
    layer: Layer, strides: Sequence[Sequence[int]], strip: int, wanted: Sequence[bool]
) -> Tensor:
    """``struct Layer`` of kernel.cpp and its tables. The strides are the input's, the output's and
    the addend's.
    """
    batch, channels, *_ = layer.input.shape
    axes = {0: Axis(batch, batch), **dict(enumerate(layer.axes, 2))}
    numbers: list[int] = []
    for dim, axis in [*[(0, Axis(1, 1))] * (_AXES - len(axes)), *axes.items()]:
        numbers += axis.tiles, axis.step, axis.reads, axis.first_input, axis.inputs
        numbers += axis.makes, axis.first_output, axis.outputs, *(each[dim] for each in strides)
    numbers += channels, layer.channels, *layer.packed_shape[:3]
    numbers += batch, strip, layer.floats_per_tile, *wanted
    shapes = (replace(a, inputs=0, outputs=0, first_input=0, first_output=0) for a in layer.axes)
    spreads, combines, reads, operands, outputs = transforms.nesting(tuple(shapes))
    numbers += len(spreads), len(combines), len(reads), len(outputs), *chain(*spreads, *combines)
    numbers += (operand * layer.operand_stride + tap * channels for operand, tap in reads)
    numbers += (operand * layer.operand_stride for operand in operands)
    numbers += (row * layer.padded_channels for row in outputs)
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _convolution(
    x: Tensor, weights: Tensor, bias: Tensor | None, addend: Tensor | None, strip: int, *rest: Any
) -> Tensor:
    layer = Layer.of(TensorType.of(x), rest)
    out, workspace = empty_output(x, layer), x.new_empty(strip * layer.floats_per_tile)
    x = x if x.stride(1) == 1 else x.movedim(1, -1).contiguous().movedim(-1, 1)
    addend = None if addend is None else out.copy_(addend)
    convolve(layer, x, weights.contiguous(), bias, addend, out, workspace)
    return out


LIBRARY.impl(WEIGHTS, pack_weights, "CPU")
LIBRARY.impl(CONVOLUTION, _convolution, "CPU")
