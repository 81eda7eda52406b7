"""Builds a region of a tensor from blocks of it and padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxvae.geometry.indices import Indices, Region, Segment, along, extents, locate, volume
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.instructions import Buffer
from fxvae.ir.ops import aten

#: With more segments than this, one gather by index beats a concatenation of slices.
_MOST_SEGMENTS = 16


class Block(NamedTuple):
    """A tensor, and the region of the global tensor that it holds."""

    tensor: Any
    region: Region


@dataclass(frozen=True)
class Assembler:
    """Writes the slices and concatenations that make a wanted region from the blocks at hand."""

    builder: GraphBuilder
    #: Has the dtype and the device of the tensor.
    like: Buffer
    fill: float | None = None

    def build(self, blocks: Sequence[Block], wanted: Region) -> Any:
        """Make ``wanted`` from blocks that form a grid, one dim at a time from the innermost."""
        if not blocks or not volume(wanted):
            return self.builder.full(extents(wanted), self.fill or 0, self.like)
        for dim in reversed(range(len(wanted))):
            rows: dict[Region, list[Block]] = {}
            for block in blocks:
                rows.setdefault(block.region[:dim], []).append(block)
            blocks = [
                Block(self._build_along(row, dim, wanted[dim]), (*outer, *wanted[dim:]))
                for outer, row in rows.items()
            ]
        return blocks[0].tensor

    def _build_along(self, row: Sequence[Block], dim: int, wanted: Indices) -> Any:
        """Make ``wanted`` along ``dim`` from blocks that differ only there."""
        tensors, held = [block.tensor for block in row], [block.region[dim] for block in row]
        if held == [wanted]:
            return tensors[0]
        shape = extents(row[0].region)

        def part(block: int | None, at: range) -> Any:
            if block is None:
                return self.builder.full(along(shape, dim, len(at)), self.fill or 0, self.like)
            if len(at) == len(held[block]):
                return tensors[block]
            return aten.slice.Tensor(tensors[block], dim, at.start, at.stop)

        segments = locate(wanted, held)
        if len(segments) <= max(_MOST_SEGMENTS, len(row) + 2):
            return _join([part(*segment) for segment in segments], dim)
        if any(segment.block is None for segment in segments):
            tensors.append(part(None, range(1)))
        return aten.index_select.default(_join(tensors, dim), dim, _positions(segments, held))


def _join(parts: list[Any], dim: int) -> Any:
    return parts[0] if len(parts) == 1 else aten.cat.default(parts, dim)


def _positions(segments: Sequence[Segment], held: Sequence[Indices]) -> Tensor:
    """Where the segments lie once the blocks, and then one slab of padding, are joined."""
    starts = list(accumulate(map(len, held), initial=0))
    runs = [
        [starts[-1]] * len(at) if block is None else [starts[block] + i for i in at]
        for block, at in segments
    ]
    return torch.tensor([position for run in runs for position in run], device="cpu")
