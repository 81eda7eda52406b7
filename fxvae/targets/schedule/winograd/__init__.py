"""Runs the ops of ``ir/winograd.py`` on a CPU, with one C++ kernel that serves every form and size.

The products are small matrix multiplications, whose weights outgrow the caches. A library is fast
at those only with weights that were packed for one size of input. This kernel's serve all sizes,
and its transforms never leave the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.winograd import Axis
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, LIBRARY, WEIGHTS, Form, Layer, empty_output, layer_for
from fxvae.targets.schedule.winograd.spoilt import add_directly
from fxvae.targets.schedule.winograd.sums import transforms

_PARAMETERS = [
    "const int64_t*",
    "const uint8_t*",
    *["const float*"] * 4,
    "float*",
    "float*",
    "uint8_t*",
]
_AXES = 4


@cache
def load_kernel() -> Callable[[list[Tensor]], object]:
    """Compile the kernel, unless a cache has it."""
    from fxvae.targets.schedule.kernel_cache import handwritten_kernel  # Whose package calls this.

    source = files(__name__).joinpath("kernel.cpp").read_text("utf-8")
    return handwritten_kernel(_PARAMETERS, source)


def pack_weights(weight: Tensor, stride: Sequence[int], transposed: bool, form: Form) -> Tensor:
    layer = layer_for(weight, stride, transposed, form)
    _, panels, _, width = layer.packed_shape
    padded = weight.new_zeros(panels * width, layer.input.shape[1], *layer.taps)
    padded[: layer.channels] = weight.transpose(0, 1) if transposed else weight
    matrices = {dim: a.algorithm.weigh for dim, a in enumerate(layer.axes, 3) if a.algorithm}
    direct = [dim for dim in range(3, weight.ndim + 1) if dim not in matrices]
    taps = padded.unflatten(0, (panels, width))
    taps = (taps.flip(direct) if transposed else taps).permute(*matrices, 0, *direct, 2, 1)
    taps = taps.contiguous().view(-1, *layer.packed_shape[1:])
    packed = weight.new_zeros(layer.packed_shape)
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
) -> None:
    """Write the result to ``out``, which may be ``addend``. Channels must have a stride of 1."""
    shapes = tuple(Axis(0, 0, axis.step, axis.taps, axis.stride) for axis in layer.axes)
    sums, *counts = transforms(shapes, bias is not None, addend is not None)
    addend = out if addend is None else addend  # No sum reads what is missing.
    strip = workspace.numel() // layer.floats_per_tile
    numbers = torch.tensor([*describe(layer, x, out, addend), strip, *counts], device="cpu")
    bias = out if bias is None else bias.contiguous()
    spoilt = torch.zeros(layer.tiles, dtype=torch.uint8, device="cpu")
    load_kernel()([numbers, sums, x, weights, bias, addend, out, workspace, spoilt])
    if spoilt.any():
        add_directly(layer, spoilt, x, weights, out)


def describe(layer: Layer, *tensors: Tensor) -> list[int]:
    """The start of ``struct Layer`` of kernel.cpp, given the input, the output and the addend."""
    batch, channels, *_ = layer.input.shape
    axes = {0: Axis(batch, batch), **dict(enumerate(layer.axes, 2))}
    numbers: list[int] = []
    for dim, axis in [*[(0, Axis(1, 1))] * (_AXES - len(axes)), *axes.items()]:
        numbers += axis.tiles, axis.step, axis.reads, axis.first_input, axis.inputs
        numbers += axis.makes, axis.first_output, axis.outputs, *(x.stride(dim) for x in tensors)
    return [*numbers, channels, layer.channels, *layer.packed_shape]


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
