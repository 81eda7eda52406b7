"""Writes Winograd's transforms along one dim as C++, and lists how a form nests them.

They work on *rows*, each of which holds all channels of one pixel, operand or product. A tile's
rows form a block with one axis for each dim, and a *line* is the rows along one of those axes.
Each line is transformed in place, so that a tile needs no memory but its operands and products.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import groupby, product
from typing import NamedTuple

from fxvae.geometry.winograd import TILES, Axis, Matrix

#: Factors, with the expressions that they multiply.
_Terms = Sequence[tuple[Fraction, str]]


class Line(NamedTuple):
    """As ``struct Line`` of kernel.cpp."""

    #: The place of its matrix among those that :func:`source` writes.
    transform: int
    #: Its first row in the block, and the step to the next.
    first: int
    step: int
    #: Whether it is the first to read its rows, which then lie in the input.
    is_first: bool


class Nesting(NamedTuple):
    """The tables of a form, in the order in which kernel.cpp takes them."""

    spreads: Sequence[Line]
    combines: Sequence[Line]
    #: For each pixel that a tile reads, its operand, and which of that operand's direct taps it is.
    reads: Sequence[tuple[int, int]]
    #: For each product, its operand.
    operands: Sequence[int]
    #: For each pixel that a tile makes, the row of the products in which it ends up.
    output_rows: Sequence[int]


def source() -> str:
    """Each matrix as a struct, and the lists of those that spread and those that combine."""
    spreads, combines = _matrices()
    structs = [
        *(_struct(f"Spread{i}", m, map(_by_parity, m)) for i, m in enumerate(spreads)),
        *(_struct(f"Combine{i}", m, map(_by_pairs, m)) for i, m in enumerate(combines)),
    ]
    lists = (
        f"#define {name.upper()}S {', '.join(f'{name}{i}' for i in range(len(matrices)))}\n"
        for name, matrices in (("Spread", spreads), ("Combine", combines))
    )
    return "".join((*structs, *lists))


@cache
def nesting(axes: tuple[Axis, ...]) -> Nesting:
    """The sizes and offsets of the axes do not matter."""
    spreads, combines = _matrices()
    pairs = [_matrices_of(axis) if axis.algorithm else None for axis in axes]
    reads, products = [axis.reads for axis in axes], [axis.products for axis in axes]
    operands, taps = [axis.operands for axis in axes], [axis.direct_taps for axis in axes]

    def operand(index: Sequence[int]) -> int:
        return _flat([i % size for i, size in zip(index, operands, strict=True)], operands)

    def tap(index: Sequence[int]) -> int:
        return _flat([i % size for i, size in zip(index, taps, strict=True)], taps)

    makes = [axis.makes for axis in axes]
    return Nesting(
        list(_lines([pair and spreads.index(pair[0]) for pair in pairs], reads, reads)),
        list(_lines([pair and combines.index(pair[1]) for pair in pairs], products, makes)),
        [(operand(index), tap(index)) for index in _indices(reads)],
        [operand(index) for index in _indices(products)],
        [_flat(index, products) for index in _indices(makes)],
    )


def _lines(
    transforms: Sequence[int | None], before: Sequence[int], after: Sequence[int], first: int = 0
) -> Iterator[Line]:
    """Transform a block of the sizes ``before``: each slice while it is cached, and then across."""
    if not transforms:
        return
    transform, *inner = transforms
    step = math.prod(before[1:])
    for i in range(before[0]):
        yield from _lines(inner, before[1:], after[1:], first + i * step)
    if transform is not None:
        is_first = all(each is None for each in inner)
        for index in _indices(after[1:]):
            yield Line(transform, first + _flat(index, before[1:]), step, is_first)


def _indices(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return product(*map(range, sizes))


def _flat(index: Sequence[int], sizes: Sequence[int]) -> int:
    return sum(i * math.prod(sizes[dim + 1 :]) for dim, i in enumerate(index))


def _matrices_of(axis: Axis) -> tuple[Matrix, Matrix]:
    assert axis.algorithm
    return axis.algorithm.spread[: axis.operands], axis.algorithm.combine


@cache
def _matrices() -> tuple[list[Matrix], list[Matrix]]:
    """All distinct matrices that spread, and all that combine."""
    axes = (
        Axis(0, 0, tile, taps, stride, upsamples=upsamples)
        for (taps, stride), tiles in TILES.items()
        for tile, upsamples in product(tiles, (False, True))
    )
    spreads, combines = zip(*map(_matrices_of, axes), strict=True)
    return list(dict.fromkeys(spreads)), list(dict.fromkeys(combines))


def _struct(name: str, matrix: Matrix, rows: Iterator[str]) -> str:
    body = "".join(f"    y[{i}] = {row};\n" for i, row in enumerate(rows))
    return (
        f"struct {name} {{\n"
        f"  static constexpr int INPUTS = {len(matrix[0])}, OUTPUTS = {len(matrix)};\n"
        f"  INLINE void apply(const Vector* x, Vector* y) {{\n{body}  }}\n}};\n"
    )


# The points come in pairs ±p. These two write each row so that a pair has subexpressions in common,
# which the compiler computes once. That halves the arithmetic.


def _by_parity(row: Sequence[Fraction]) -> str:
    """A pair's rows are the sum and the difference of the same even and odd terms."""
    terms = [(factor, f"x[{i}]") for i, factor in enumerate(row)]
    halves = ([term for term in terms[parity::2] if term[0]] for parity in (0, 1))
    return _sum([_factored(half) for half in halves if half])


def _by_pairs(row: Sequence[Fraction]) -> str:
    """A pair's columns are neighbours, and enter each row as their sum or their difference."""
    terms = [(factor, f"x[{i}]") for i, factor in enumerate(row) if factor]
    return _sum([_factored(list(pair)) for _, pair in groupby(terms, lambda term: abs(term[0]))])


def _factored(terms: _Terms) -> tuple[Fraction, str]:
    """A sum as one term, with the factor of its last term taken out."""
    last, _ = terms[-1]
    return last, _sum([(factor / last, x) for factor, x in terms])


def _sum(terms: _Terms) -> str:
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    if factor != 1:
        total = f"({total} * {float(factor)}f)"
    for factor, x in others:
        if abs(factor) == 1:
            total = f"({total} {'+' if factor > 0 else '-'} {x})"
        else:
            total = f"multiply_add(splat({float(factor)}f), {x}, {total})"
    return total
