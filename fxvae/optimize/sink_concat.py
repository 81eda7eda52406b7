"""Moves a concatenation past the ops that follow it, so that they run on each part.

A video model joins its frames, and then unpatchifies and clamps the clip. Each frame can as well go
through those ops alone, and then be written straight into the output.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fxvae.geometry.indices import Shape, along
from fxvae.ir.instructions import Buffer, Call, Instruction, PerRank
from fxvae.ir.ops import aten, is_elementwise
from fxvae.partition.redistribute import join


@dataclass(frozen=True)
class Parts:
    """Buffers that make up a larger one along ``dim``. Each is equally long on all ranks."""

    buffers: tuple[Buffer, ...]
    dim: int
    join: Call
    #: For each buffer, the new calls that make it from what was joined.
    calls: tuple[tuple[Call, ...], ...]


def find_parts(whole: Buffer, makers: Mapping[Buffer, Instruction]) -> Parts | None:
    """The parts that ``whole`` is joined from, with the later ops applied to each. Or None."""
    call = makers.get(whole)
    if not isinstance(call, Call) or not call.operands:
        return None
    if call.function in (join, aten.cat.default):
        buffers, *_, dim = call.args
        is_even = all(len({shape[dim] for shape in each.shapes}) == 1 for each in buffers)
        is_plain = is_even and all(each.dtype == whole.dtype for each in buffers)
        return Parts(tuple(buffers), dim, call, ((),) * len(buffers)) if is_plain else None
    if call.returns is not whole or not _may_commute(call):
        return None
    source = max(call.operands, key=lambda each: sum(map(math.prod, each.shapes)))
    parts = find_parts(source, makers)
    if parts is None or (dim := _dim_after(call, source, parts.dim)) is None:
        return None
    new = [_on_part(call, source, part, part.shapes[0][parts.dim], dim) for part in parts.buffers]
    calls = tuple((*earlier, last) for earlier, last in zip(parts.calls, new, strict=True))
    return Parts(tuple(each.returns for each in new), dim, parts.join, calls)


def _may_commute(call: Call) -> bool:
    rearranges = call.function in (aten.reshape.default, aten.permute.default)
    return rearranges or is_elementwise(call.function)


def _dim_after(call: Call, source: Buffer, dim: int) -> int | None:
    """Where ``dim`` of ``source`` lies in the result. None if the call mixes it with others."""
    if call.function is aten.permute.default:
        return [each % len(source.shapes[0]) for each in call.args[1]].index(dim)
    if call.function is aten.reshape.default:
        pairs = zip(source.shapes, call.returns.shapes, strict=True)
        found = {_same_dim(old, new, dim) for old, new in pairs if 0 not in old}
        return found.pop() if len(found) == 1 else None
    from_end = len(source.shapes[0]) - dim
    others = (each for each in call.operands if each is not source)
    is_alone = all(each.is_broadcast_along(-from_end) for each in others)
    return dim if is_alone and source.shapes == call.returns.shapes else None


def _same_dim(old: Shape, new: Shape, dim: int) -> int | None:
    """A reshape keeps a dim if it keeps its size, and the number of elements before it."""
    place = old[dim], math.prod(old[:dim])
    return next((d for d, size in enumerate(new) if (size, math.prod(new[:d])) == place), None)


def _on_part(call: Call, whole: Buffer, part: Buffer, length: int, dim: int) -> Call:
    shapes = tuple(along(shape, dim, length) for shape in call.returns.shapes)
    result = replace(call.returns, shapes=shapes)
    if call.function is aten.reshape.default:
        return Call.of(call.function, (part, PerRank(map(list, shapes))), {}, result)
    return call.on({whole: part, call.returns: result})
