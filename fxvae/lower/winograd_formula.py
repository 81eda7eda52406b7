"""Writes a Winograd convolution around one grouped convolution of the library.

Each transformed dim is spread into the channels. The library then makes all products, and they are
combined back into that dim. Where the target fuses, a layer takes one more kernel than a direct one
that goes through all of its activations::

    norm, SiLU, largest of each pixel → spread → convolution → combine, bias, sum, next statistics

The spread cannot join the kernel before it, because it scales by the largest value of all.

The transforms mix all inputs of a tile, and a graph cannot branch on values. So pixels that are not
finite are set to zero first, and the outputs whose own window holds one are set to NaN afterwards.

Spatial dims count from the end here, so that a picture may also be the only frame of a video.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from fxvae.geometry.indices import along
from fxvae.geometry.winograd import Axis
from fxvae.ir.builder import as_dtype, proxy_type
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import Layer
from fxvae.ir.winograd_combine import COMBINE, combined, times
from fxvae.lower.winograd_largest import largest_at_source, largest_of_pixels
from fxvae.partition.strategies.formulas import accumulation_dtype

#: Op by op, an input is divided into strips of this many bytes, and into no more strips than this.
_STRIP_BYTES, _MOST_STRIPS = 2**22, 6
#: Fused, it is divided only so that the library gets no more than about this many elements.
_STRIP_ELEMENTS = 2**30
#: A fused kernel loads this many channels at once, so each product must start at a multiple.
_VECTOR = 8
#: For float16, inputs are scaled to at most 2⁵, which spreading raises to less than 2⁸. The weights
#: of each product are scaled to sum to at most 2⁷. So no product can reach the largest float16.
_INPUT_BITS, _WEIGHT_BITS = 5, 7
#: For wider dtypes, inputs are scaled only if they pass 2⁶⁴, lest a transform overflow.
_WIDE_INPUT_BITS = 64


def product_dtype(x: TensorType) -> torch.dtype:
    """The dtype of operands and products. bfloat16 has too few digits for them."""
    is_half = x.dtype.itemsize < 4 and x.device.type != "cpu"
    return torch.float16 if is_half else accumulation_dtype(x.dtype)


def is_frame_of(video: fx.Node, picture: fx.Node) -> bool:
    """Whether a node is a reshape of its operand that only adds or drops a dim of one frame."""
    if max(video, picture).target is not aten.reshape.default:
        return False
    shape = type_of(picture).shape
    return type_of(video).shape == (*shape[:2], 1, *shape[2:])


class _Inspection(NamedTuple):
    """What follows from the largest magnitude in each pixel of an input."""

    #: For each pixel, whether it is not finite; and NaN if so, and else 0.
    is_bad: Any
    poison: Any
    #: The power of two by which the other pixels are divided, and 1 over it.
    scale: Any
    inverse: Any


@dataclass(frozen=True)
class Formula:
    """A layer that is not transposed, with its products in ``dtype``."""

    layer: Layer
    dtype: torch.dtype
    #: Whether the target schedules the graph, and so fuses ``COMBINE``.
    is_fused: bool = False
    #: Whether the result gets a dim of one frame. No fusion reaches across a reshape that adds it.
    is_frame: bool = False

    def __call__(self, x: Any, weight: Any, bias: Any) -> Any:
        axes, (weight, scales) = self.layer.axes, self._transformed(weight)
        if x.node.target is aten.reshape.default and is_frame_of(x.node.args[0], x.node):
            x = x.tracer.proxy(x.node.args[0])
        rows, strips = -min(len(axes), 2), []
        count = min(self._strips, axes[rows].tiles)
        for start, axis in axes[rows].strips(count):
            own = along(axes, len(axes) + rows, axis)
            y = self._strip(own, _span(x, rows, start, axis.inputs), weight, scales, bias)
            strips.append(y)
        return aten.cat.default(strips, rows) if count > 1 else strips[0]

    @property
    def _strips(self) -> int:
        layer = self.layer
        if not self.is_fused:
            return min(-(-layer.input.nbytes // _STRIP_BYTES), _MOST_STRIPS)
        elements = layer.tiles * layer.products * max(layer.input.shape[1], layer.channels)
        return -(-elements // _STRIP_ELEMENTS)

    def _transformed(self, weight: Any) -> tuple[Any, Any]:
        """The kernel of the grouped convolution, and any factor for each channel of the layer."""
        x, scales = as_dtype(weight, accumulation_dtype(self.dtype)), None
        for dim, axis in _by_dim(self.layer.axes):
            if axis.algorithm:
                taps = [aten.slice.Tensor(x, dim, i, i + 1) for i in range(axis.taps)]
                x = aten.cat.default(times(axis.algorithm.weigh, taps))
        if self.dtype == torch.float16:
            rows = aten.reshape.default(x, [self.layer.products, self.layer.channels, -1])
            sums = aten.sum.dim_IntList(aten.abs.default(rows), [2], True)
            scales = _scale_for(aten.amax.default(sums, [0], True), _WEIGHT_BITS)
            x = aten.reshape.default(aten.div.Tensor(rows, scales), proxy_type(x).shape)
            scales = as_dtype(scales, torch.bfloat16)  # Exact, and as small as the weights.
        return as_dtype(x, self.dtype), scales

    def _strip(self, axes: Sequence[Axis], x: Any, weight: Any, scales: Any, bias: Any) -> Any:
        margins = [_margins(axis) for axis in axes]
        # The library pads only what stays direct, and both ends alike.
        padding = [0 if axis.algorithm else min(m) for axis, m in zip(axes, margins, strict=True)]
        largest = largest_at_source(x) if self.is_fused else largest_of_pixels(x)
        is_bad, poison, scale, inverse = self._inspected(_padded(largest, margins))
        for dim, left_out in _by_dim(padding):
            is_bad = _span(is_bad, dim, left_out, proxy_type(is_bad).shape[dim] - 2 * left_out)
        x = _padded(x, [(a - p, b - p) for (a, b), p in zip(margins, padding, strict=True)])
        x = self._spread(axes, x, is_bad, inverse)

        pool = getattr(aten, f"avg_pool{len(axes)}d").default
        groups, ones, zeros = self.layer.products, [1] * len(axes), [0] * len(axes)
        poison = pool(_with_dims(poison, len(axes)), [axis.taps for axis in axes], ones)
        settings = ones, padding, ones, False, zeros, groups
        x = aten.convolution.default(_with_dims(x, len(axes)), weight, None, *settings)
        x, poison = (_with_dims(each, len(axes) + self.is_frame) for each in (x, poison))

        by_channel = [-1, *[1] * (proxy_type(x).ndim - 2)]
        y = self._combined(axes, x)
        if scales is not None:
            y = aten.mul.Tensor(y, aten.reshape.default(scales, by_channel))
        y = aten.addcmul.default(poison, y, aten.reshape.default(scale, [1]))
        if bias is not None:
            y = aten.add.Tensor(y, aten.reshape.default(bias, by_channel))
        y = as_dtype(y, self.layer.input.dtype)
        for dim, axis in _by_dim(axes):
            y = _span(y, dim, 0, axis.outputs)
        return y

    def _inspected(self, largest: Any) -> _Inspection:
        given, wide = torch.finfo(self.layer.input.dtype), accumulation_dtype(self.dtype)
        # A fused kernel may not have rounded yet. From here on, half precision rounds to infinity.
        overflow = given.max * (1 + given.eps / 4) if given.bits < 32 else math.inf
        largest = as_dtype(largest, wide)
        marked = aten.masked_fill.Scalar(largest, aten.ge.Scalar(largest, overflow), math.nan)
        is_bad, poison = aten.ne.Tensor(marked, marked), aten.sub.Tensor(marked, marked)
        good = aten.masked_fill.Scalar(largest, is_bad, 0)
        peak = aten.amax.default(good, list(range(proxy_type(good).ndim)), True)
        if self.dtype == torch.float16:
            scale = _scale_for(peak, _INPUT_BITS)
        else:
            peak = aten.clamp_min.default(peak, 2.0**_WIDE_INPUT_BITS)
            scale = _scale_for(peak, _WIDE_INPUT_BITS)
        return _Inspection(is_bad, poison, scale, aten.reciprocal.default(scale))

    def _spread(self, axes: Sequence[Axis], x: Any, is_bad: Any, factor: Any) -> Any:
        """The operands. All arithmetic follows the slices, and so is one fusion for each dim."""
        transformed = [(dim, axis) for dim, axis in _by_dim(axes) if axis.algorithm]
        for dim, axis in transformed:
            assert axis.algorithm
            inputs = _reads(x, dim, axis)
            if dim == transformed[0][0]:
                wide = (as_dtype(each, accumulation_dtype(self.dtype)) for each in inputs)
                pairs = zip(wide, _reads(is_bad, dim, axis), strict=True)
                inputs = [aten.mul.Tensor(aten.masked_fill.Scalar(*p, 0), factor) for p in pairs]
            operands = times(axis.algorithm.spread, inputs)
            x = aten.cat.default([as_dtype(each, self.dtype) for each in operands], 1)
        return x

    def _combined(self, axes: Sequence[Axis], x: Any) -> Any:
        is_one_op = self.is_fused and len(axes) > 1 and self.layer.channels % _VECTOR == 0
        for dim, axis in reversed(_by_dim(axes)):
            if axis.algorithm and is_one_op:
                x = COMBINE(x, dim, axis.step, axis.taps)
            elif axis.algorithm:
                x = as_dtype(x, accumulation_dtype(self.dtype))
                x = combined(x, proxy_type(x).shape, dim, axis.step, axis.taps)
        return x


def _by_dim(each: Sequence[Any]) -> list[tuple[int, Any]]:
    return list(enumerate(each, -len(each)))


def _margins(axis: Axis) -> tuple[int, int]:
    """How far the tiles reach before the input, and past it."""
    reach = axis.first_input + (axis.tiles - 1) * axis.step + axis.reads
    return -axis.first_input, reach - axis.inputs


def _padded(x: Any, margins: Sequence[tuple[int, int]]) -> Any:
    amounts = [amount for both in reversed(margins) for amount in both]
    return aten.constant_pad_nd.default(x, amounts) if any(amounts) else x


def _span(x: Any, dim: int, start: int, size: int) -> Any:
    is_whole = size == proxy_type(x).shape[dim]
    return x if is_whole else aten.slice.Tensor(x, dim, start, start + size)


def _reads(x: Any, dim: int, axis: Axis) -> list[Any]:
    """The first input of every tile, the second, and so on."""
    last = (axis.tiles - 1) * axis.step
    return [aten.slice.Tensor(x, dim, i, i + last + 1, axis.step) for i in range(axis.reads)]


def _with_dims(x: Any, count: int) -> Any:
    """Add or drop a dim of one frame, so that there are ``count`` spatial dims."""
    batch, channels, *sizes = proxy_type(x).shape
    if len(sizes) == count:
        return x
    return aten.reshape.default(x, [batch, channels, *[1, *sizes][-count:]])


def _scale_for(largest: Any, bits: int) -> Any:
    """The power of two by which to divide, so that ``largest`` becomes at most ``2**bits``."""
    exponent = aten.ceil.default(aten.log2.default(aten.clamp_min.default(largest, 2.0**-50)))
    return aten.pow.Scalar(2.0, aten.sub.Tensor(exponent, bits))
