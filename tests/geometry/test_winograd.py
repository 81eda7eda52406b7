"""Winograd's matrices, in exact fractions, and the tiles that cover a dim."""

from fractions import Fraction
from itertools import product

import pytest

from fxvae.geometry.winograd import Axis


def times(matrix, vector):
    return [sum(a * b for a, b in zip(row, vector, strict=True)) for row in matrix]


def tiled(axis, inputs, taps):
    spread, weigh, combine = axis.algorithm
    outputs = []
    for tile in range(axis.tiles):
        start = axis.first_input + tile * axis.step
        read = [inputs[i] if 0 <= i < axis.inputs else 0 for i in range(start, start + axis.reads)]
        pairs = zip(times(spread, read), times(weigh, taps), strict=True)
        outputs += times(combine, [a * b for a, b in pairs])
    return outputs[-axis.first_output :][: axis.outputs]


def direct(inputs, taps, stride, padding, transposed, count):
    outputs = [0] * count
    for (i, x), (t, w) in product(enumerate(inputs), enumerate(taps)):
        at = i * stride + t - padding if transposed else i - t + padding
        if 0 <= at < count:
            outputs[at] += x * w
    return outputs


@pytest.mark.parametrize(
    ("tile", "count", "stride", "transposed"),
    [(2, 3, 1, False), (4, 3, 1, False), (4, 3, 1, True), (2, 4, 2, True), (3, 4, 2, True)],
)
def test_tiles_give_exactly_the_convolution_whole_and_in_strips(tile, count, stride, transposed):
    taps = [Fraction(3 * t * t - 4, 7) for t in range(count)]
    for size, padding in product(range(5, 14), range(3)):
        inputs = [Fraction(i**3 % 11 - 5, 3) for i in range(size)]
        axis = Axis.of(size, tile, count, stride, padding, transposed)
        expected = direct(inputs, taps, stride, padding, transposed, axis.outputs)
        assert tiled(axis, inputs, taps) == expected
        strips = axis.strips(min(3, axis.tiles))
        assert [y for at, own in strips for y in tiled(own, inputs[at:], taps)] == expected
