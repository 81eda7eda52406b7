"""Convolves directly the tiles that the kernel has left out for a NaN, an infinity or an overflow.

Only the outputs whose own window holds such a value are then not finite, as in eager.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from fxvae.ir.winograd import Layer

#: How many tiles go to the library at once.
_BATCH = 64


def add_directly(layer: Layer, spoilt: Tensor, x: Tensor, packed: Tensor, out: Tensor) -> None:
    """Add the convolution of ``x`` to the tiles of ``out`` that ``spoilt`` marks."""
    axes, weight = layer.axes, unpack_weights(layer, packed)
    # A transposed convolution trims what spills over the tile.
    padding = [axis.taps - axis.stride if layer.transposed else 0 for axis in axes]
    settings = layer.stride, padding, [1] * len(axes), layer.transposed, [0] * len(axes), 1
    reading = [(a.first_input, a.step, a.reads, a.inputs) for a in axes]
    making = [(a.first_output, a.makes, a.makes, a.outputs) for a in axes]
    x, out = x.movedim(1, -1), out.movedim(1, -1)
    for tiles in spoilt.view(len(x), *(axis.tiles for axis in axes)).nonzero().split(_BATCH):
        pixels, is_inside = _pixels(tiles, reading)
        inputs = x.new_zeros(*is_inside.shape, x.shape[-1])
        inputs[is_inside] = x[pixels]
        outputs = torch.convolution(inputs.movedim(-1, 1), weight, None, *settings)
        pixels, is_inside = _pixels(tiles, making)
        out[pixels] += outputs.movedim(1, -1)[is_inside]


def unpack_weights(layer: Layer, packed: Tensor) -> Tensor:
    """Recover a convolution's weight, up to rounding. Keeping it would cost every call memory."""
    matrices = {dim: a.algorithm.weigh for dim, a in enumerate(layer.axes) if a.algorithm}
    direct = [dim for dim in range(len(layer.axes)) if dim not in matrices]
    _, panels, _, width = layer.packed_shape
    shape = *map(len, matrices.values()), panels, *(layer.taps[dim] for dim in direct), -1, width
    taps = packed.view(shape)
    for place, weigh in enumerate(matrices.values()):
        matrix = torch.tensor([list(map(float, row)) for row in weigh], dtype=torch.float64)
        inverse = torch.linalg.pinv(matrix).to(packed)
        taps = torch.tensordot(inverse, taps, ([1], [place])).movedim(0, place)
    # From [transformed taps, panels, direct taps, inputs, width] to [outputs, inputs, taps].
    taps = taps.movedim((len(matrices), -1, -2), (0, 1, 2)).flatten(0, 1)[: layer.channels]
    taps = taps.movedim(list(range(2, taps.ndim)), [2 + dim for dim in (*matrices, *direct)])
    return taps.flip([2 + dim for dim in direct]).transpose(0, 1) if layer.transposed else taps


def _pixels(
    tiles: Tensor, spans: Sequence[tuple[int, int, int, int]]
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Index the pixels of some tiles that lie inside a tensor, and say which of all those are.

    A row of ``tiles`` has a tile's place in the batch and along each dim. For each dim, ``spans``
    has where the first tile starts, the step to the next, a tile's length and the tensor's.
    """
    batch, *places = tiles.T.reshape(-1, len(tiles), *[1] * len(spans))
    offsets = torch.meshgrid(
        [torch.arange(length, device=tiles.device) for _, _, length, _ in spans], indexing="ij"
    )
    indices, inside = [], []
    for (first, step, _, size), place, offset in zip(spans, places, offsets, strict=True):
        indices.append(index := first + step * place + offset)
        inside.append((index >= 0) & (index < size))
    is_inside = reduce(torch.logical_and, inside)
    return tuple(index.expand_as(is_inside)[is_inside] for index in (batch, *indices)), is_inside
