"""Rewrites convolution, padding, pooling and resizing into forms that GE converts.

A native op is used wherever one fits, and an index gather only as a last resort.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fxvae.geometry.window import per_dim
from fxvae.ir.ops import aten
from fxvae.targets.ascend.legalize import Ints, Rewrites

REWRITES = Rewrites()


@REWRITES.of(aten.convolution.default)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    """Give each argument one value per dim, as the converter expects.

    Padding as wide as the kernel becomes an explicit pad, because Conv3D does not support it.
    """
    stride, padding, dilation, output_padding = (
        per_dim(values, x.dim() - 2) for values in (stride, padding, dilation, output_padding)
    )
    if not transposed and any(p >= k for p, k in zip(padding, weight.shape[2:], strict=True)):
        x, padding = torch.constant_pad_nd(x, _both_sides(padding)), [0] * len(padding)
    return torch.convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups
    )


@REWRITES.of(aten.constant_pad_nd.default)
def _constant_pad(x: Tensor, widths: Ints, value: float = 0) -> Tensor:
    x, widths = _crop(x, widths)
    if x.numel() == 0:
        return x.new_full(aten.constant_pad_nd(x, widths).shape, value)
    return torch.constant_pad_nd(x, widths, value) if any(widths) else x


@REWRITES.of(aten.pad.default)
def _pad(x: Tensor, widths: Ints, mode: str = "constant", value: float | None = None) -> Tensor:
    """Pad by concatenating the tensor with slices of itself, in every mode but constant."""
    if mode == "constant":
        return torch.constant_pad_nd(x, widths, value or 0)
    for index, (low, high) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = x.dim() - 1 - index
        size, before, after = x.size(dim), max(low, 0), max(high, 0)
        if mode == "reflect":
            head = x.narrow(dim, 1, before).flip(dim)
            tail = x.narrow(dim, size - 1 - after, after).flip(dim)
        elif mode == "replicate":
            head = _stretch(x.narrow(dim, 0, 1), dim, before)
            tail = _stretch(x.narrow(dim, size - 1, 1), dim, after)
        else:
            head, tail = x.narrow(dim, size - before, before), x.narrow(dim, 0, after)
        x = torch.cat([head, x, tail], dim).narrow(dim, before - low, low + size + high)
    return x


@REWRITES.of(aten.avg_pool2d.default)
def _avg_pool2d(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """Make counted padding explicit, because in float16 the converter never counts it."""
    out = torch.nn.functional.avg_pool2d(
        x, list(kernel), list(stride), list(padding), ceil_mode, count_include_pad, divisor
    )
    if not (count_include_pad and any(padding)):
        return out
    x = torch.constant_pad_nd(x, _both_sides(per_dim(padding, 2)))
    # With ceil_mode, one more window may now start inside the padding.
    wide: Tensor = aten.avg_pool2d.default(x, kernel, stride, [0, 0], ceil_mode, False, divisor)
    return wide[..., : out.size(-2), : out.size(-1)]


@REWRITES.of(aten.avg_pool3d.default)
def _avg_pool3d(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """Pool within each frame and then across frames, both with the 2D op."""
    k, s, p = (per_dim(values, 3) for values in (kernel, stride or kernel, padding))
    *batch, frames, height, width = x.shape
    x = x.reshape(-1, frames, height, width)
    flags = ceil_mode, count_include_pad
    if (k[1:], s[1:], divisor) != ([1, 1], [1, 1], None):
        x = aten.avg_pool2d.default(x, k[1:], s[1:], p[1:], *flags, divisor)
    height, width = x.shape[-2:]
    if (k[0], s[0]) != (1, 1):
        x = x.reshape(1, -1, frames, height * width)
        x = aten.avg_pool2d.default(x, [k[0], 1], [s[0], 1], [p[0], 0], *flags, divisor and 1)
    return x.reshape(*batch, -1, height, width)


def _nearest(
    x: Tensor, size: Ints | None, scales: Sequence[float] | None, *, exact: bool
) -> Tensor:
    """Resize each dim by the cheapest op that picks the same elements."""
    factors = [1] * x.dim()
    for dim in range(2, x.dim()):
        length, scale = x.size(dim), scales[dim - 2] if scales else None
        count = size[dim - 2] if size else math.floor(length * (scale or 1))
        sources = _nearest_sources(length, count, scale, exact)
        step = sources[1] - sources[0] if count > 1 else 1
        if count % length == 0 and sources == [i * length // count for i in range(count)]:
            factors[dim] = count // length
        elif step and sources == list(range(sources[0], sources[-1] + 1, step)):
            x = aten.slice.Tensor(x, dim, sources[0], sources[-1] + 1, step)
        else:
            x = x.index_select(dim, torch.tensor(sources))
    # Repeat frames first, while they are small. The 2D op sees them as rows, and later as channels.
    if x.dim() == 5:
        x = _enlarge(x.flatten(3), factors[2], 1).unflatten(3, x.shape[3:])
    return _enlarge(x, *factors[-2:])


def _nearest_sources(length: int, count: int, scale: float | None, exact: bool) -> list[int]:
    """Return the input index of each output. It is computed in float32, as in torch's kernels."""
    ratio = np.float32(1 / scale) if scale else np.float32(length) / np.float32(count)
    positions = (np.arange(count, dtype=np.float32) + np.float32(exact / 2)) * ratio
    return [min(int(position), length - 1) for position in positions]


def _enlarge(x: Tensor, rows: int, columns: int) -> Tensor:
    """Repeat each element of the last two dims."""
    if rows == columns == 1:
        return x
    *batch, height, width = x.shape
    size = [height * rows, width * columns]
    out: Tensor = aten.upsample_nearest2d.default(x.reshape(1, -1, height, width), size)
    return out.reshape(*batch, *size)


def _crop(x: Tensor, widths: Ints) -> tuple[Tensor, Ints]:
    """Apply the negative widths, and return the others."""
    for index, (low, high) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        start, stop = max(-low, 0), x.size(-1 - index) + min(high, 0)
        x = aten.slice.Tensor(x, -1 - index, start, stop)
    return x, [max(width, 0) for width in widths]


def _stretch(x: Tensor, dim: int, size: int) -> Tensor:
    return x.expand(*x.shape[:dim], size, *x.shape[dim + 1 :])


def _both_sides(padding: Ints) -> list[int]:
    return [width for width in reversed(padding) for _ in range(2)]


for _dims in ("1d", "2d", "3d"):
    REWRITES[getattr(aten, f"reflection_pad{_dims}").default] = partial(_pad, mode="reflect")
    REWRITES[getattr(aten, f"replication_pad{_dims}").default] = partial(_pad, mode="replicate")
    REWRITES[getattr(aten, f"upsample_nearest{_dims}").vec] = partial(_nearest, exact=False)
    REWRITES[getattr(aten, f"_upsample_nearest_exact{_dims}").vec] = partial(_nearest, exact=True)
