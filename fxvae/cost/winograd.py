"""Chooses a Winograd form for each convolution, or leaves it direct.

The choice never depends on rows or columns. So all ranks and all bands make the same one, and one
set of transformed weights serves every size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, filterfalse, pairwise, product

import torch
from torch import fx

from fxvae.cost.hardware import HARDWARE
from fxvae.geometry.window import per_dim
from fxvae.geometry.winograd import TILES
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments
from fxvae.ir.winograd import Form, Layer

# The CPU's kernel, in multiply-adds of a direct convolution. bench/test_winograd.py measures it.
#: What transforming one number of an operand or a product costs.
_TRANSFORM = 21
#: Auto takes a form that is predicted to need at most this share of the direct time.
_WORTHWHILE = 0.75
#: With fewer input channels, the overhead of a tile outweighs its arithmetic.
_FEWEST_CHANNELS = 64
#: A layer's transformed weights take at most this many bytes, or this many times its own.
_MOST_BYTES, _MOST_GROWTH = 50 * 2**20, 2.5
#: Rounding errors grow by about half with each unit in the sum of a form's tile sizes. With this
#: one, F(4×4×6) is the largest, and rounds as F(6×6) does: by 4e-6 in the root mean square.
_LARGEST_SUM = 14
#: Stands for a size that the choice must not see. Every tile size divides it.
_ANY = 120


@dataclass(frozen=True)
class Forms:
    """Makes that choice."""

    #: Whether every convolution that has a form gets one, and not only those that gain by it.
    is_forced: bool
    #: Whether float32 runs on the CPU's own kernel. All else is written in ATen ops.
    has_kernel: bool
    #: Whether every rank has all frames, so that their number may count.
    sees_frames: bool
    #: The name of the compiler, on which a form's time depends too.
    compiler: str = ""
    #: The form that tuning has found fastest, by :meth:`kind`.
    measured: Mapping[str, Form] = field(default_factory=dict)
    #: Whether the target fuses the transforms around the library's convolution.
    is_fused: bool = False

    def uses_kernel(self, layer: Layer) -> bool:
        return self.has_kernel and layer.input.dtype == torch.float32

    def layer(self, conv: fx.Node) -> Layer | None:
        """A call of ``aten.convolution`` in the chosen form, or None if it stays direct."""
        if not (direct := direct_layer(conv)):
            return None
        general = self._at_any_size(direct)
        if not self.is_forced and (form := self.measured.get(self.kind(direct))):
            chosen = next((each for each in self.candidates(direct) if each.form == form), None)
        elif self.uses_kernel(direct):
            is_open = self.is_forced or is_measured_cpu()
            chosen = _fastest(general, self.is_forced) if is_open else None
        else:
            chosen = _for_library(general) if self.is_forced else None
        return chosen and replace(chosen, input=direct.input)

    def candidates(self, direct: Layer) -> list[Layer]:
        """The forms that tuning may choose for a layer, those predicted to be fastest first."""
        general = self._at_any_size(direct)
        if self.uses_kernel(direct):
            return sorted(filterfalse(_is_heavy, every_form(general)), key=predicted_share)
        return list(filter(None, [_for_library(general)]))

    def kind(self, layer: Layer) -> str:
        """A name that is equal for the layers which get one form, in any process."""
        x, way = self._at_any_size(layer).input, "kernel" if self.uses_kernel(layer) else "library"
        sizes = layer.channels, layer.taps, layer.stride, layer.transposed, layer.upsamples
        return f"{x} {sizes} {self.compiler} {way}"

    def name(self, layer: Layer) -> str:
        """The name of a kind of layer in one form."""
        return f"{self.kind(layer)} {layer.form}"

    def _at_any_size(self, layer: Layer) -> Layer:
        _, channels, *sizes = layer.input.shape
        frames = sizes[:-2] if self.sees_frames else []
        shape = 1, channels, *frames, *[_ANY] * (len(sizes) - len(frames))
        return replace(layer, input=replace(layer.input, shape=shape))


def is_measured_cpu() -> bool:
    """Whether this machine's instruction set is one on which the kernel has been timed."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def direct_layer(conv: fx.Node) -> Layer | None:
    """A call of ``aten.convolution`` with tiles of 1, unless it is of a kind that has no form."""
    args = arguments(conv)
    x, (_, _, *taps) = type_of(args["input"]), type_of(args["weight"]).shape
    stride, padding = (per_dim(args[name], len(taps)) for name in ("stride", "padding"))
    is_plain = args["groups"] == max(args["dilation"]) == 1 and not any(args["output_padding"])
    if not is_plain or not x.dtype.is_floating_point or not x.numel * type_of(conv).numel:
        return None
    settings = type_of(conv).shape[1], taps, stride, padding, args["transposed"], [1] * len(taps)
    return Layer.of(x, (*settings, info_of(conv).upsamples))


def every_form(direct: Layer) -> Iterator[Layer]:
    """The layer in each form that it has."""

    def tiles(taps: int, stride: int) -> tuple[int, ...]:
        if stride == 1:
            return 1, *TILES.get((taps, 1), ())
        return TILES.get((taps, stride), ()) if direct.transposed else ()

    forms = product(*map(tiles, direct.taps, direct.stride))
    return (replace(direct, form=form) for form in forms if len(form) < sum(form) <= _LARGEST_SUM)


def predicted_share(layer: Layer) -> float:
    """The time of a layer on the CPU's kernel, as a share of the time of a direct convolution."""
    products, depth, channels = layer.products, layer.depth, layer.padded_channels
    transformed = layer.operands * depth + products * channels
    per_tile = products * depth * channels + _TRANSFORM * transformed
    taps = math.prod(layer.taps) / math.prod(layer.stride)
    direct = layer.output.numel / layer.channels * taps * layer.input.shape[1] * channels
    return layer.tiles * per_tile / direct


def library_passes(layer: Layer, is_alone: bool = False) -> tuple[float, float]:
    """How many times more than a direct one the library's form moves its input, and its output.

    A layer that ``is_alone`` has no kernels around it that could take in a part of the form.
    """
    growth = (axis.products / axis.makes for axis in layer.axes if axis.algorithm)
    sizes = list(accumulate(growth, operator.mul, initial=1.0))
    # Each transform reads one size and writes the next, and the library moves the last one.
    each = sum(map(sum, pairwise(sizes))) + sizes[-1] - 1
    # Fused, the input is scanned and padded as it is made, and the output is not read again.
    return (each + 3, each) if is_alone else (each, each - 1)


def library_share(layer: Layer, is_alone: bool = False) -> float:
    """The time of the library's form on an accelerator, as a share of a direct convolution's."""
    hardware, (inputs, outputs) = HARDWARE["accelerator"], library_passes(layer, is_alone)
    moved = inputs * layer.input.nbytes + outputs * layer.output.nbytes
    direct = layer.output.numel * layer.input.shape[1] * math.prod(layer.taps)
    products = layer.tiles * layer.products * layer.depth * layer.channels
    per_byte = hardware.multiply_adds_per_second / hardware.memory_bytes_per_second
    return (products + moved * per_byte) / direct


def _is_heavy(layer: Layer) -> bool:
    own = layer.channels * layer.input.shape[1] * math.prod(layer.taps)
    return math.prod(layer.packed_shape) > max(_MOST_BYTES / 4, _MOST_GROWTH * own)


@lru_cache(maxsize=1024)
def _fastest(direct: Layer, is_forced: bool) -> Layer | None:
    best = min(every_form(direct), key=lambda f: (_is_heavy(f), predicted_share(f)), default=None)
    if is_forced or not best:
        return best
    is_wide = direct.input.shape[1] >= _FEWEST_CHANNELS
    pays = is_wide and not _is_heavy(best) and predicted_share(best) <= _WORTHWHILE
    return best if pays else None


def _for_library(direct: Layer) -> Layer | None:
    """Along time and rows, so that the library still slides its window along the columns.

    Half precision has the digits for only one transform.
    """
    if direct.transposed or max(direct.stride) > 1:
        return None
    dims = [dim for dim, axis in enumerate(direct.axes) if axis.taps == 3 and axis.outputs > 1]
    outer = [dim for dim in dims if dim < len(direct.axes) - 1] or dims
    chosen = outer[: 1 if direct.input.dtype.itemsize < 4 else 2]
    tiles = (4 if axis.outputs > 2 else 2 for axis in direct.axes)
    form = tuple(tile if dim in chosen else 1 for dim, tile in enumerate(tiles))
    return replace(direct, form=form) if chosen else None
