"""Winograd's minimal filtering along one dim: its matrices, and the tiles that cover a tensor.

F(m, r) makes m outputs of r taps from m + r - 1 products, in place of m·r. Nested along several
dims, the savings multiply.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

Matrix = tuple[tuple[Fraction, ...], ...]

#: Where the polynomials are evaluated, besides at infinity, by the number of products.
#: Points near 1 and each other's reciprocals round less than the usual 0, ±1, ±2.
_POINTS = {
    3: "0 1",
    4: "0 1 -1",
    5: "0 1 -2 -1/2",
    6: "0 3/2 -3/2 5/8 -5/8",
    8: "0 1 -1 2 -2 1/2 -1/2",
}
#: The tile sizes that have an algorithm, by the taps and the stride.
TILES = {(3, 1): (2, 4, 6), (4, 2): (2, 3, 4)}


class Algorithm(NamedTuple):
    """A tile's outputs are ``combine @ ((spread @ inputs) * (weigh @ taps))``."""

    spread: Matrix
    weigh: Matrix
    combine: Matrix


@cache
def minimal_filter(outputs: int, taps: int) -> Algorithm:
    """F(outputs, taps), by the method of Toom and Cook."""
    points = [Fraction(each) for each in _POINTS[outputs + taps - 1].split()]
    others = [[q for q in points if q != p] for p in points]
    scales = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]

    def powers(count: int) -> list[tuple[Fraction, ...]]:
        at_infinity = tuple(Fraction(k == count - 1) for k in range(count))
        return [*(tuple(p**k for k in range(count)) for p in points), at_infinity]

    spread = *((*_with_roots(rest), Fraction(0)) for rest in others), _with_roots(points)
    weigh = (tuple(x / n for x in row) for row, n in zip(powers(taps), [*scales, 1], strict=True))
    return Algorithm(spread, tuple(weigh), tuple(zip(*powers(outputs), strict=True)))


def _with_roots(roots: Sequence[Fraction]) -> tuple[Fraction, ...]:
    """The coefficients of the monic polynomial with these roots, the constant first."""
    found = [Fraction(1)]
    for root in roots:
        found = [low - root * high for low, high in pairwise([Fraction(0), *found, Fraction(0)])]
    return tuple(found)


@cache
def transposed_filter(inputs: int, taps: int, stride: int) -> Algorithm:
    """A transposed convolution, as one minimal filter for each phase of its outputs.

    Output ``stride*i + phase`` sums tap ``phase + stride*t`` times input ``i - t``.
    """
    spread, weigh, combine = minimal_filter(inputs, taps // stride)
    phases, zero = range(stride), Fraction(0)
    return Algorithm(
        spread * stride,
        tuple(
            tuple(x if own == phase else zero for x in reversed(row) for own in phases)
            for phase in phases
            for row in weigh
        ),
        tuple(
            tuple(x if own == phase else zero for own in phases for x in row)
            for row in combine
            for phase in phases
        ),
    )


@cache
def upsampling_filter(inputs: int) -> Algorithm:
    """A 2× upsampling and 3 taps a, b, c, with one product fewer than as a transposed convolution.

    The two phases have the taps (a + b, c) and (a, b + c). At the point 1 both evaluate to
    a + b + c, so they share that product. Along two dims, this saves up to 30%.
    """
    spread, weigh, combine = transposed_filter(inputs, 4, 2)
    reads = inputs + 1
    shared = _POINTS[reads].split().index("1")
    # With the shared one last, product i still takes operand i % reads.
    others = [i for i in range(reads) if i != shared]
    kept = [*others, shared, *(reads + i for i in others)]
    return Algorithm(
        tuple(spread[i] for i in kept),
        tuple(weigh[i] for i in kept),
        tuple(
            tuple(row[i] + row[reads + i] if i == shared else row[i] for i in kept)
            for row in combine
        ),
    )


@dataclass(frozen=True)
class Axis:
    """How tiles cover one dim. Indices outside the input read as zero, and others are not kept."""

    inputs: int
    outputs: int
    #: How far each tile moves on in the input. At 1 the dim stays direct.
    step: int = 1
    taps: int = 1
    #: That of a transposed convolution, or 0.
    stride: int = 0
    #: Where the first tile starts, which is at 0 or before.
    first_input: int = 0
    first_output: int = 0
    #: Whether the taps are those of a convolution, with the upsampling before it folded in.
    upsamples: bool = False

    @staticmethod
    def of(inputs: int, tile: int, taps: int, stride: int, padding: int, transposed: bool) -> Axis:
        """Cover one dim of a convolution, which has stride 1 unless it is transposed."""
        if not transposed:
            return Axis(inputs, inputs + 2 * padding - taps + 1, tile, taps, 0, -padding)
        outputs, reach = (inputs - 1) * stride + taps - 2 * padding, taps // stride - 1
        firsts = padding // stride - reach, -(padding % stride)
        return Axis(inputs, outputs, tile, taps, stride, *firsts)

    @property
    def algorithm(self) -> Algorithm | None:
        if self.step == 1:
            return None
        if self.upsamples and self.stride == 2:
            return upsampling_filter(self.step)
        if self.stride:
            return transposed_filter(self.step, self.taps, self.stride)
        return minimal_filter(self.step, self.taps)

    @property
    def reads(self) -> int:
        """How many inputs a tile reads."""
        return self.step + self.taps // (self.stride or 1) - 1

    @property
    def makes(self) -> int:
        """How many outputs a tile makes."""
        return self.step * (self.stride or 1)

    @property
    def products(self) -> int:
        return len(self.algorithm.weigh) if self.algorithm else 1

    @property
    def operands(self) -> int:
        """How many of the products have an operand of their own. Later ones take those again."""
        return 1 if self.step == 1 else self.reads

    @property
    def direct_taps(self) -> int:
        """How many taps each product still sums."""
        return self.taps if self.step == 1 else 1

    @property
    def tiles(self) -> int:
        return -((self.first_output - self.outputs) // self.makes)

    def strips(self, count: int) -> Iterator[tuple[int, Axis]]:
        """Divide the tiles evenly. Yield where each share's inputs start, and the axis of those."""
        for start, stop in pairwise(self.tiles * i // count for i in range(count + 1)):
            low, out = self.first_input + start * self.step, self.first_output + start * self.makes
            high = low + (stop - start - 1) * self.step + self.reads
            read = range(self.inputs)[max(low, 0) : max(high, 0)]
            made = range(max(out, 0), min(out + (stop - start) * self.makes, self.outputs))
            own = replace(self, inputs=len(read), first_input=low - read.start)
            yield read.start, replace(own, outputs=len(made), first_output=out - made.start)
