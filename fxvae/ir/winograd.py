"""A convolution in Winograd form, and the ops that stand for one on a CPU's own kernel.

A *form* has a tile size for each spatial dim, which is 1 where the dim stays direct. The inputs of
a tile are *spread* into operands. Each is multiplied with its own transformed weights, which gives
a *product*. The products are *combined* into the tile's outputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.geometry.indices import Shape
from fxvae.geometry.winograd import Axis
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments
from fxvae.ir.types import TensorType

Form = tuple[int, ...]

#: The floats in a cache line. The CPU's kernel takes output channels in panels of this width.
_LINE = 16


@dataclass(frozen=True)
class Layer:
    """The sizes of a convolution, and a form for it."""

    input: TensorType
    #: Of the output.
    channels: int
    taps: Shape
    stride: Shape
    padding: Shape
    transposed: bool
    form: Form
    #: Whether it is a convolution with the upsampling before it folded in.
    upsamples: bool = False

    @staticmethod
    def of(x: TensorType, settings: Sequence[Any]) -> Layer:
        """From an op's arguments, which are the other fields in their order."""
        values: list[Any] = [tuple(v) if isinstance(v, Sequence) else v for v in settings]
        return Layer(x, *values)

    @property
    def settings(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self)[1:])

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """One for each spatial dim."""
        dims = zip(
            self.input.shape[2:], self.form, self.taps, self.stride, self.padding, strict=True
        )
        axes = (Axis.of(*dim, self.transposed) for dim in dims)
        return tuple(replace(axis, upsamples=self.upsamples) for axis in axes)

    @property
    def output(self) -> TensorType:
        shape = self.input.shape[0], self.channels, *(axis.outputs for axis in self.axes)
        return TensorType(shape, self.input.dtype, self.input.device)

    @property
    def tiles(self) -> int:
        return self.input.shape[0] * math.prod(axis.tiles for axis in self.axes)

    @property
    def products(self) -> int:
        return math.prod(axis.products for axis in self.axes)

    @property
    def depth(self) -> int:
        """How many terms each channel of a product sums."""
        return self.input.shape[1] * math.prod(axis.direct_taps for axis in self.axes)

    @property
    def operands(self) -> int:
        return math.prod(axis.operands for axis in self.axes)

    @property
    def padded_channels(self) -> int:
        return -(-self.channels // _LINE) * _LINE

    @property
    def packed_shape(self) -> Shape:
        """That of the weights for the CPU's kernel, which hold the channels in panels."""
        return self.products, self.padded_channels // _LINE, self.depth, _LINE

    @property
    def operand_stride(self) -> int:
        """An odd number of cache lines, so that operands fall in different sets of the cache."""
        return _in_odd_lines(self.depth)

    @cached_property
    def floats_per_tile(self) -> int:
        """What the products and operands of one tile take in the CPU's kernel."""
        products = self.products * self.padded_channels
        return _in_odd_lines(products + self.operands * self.operand_stride)

    def __str__(self) -> str:
        """Such as ``F(4×4, 3×3)``: the outputs of a tile, and the taps that each of them sums."""
        axes = [axis for axis in self.axes if axis.taps > 1]
        sizes = [axis.step for axis in axes], [axis.reads - axis.step + 1 for axis in axes]
        return "F({}, {})".format(*("×".join(map(str, each)) for each in sizes))


def _in_odd_lines(floats: int) -> int:
    return (-(-floats // _LINE) | 1) * _LINE


def layer_of(node: fx.Node) -> Layer:
    """The layer that a call of ``CONVOLUTION`` computes."""
    return Layer.of(type_of(node.all_input_nodes[0]), node.args[5:])


def workspace_of(node: fx.Node) -> TensorType:
    """What a call of ``CONVOLUTION`` holds while it runs."""
    floats = arguments(node)["strip"] * layer_of(node).floats_per_tile
    return TensorType((floats,), torch.float32, type_of(node).device)


def layer_for(
    weight: Tensor, stride: Sequence[int], transposed: bool, form: Form, upsamples: bool = False
) -> Layer:
    """The layer of a weight, over the smallest input. Its size means nothing to the weights."""
    first, second, *taps = weight.shape
    inputs, channels = (first, second) if transposed else (second, first)
    x = TensorType((1, inputs, *taps), weight.dtype, weight.device)
    return Layer.of(x, (channels, taps, stride, [0] * len(taps), transposed, form, upsamples))


def empty_output(x: Tensor, layer: Layer) -> Tensor:
    """Memory for a layer's result, with the channels innermost."""
    order = 0, *range(2, x.ndim), 1
    return torch.empty_permuted(layer.output.shape, order, dtype=x.dtype, device=x.device)


LIBRARY = torch.library.Library("fxvae", "FRAGMENT")
LIBRARY.define(
    "winograd_weights(Tensor weight, int[] stride, bool transposed, int[] form, "
    "bool upsamples=False) -> Tensor"
)
LIBRARY.define(
    "winograd_convolution(Tensor input, Tensor weights, Tensor? bias, Tensor? addend, int strip, "
    "int channels, int[] taps, int[] stride, int[] padding, bool transposed, int[] form, "
    "bool upsamples=False) -> Tensor"
)
LIBRARY.define("winograd_moments(Tensor result) -> (Tensor, Tensor)")
#: Transforms the weight of a convolution, and packs it for ``CONVOLUTION``.
WEIGHTS = torch.ops.fxvae.winograd_weights.default
#: Convolves ``strip`` tiles at a time, and adds ``bias`` and ``addend``. It takes float32 on a CPU.
CONVOLUTION = torch.ops.fxvae.winograd_convolution.default
#: In a schedule, the variance and mean of each channel of its result, which it takes on the way.
MOMENTS = torch.ops.fxvae.winograd_moments.default


def _packed(weight: Tensor, *settings: Any) -> Tensor:
    return weight.new_empty(layer_for(weight, *settings).packed_shape)


def _convolved(x: Tensor, *others: Any) -> Tensor:
    return empty_output(x, Layer.of(TensorType.of(x), others[4:]))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(x, list(range(2, x.ndim)), correction=0, keepdim=True)


torch.library.register_fake(MOMENTS, _moments, lib=LIBRARY)
torch.library.register_fake(WEIGHTS, _packed, lib=LIBRARY)
torch.library.register_fake(CONVOLUTION, _convolved, lib=LIBRARY)
