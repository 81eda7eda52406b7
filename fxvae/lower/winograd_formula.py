"""Writes a Winograd convolution in ATen ops, which any target can compile.

Each transformed dim is spread into the channels. One grouped convolution of the library then makes
all products, and they are combined back into that dim. The transforms are elementwise, so a
compiler fuses them with their neighbours. Large tensors go through strip by strip.

The transforms mix all inputs of a tile, and a graph cannot branch on values. So pixels that are not
finite are set to zero first, and the outputs whose own window holds one are set to NaN afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from fxvae.geometry.winograd import Axis, Matrix
from fxvae.ir.builder import as_dtype, proxy_type
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import Layer
from fxvae.partition.strategies.formulas import accumulation_dtype

#: An input is divided into strips of this many bytes, and into no more strips than this.
_STRIP_BYTES, _MOST_STRIPS = 2**22, 6
#: For float16, inputs are scaled to at most 2⁵, which spreading raises to less than 2⁸. The weights
#: of each product are scaled to sum to at most 2⁷. So no product can reach the largest float16.
_INPUT_BITS, _WEIGHT_BITS = 5, 7
#: For wider dtypes, inputs are scaled only if they pass 2⁶⁴, lest a transform overflow.
_WIDE_INPUT_BITS = 64


def product_dtype(x: TensorType) -> torch.dtype:
    """The dtype of operands and products. bfloat16 has too few digits for them."""
    is_half = x.dtype.itemsize < 4 and x.device.type != "cpu"
    return torch.float16 if is_half else accumulation_dtype(x.dtype)


def convolve(layer: Layer, x: Any, weight: Any, bias: Any, dtype: torch.dtype) -> Any:
    """Compute a layer that is not transposed, with products in ``dtype``."""
    weight, scales = _transformed(layer, weight, dtype)
    rows = max(len(layer.axes) - 2, 0)
    count = min(-(-layer.input.nbytes // _STRIP_BYTES), _MOST_STRIPS, layer.axes[rows].tiles)
    x, strips = _channels_last(x), []
    for start, axis in layer.axes[rows].strips(count):
        axes = *layer.axes[:rows], axis, *layer.axes[rows + 1 :]
        y = _strip(axes, aten.slice.Tensor(x, 1 + rows, start, start + axis.inputs), weight, scales)
        strips.append(as_dtype(y if bias is None else aten.add.Tensor(y, bias), layer.input.dtype))
    return _channels_second(aten.cat.default(strips, 1 + rows) if count > 1 else strips[0])


def _transformed(layer: Layer, weight: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """The kernel of the grouped convolution, and the factor for each channel of its result."""
    x, scales = as_dtype(_channels_last(weight), accumulation_dtype(dtype)), None
    for dim, axis in enumerate(layer.axes, 1):
        if axis.algorithm:
            taps = [aten.slice.Tensor(x, dim, i, i + 1) for i in range(axis.taps)]
            x = aten.cat.default(_times(axis.algorithm.weigh, taps))
    if dtype == torch.float16:
        sums = aten.sum.dim_IntList(aten.abs.default(x), list(range(1, proxy_type(x).ndim)), True)
        scales = _scale_for(sums, _WEIGHT_BITS)
        x = aten.div.Tensor(x, scales)
        scales = as_dtype(
            aten.reshape.default(scales, [-1]), torch.bfloat16
        )  # Exact, and as small.
    return _channels_second(as_dtype(x, dtype)), scales


def _strip(axes: Sequence[Axis], x: Any, weight: Any, scales: Any) -> Any:
    dtype, ones = proxy_type(weight).dtype, [1] * len(axes)
    wide = accumulation_dtype(dtype)
    x, amounts = as_dtype(x, wide), [0, 0]
    padding: list[int] = []
    for axis in reversed(axes):  # The library pads only what stays direct, and both ends alike.
        before = -axis.first_input
        after = (axis.tiles - 1) * axis.step + axis.reads - before - axis.inputs
        padding.insert(0, 0 if axis.algorithm else min(before, after))
        amounts += before - padding[0], after - padding[0]
    if any(amounts):
        x = aten.constant_pad_nd.default(x, amounts)
    largest = aten.amax.default(aten.abs.default(x), [-1], True)
    is_bad = aten.logical_not.default(aten.le.Scalar(largest, torch.finfo(wide).max))
    largest = aten.masked_fill.Scalar(largest, is_bad, 0)
    peak = aten.amax.default(aten.reshape.default(largest, [-1]), [0], True)
    if scales is None:
        own = _scale_for(aten.clamp_min.default(peak, 2.0**_WIDE_INPUT_BITS), _WIDE_INPUT_BITS)
    else:
        own = _scale_for(peak, _INPUT_BITS)
    x = aten.div.Tensor(aten.masked_fill.Scalar(x, is_bad, 0), own)
    for dim, axis in enumerate(axes, 1):
        x = _spread(x, dim, axis)
    groups = proxy_type(x).shape[-1] // proxy_type(weight).shape[1]
    settings = ones, padding, ones, False, [0] * len(axes), groups
    x = aten.convolution.default(_channels_second(as_dtype(x, dtype)), weight, None, *settings)
    x = as_dtype(_channels_last(x), wide)
    x = x if scales is None else aten.mul.Tensor(x, scales)
    for dim, axis in reversed(list(enumerate(axes, 1))):
        x = _combine(x, dim, axis)
    is_spoilt = aten.gt.Scalar(_window_sums(as_dtype(is_bad, wide), axes, padding), 0)
    return aten.masked_fill.Scalar(aten.mul.Tensor(x, own), is_spoilt, math.nan)


def _window_sums(x: Any, axes: Sequence[Axis], padding: Sequence[int]) -> Any:
    """For each output, the sum of ``x`` over the pixels that it reads."""
    if any(padding):
        x = aten.constant_pad_nd.default(x, [0, 0, *(n for p in reversed(padding) for n in (p, p))])
    for dim, axis in enumerate(axes, 1):
        taps = (aten.slice.Tensor(x, dim, i, i + axis.outputs) for i in range(axis.taps))
        x = reduce(aten.add.Tensor, taps)
    return x


def _spread(x: Any, dim: int, axis: Axis) -> Any:
    if not axis.algorithm:
        return x
    last = (axis.tiles - 1) * axis.step
    inputs = [aten.slice.Tensor(x, dim, i, i + last + 1, axis.step) for i in range(axis.reads)]
    return aten.cat.default(_times(axis.algorithm.spread, inputs), -1)


def _combine(x: Any, dim: int, axis: Axis) -> Any:
    if not axis.algorithm:
        return x
    *shape, channels = proxy_type(x).shape
    width = channels // axis.products
    products = [aten.slice.Tensor(x, -1, at, at + width) for at in range(0, channels, width)]
    outputs = [aten.unsqueeze.default(y, dim + 1) for y in _times(axis.algorithm.combine, products)]
    shape[dim] *= axis.makes
    x = aten.reshape.default(aten.cat.default(outputs, dim + 1), [*shape, width])
    return aten.slice.Tensor(x, dim, 0, axis.outputs)


def _times(matrix: Matrix, operands: Sequence[Any]) -> list[Any]:
    """Multiply a matrix with a vector of tensors."""
    sums = []
    for row in matrix:
        terms = [(float(factor), x) for factor, x in zip(row, operands, strict=True) if factor]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else aten.mul.Tensor(total, factor)
        for factor, x in rest:
            total = aten.add.Tensor(total, x, alpha=1 if factor == 1 else factor)
        sums.append(total)
    return sums


def _scale_for(largest: Any, bits: int) -> Any:
    """The power of two by which to divide, so that ``largest`` becomes at most ``2**bits``."""
    exponent = aten.ceil.default(aten.log2.default(aten.clamp_min.default(largest, 2.0**-50)))
    return aten.pow.Scalar(2.0, aten.sub.Tensor(exponent, bits))


def _channels_last(x: Any) -> Any:
    return aten.permute.default(x, [0, *range(2, proxy_type(x).ndim), 1])


def _channels_second(x: Any) -> Any:
    last = proxy_type(x).ndim - 1
    return aten.permute.default(x, [0, last, *range(1, last)])
