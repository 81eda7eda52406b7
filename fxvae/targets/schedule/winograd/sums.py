"""States the transforms of a tile as lists of weighted sums, which kernel.cpp carries out.

A sum works on *rows*, each of which holds all channels of one pixel, operand or product. The rows
for partial sums are numbered first. After them come, in this order:

    spread:  the tile's inputs; the operands, by product and then by direct tap
    combine: the products; the tile's outputs; the bias; the addend of each output
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from fxvae.geometry.winograd import Axis, Matrix

_MOST_TERMS = 8
#: As ``struct Sum`` of kernel.cpp.
_SUM = struct.Struct(f"{2 + _MOST_TERMS}i{_MOST_TERMS}f")

#: Rows with their factors. Until all sums are known, the rows for partial sums count from -1 down.
_Terms = tuple[tuple[int, float], ...]
_Index = tuple[int, ...]


class Transforms(NamedTuple):
    #: The bytes of all sums: those that spread, and then those that combine.
    sums: Tensor
    spread_sums: int
    combine_sums: int
    #: How many rows for partial sums they need.
    rows: int


@cache
def transforms(axes: tuple[Axis, ...], has_bias: bool, has_addend: bool) -> Transforms:
    """The sums for one tile. The sizes and offsets of the axes do not matter."""
    algorithms = [axis.algorithm for axis in axes]
    spread, operands = _nested([a.reads for a in axes], [a and a.spread for a in algorithms])
    combine, outputs = _nested([a.products for a in axes], [a and a.combine for a in algorithms])
    rows = max(len(spread), len(combine))

    dims = sorted(range(len(axes)), key=lambda dim: algorithms[dim] is None)
    in_order = sorted(operands, key=lambda index: [index[dim] for dim in dims])
    first = math.prod(axis.reads for axis in axes)
    spread += [(row, operands[index]) for row, index in enumerate(in_order, first)]

    first = math.prod(axis.products for axis in axes)
    bias = first + len(outputs)
    for i, terms in enumerate(outputs.values()):
        extra = ((bias, 1.0),) * has_bias + ((bias + 1 + i, 1.0),) * has_addend
        combine.append((first + i, terms + extra))

    packed = bytearray().join(_packed(to, terms, rows) for to, terms in (*spread, *combine))
    return Transforms(torch.frombuffer(packed, dtype=torch.uint8), len(spread), len(combine), rows)


def _nested(
    sizes: Sequence[int], matrices: Sequence[Matrix | None]
) -> tuple[list[tuple[int, _Terms]], dict[_Index, _Terms]]:
    """Apply a matrix along each dim of a block of rows, one dim after another.

    Return the partial sums, and the terms of each result.
    """
    partial: dict[_Terms, int] = {}

    def stored(terms: _Terms) -> int:
        is_row = len(terms) == 1 and terms[0][1] == 1
        return terms[0][0] if is_row else partial.setdefault(terms, -1 - len(partial))

    block: dict[_Index, _Terms] = {
        index: ((row, 1.0),) for row, index in enumerate(product(*map(range, sizes)))
    }
    shape = list(sizes)
    for dim, matrix in enumerate(matrices):
        if matrix:
            rows, shape[dim] = {index: stored(terms) for index, terms in block.items()}, len(matrix)
            block = {
                index: tuple(
                    (rows[*index[:dim], i, *index[dim + 1 :]], float(factor))
                    for i, factor in enumerate(matrix[index[dim]])
                    if factor
                )
                for index in product(*map(range, shape))
            }
    return [(row, terms) for terms, row in partial.items()], block


def _packed(to: int, terms: _Terms, partial_rows: int) -> bytes:
    rows, factors = zip(*terms, strict=True)
    unused = [0] * (_MOST_TERMS - len(terms))
    to, *sources = (row + partial_rows for row in (to, *rows))
    return _SUM.pack(to, len(terms), *sources, *unused, *factors, *unused)
