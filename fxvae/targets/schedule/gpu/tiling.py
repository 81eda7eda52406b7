"""Divides a launch among a GPU's blocks, by rule.

A block works on a *tile*: some rows of the last outer loop, by some columns of the innermost. It
has one position in each loop that is kept, and steps through those that are reduced. So it divides
once for each tile, and never for an element.

If that leaves too few blocks, the steps are *split* into parts, whose number is an argument. Each
pass is then a launch of its own, and the next one merges the states that its parts have left.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from fxvae.targets.schedule.gpu.terms import Body
from fxvae.targets.schedule.kernel import MOST_PIECES, STRIDE_UNIT, Kernel

#: A split aims at this many blocks, about four for each of an H200's 132 multiprocessors. It does
#: not depend on the device, so neither does the order of a sum.
_FULL_GRID = 512
#: The elements of a tile, which a block's 128 threads share. A thread loads eight as one vector.
_VECTOR_TILE, _LEAST_VECTOR_TILE, _SCALAR_TILE = 4096, 1024, 2048
#: A kernel with so many results, as a Winograd transform has, needs a smaller tile to hold them all
#: in registers, and has room for only so many steps that are written out.
_MANY_RESULTS, _CROWDED_STEPS = 4, 3
#: A block takes this many steps in less time than another launch would.
_FEW_STEPS = 8
#: A launch of fewer elements is bound by latency, whatever its shape.
_FEW_ELEMENTS = 2**16


class Stage(NamedTuple):
    """One GPU kernel of a launch. All that its text depends on, besides the body."""

    rows: int
    columns: int
    #: The pass that it makes if the launch is split, or None for all of them.
    only_pass: int | None = None
    #: Whether its steps are written out, so that each element is loaded once for all passes.
    is_unrolled: bool = False
    #: Whether the innermost length and all strides are multiples of ``STRIDE_UNIT``, although the
    #: kernel does not fix them.
    is_aligned: bool = False
    #: Whether its offsets need 64 bits.
    is_wide: bool = False
    #: Whether it takes the numbers and tensors of ``MOST_PIECES``, and each block works on one.
    has_pieces: bool = False


class Tiling(NamedTuple):
    body: Body
    #: Each with the number of its blocks.
    stages: list[tuple[Stage, int]]
    #: The launch's own. Then the number of parts if it is split, or where each later piece begins.
    numbers: tuple[int, ...]
    #: How many values the parts leave for later stages.
    partial_results: int = 0


def tile(body: Body, numbers: tuple[int, ...]) -> Tiling:
    kernel = body.kernel
    sizes, strides = kernel.unpack(numbers)
    ends = (sum((n - 1) * s for n, s in zip(sizes, each, strict=False)) for each in strides)
    is_wide = max(math.prod(sizes), *ends) >= 2**31 - _VECTOR_TILE
    is_fixed = kernel.loops[-1].is_fixed
    whole = _over_channels(kernel) if is_fixed else _over_any_length(sizes, strides)
    whole = whole._replace(is_wide=is_wide)
    blocks, steps = _kept_and_reduced(kernel, _tile_counts(whole, sizes))
    results, terms = _kept_and_reduced(kernel, sizes)

    parts = min(_FULL_GRID // blocks, steps // 2) if body.reductions and steps > _FEW_STEPS else 1
    if body.last_pass > 0:  # Each part of a later pass reads the states of all parts.
        parts = min(parts, math.isqrt(terms) // 2)
    if parts <= 1:
        return Tiling(body, [(whole, blocks)], numbers)
    stages = [(whole._replace(only_pass=n), blocks * parts) for n in range(body.last_pass + 1)]
    if body.last_pass < body.depth:  # The last stage only merges, with many parts to a tile.
        shape = (8, 128) if kernel.loops[-1].is_reduced else (128, 8)
        last = Stage(*shape, only_pass=body.depth, is_wide=is_wide)
        stages.append((last, _kept_and_reduced(kernel, _tile_counts(last, sizes))[0]))
    return Tiling(body, stages, (*numbers, parts), len(body.fields) * parts * results)


def side_by_side(pieces: Sequence[Tiling]) -> Tiling:
    """Give each of several launches, which have one stage of one shape, its run of the blocks."""
    stages, counts = zip(*(each.stages[0] for each in pieces), strict=True)
    stage = stages[0]._replace(is_wide=any(each.is_wide for each in stages), has_pieces=True)
    unused = MOST_PIECES - len(pieces)
    numbers = [number for each in (*pieces, *[pieces[0]] * unused) for number in each.numbers]
    *firsts, blocks = accumulate((*counts, *[0] * unused))
    return Tiling(pieces[0].body, [(stage, blocks)], (*numbers, *firsts))


def _over_channels(kernel: Kernel) -> Stage:
    """A power of two that divides the channels leaves no lane idle: 96 are three tiles of 32."""
    *outer, inner = kernel.loops
    # Tiles that different blocks take should each span a line of the cache.
    least = 32 if inner.is_reduced else 64
    columns = min(max(inner.hint & -inner.hint, least), 128, _power_of_two(inner.hint))
    steps = -(-inner.hint // columns)
    is_crowded = sum(all(spans) for _, spans in kernel.outputs) >= _MANY_RESULTS
    most_unrolled = _CROWDED_STEPS if is_crowded else _FEW_STEPS
    if not inner.is_reduced or outer[-1].is_reduced or steps > most_unrolled:
        return Stage((_LEAST_VECTOR_TILE if is_crowded else _VECTOR_TILE) // columns, columns)
    elements = max(_VECTOR_TILE // _power_of_two(steps), _LEAST_VECTOR_TILE)
    return Stage(
        (_LEAST_VECTOR_TILE if is_crowded else elements) // columns, columns, is_unrolled=True
    )


def _over_any_length(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> Stage:
    """Each tile is new code, so all but very short and very long rows share one."""
    if math.prod(sizes) < _FEW_ELEMENTS:
        return Stage(8, 32)
    length = sizes[-1]
    columns = 128 if 32 < length < _SCALAR_TILE else min(_power_of_two(length), _SCALAR_TILE)
    outer = (stride for each in strides if any(each[-1:]) for stride in each[:-1])
    is_aligned = math.gcd(length, *outer) % STRIDE_UNIT == 0
    elements = _VECTOR_TILE if is_aligned and columns < _SCALAR_TILE else _SCALAR_TILE
    return Stage(elements // columns, columns, is_aligned=is_aligned)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tile_counts(stage: Stage, sizes: Sequence[int]) -> list[int]:
    *outer, rows, columns = sizes
    return [*outer, -(-rows // stage.rows), -(-columns // stage.columns)]


def _kept_and_reduced(kernel: Kernel, counts: Sequence[int]) -> tuple[int, int]:
    """The product of some counts over the loops that are kept, and over the others."""
    reduced = math.prod(n for n, loop in zip(counts, kernel.loops, strict=True) if loop.is_reduced)
    return math.prod(counts) // reduced, reduced
