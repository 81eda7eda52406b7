"""Expresses a resize along one dim as a weighted sum of inputs, with torch's own weights.

Torch picks the kernel of a resize by device, dtype, memory format and size, and its kernels do not
agree: some round a source index differently, and some treat 1.01 or 2.01 as an integer factor. So
the weights are measured, not derived. A *probe* is a small call that gets the same kernel as the
unsharded tensor would.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, reduce

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices, Shape
from fxvae.ir.ops import aten
from fxvae.ir.types import body_format
from fxvae.support._torch.dispatch import OpOverload, schema_of

#: A probe keeps this many channels. The CPU's kernels for channels-last need more than three.
_CHANNELS = 4
#: A probe of nearest keeps about this many elements across the dim that it probes. The CPU has
#: another kernel for outputs whose height and width add up to 128 at most.
_CROSS_SECTION = 256
#: How many impulses go into one probe.
_BATCH = 128


@dataclass(frozen=True)
class Resize:
    """The call on the unsharded tensor, with everything that may decide its kernel."""

    target: OpOverload
    is_nearest: bool
    channels: int
    #: The spatial sizes before and after.
    sizes: Shape
    new_sizes: Shape
    scales: tuple[float, ...] | None
    align_corners: bool | None
    dtype: torch.dtype
    device: torch.device
    channels_last: bool


@dataclass(frozen=True)
class Taps:
    """Output ``o`` is the sum over ``k`` of ``weights[k, o] * x[indices[k, o]]``."""

    indices: Tensor
    weights: Tensor

    def sources(self, outputs: Indices) -> Indices:
        """Return the inputs that an interval of outputs reads, which include its halo."""
        read = self.indices[:, outputs.start : outputs.stop]
        return Indices.span(int(read.min()), int(read.max()) + 1)

    def local(self, outputs: Indices) -> Taps:
        """Return the taps of some outputs, with indices counted from the first input they read."""
        owned = slice(outputs.start, outputs.stop)
        return Taps(self.indices[:, owned] - self.sources(outputs).start, self.weights[:, owned])


@lru_cache(maxsize=256)
def taps_along(resize: Resize, axis: int) -> Taps:
    """Measure the taps along one of the spatial dims, which count from 0."""
    size, dtype = resize.sizes[axis], torch.promote_types(resize.dtype, torch.float32)
    if resize.is_nearest:  # There is one tap, so resizing the inputs' own indices reveals it.
        numbers = torch.arange(size, dtype=dtype, device="cpu")[None]
        width = round(_CROSS_SECTION ** (1 / max(len(resize.sizes) - 1, 1)))
        indices = _probe(resize, axis, numbers, width).long()
        return Taps(indices, torch.ones_like(indices, dtype=dtype))
    impulses = torch.eye(size, dtype=dtype, device="cpu").split(_BATCH)
    matrix = torch.cat([_probe(resize, axis, some, width=2) for some in impulses])
    touched = (matrix != 0).int()
    first, last = touched.argmax(0), size - 1 - touched.flip(0).argmax(0)
    wanted = first + torch.arange(int((last - first).max()) + 1, device="cpu")[:, None]
    # An output with fewer taps than others shares its last weight among the spare ones. With a
    # weight of 0, they would turn an infinite input into NaN.
    indices, is_last = torch.minimum(wanted, last), wanted >= last
    return Taps(indices, matrix.gather(0, indices) / torch.where(is_last, is_last.sum(0), 1))


def _probe(resize: Resize, axis: int, signals: Tensor, width: int) -> Tensor:
    """Resize each row of ``signals``, laid along ``axis`` of an image, and return the results.

    The image is constant along its other dims, which shrink to ``width``.
    """
    pairs = enumerate(zip(resize.sizes, resize.new_sizes, strict=True))
    shrunk = [pair if own == axis else _shrunk(*pair, width) for own, pair in pairs]
    sizes, new_sizes = zip(*shrunk, strict=True)
    scales = None
    if resize.scales:  # Torch rounds size * scale down.
        scales = [1.0 if new == size else (new + 0.5) / size for size, new in shrunk]
        scales[axis] = resize.scales[axis]
    args: list[object] = [None if scales else list(new_sizes)]
    if resize.align_corners is not None:
        args.append(resize.align_corners)
    if schema_of(resize.target).overload_name == "vec":
        args.append(scales)

    # A plan may be made for a device that this machine lacks.
    is_present = resize.device.type == "cuda" and torch.cuda.is_available()
    image = torch.empty(
        (len(signals), min(resize.channels, _CHANNELS), *sizes),
        dtype=signals.dtype,
        device=resize.device if is_present else "cpu",
        memory_format=body_format(len(sizes) + 2, resize.channels_last),
    )
    image.movedim((0, axis + 2), (-2, -1)).copy_(signals)
    returned = resize.target(image, *args)
    response: Tensor = returned if isinstance(returned, Tensor) else returned[0]
    line = response.movedim((0, axis + 2), (-2, -1))[(0,) * len(sizes)]
    return line.to("cpu", copy=True)


def _shrunk(size: int, new: int, width: int) -> tuple[int, int]:
    """Shrink two sizes to at most ``width``, keeping them equal only if they were."""
    if size != new and min(size, new) >= width:
        return width - 1, width
    return min(size, width), min(new, width)


def apply_taps(
    x: Tensor, dim: int, taps: Taps, ndim: int, dtype: torch.dtype, is_max: bool
) -> Tensor:
    """Resize ``dim`` of a shard. If ``is_max``, an output is the largest of its taps."""
    picked = [aten.index_select.default(x, dim, row) for row in taps.indices]
    if is_max or bool((taps.weights == 1).all() and len(picked) == 1):
        return reduce(_first_maximum, picked)
    shape = [-1 if own == dim else 1 for own in range(ndim)]
    terms = (aten.mul.Tensor(p, w.view(shape)) for p, w in zip(picked, taps.weights, strict=True))
    return aten.to.dtype(reduce(aten.add.Tensor, terms), dtype)


def _first_maximum(a: Tensor, b: Tensor) -> Tensor:
    """Like ``maximum``, which would share the gradient of a tie between the two."""
    return aten.where.self(
        aten.logical_or.default(aten.gt.Tensor(b, a), aten.ne.Tensor(b, b)), b, a
    )
