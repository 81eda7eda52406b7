"""Winograd's matrices, in exact fractions, and the tiles that cover a dim."""

from dataclasses import replace
from fractions import Fraction
from itertools import product

import pytest

from fxvae.geometry.winograd import TILES, Axis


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
    [(4, 3, 1, True), *((tile, *kind, kind[1] > 1) for kind in TILES for tile in TILES[kind])],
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


@pytest.mark.parametrize("tile", TILES[4, 2])
def test_an_upsampling_needs_one_product_fewer(tile):
    a, b, c = Fraction(2, 7), Fraction(-5, 3), Fraction(11)
    inputs = [Fraction(i**3 % 11 - 5, 3) for i in range(9)]
    plain = Axis.of(len(inputs), tile, 4, 2, 1, True)
    axis = replace(plain, upsamples=True)
    expected = direct([x for x in inputs for _ in range(2)], [a, b, c], 1, 1, False, axis.outputs)
    assert tiled(axis, inputs, [c, b + c, a + b, a]) == expected
    assert axis.products == plain.products - 1
    spread = axis.algorithm.spread
    assert all(row == spread[i % axis.operands] for i, row in enumerate(spread))
