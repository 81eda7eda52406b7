"""Tensors that are constant on the blocks of a grid, and the ops that keep them so.

A frame-causal mask has tokens² elements, but only frames² blocks. An op costs time in proportion
to the blocks, so a mask that is written row by row costs a fixed time for each row.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.grid import Cuts
from fxvae.geometry.indices import Shape, along
from fxvae.ir.ops import aten, is_elementwise
from fxvae.ir.types import TensorType
from fxvae.support.trees import leaves, map_leaves

#: The most blocks that an elementwise op may make by broadcasting.
_MOST_BLOCKS = 2**22


@dataclass(frozen=True)
class Blocks:
    """A tensor that is constant on each block of a grid.

    Block ``(i, j, …)`` starts at ``cuts[0][i]``, ``cuts[1][j]``, … and holds ``values[i, j, …]``.
    """

    values: Tensor
    cuts: tuple[Cuts, ...]

    @staticmethod
    def of(x: Tensor) -> Blocks:
        return Blocks(x, tuple(tuple(range(size + 1)) for size in x.shape)).merged()

    @staticmethod
    def uniform(value: Tensor, shape: Shape) -> Blocks:
        cuts = tuple(_union((0, size)) for size in shape)
        return Blocks(value.reshape(()).expand(_counts(cuts)), cuts)

    @property
    def shape(self) -> Shape:
        return tuple(cuts[-1] for cuts in self.cuts)

    def merged(self) -> Blocks:
        """The same tensor, with each run of equal rows or columns held once."""
        x = self
        for dim, cuts in enumerate(self.cuts):
            if len(cuts) > 2 and x.values.numel():
                rows = x.values.movedim(dim, 0).reshape(len(cuts) - 1, -1)
                changes = (rows[1:] != rows[:-1]).any(1).tolist()
                kept = [0, *(i for i, has_changed in enumerate(changes, 1) if has_changed)]
                x = x.picked(dim, kept, (*(cuts[i] for i in kept), cuts[-1]))
        return x

    def picked(self, dim: int, blocks: Sequence[int], cuts: Cuts) -> Blocks:
        """Select some blocks along ``dim``, and place them between ``cuts``."""
        index = torch.tensor(blocks, dtype=torch.int64, device="cpu")
        return Blocks(self.values.index_select(dim, index), along(self.cuts, dim, cuts))

    def at(self, cuts: Sequence[Cuts]) -> Tensor:
        """The values on a finer grid. Dims align from the end, and those of size 1 broadcast."""
        x, cuts = self, cuts[len(cuts) - len(self.cuts) :]
        for dim, (own, finer) in enumerate(zip(self.cuts, cuts, strict=True)):
            if len(own) > 2 and own != finer:
                x = x.picked(dim, [bisect_right(own, cut) - 1 for cut in finer[:-1]], finer)
        return x.values.expand(_counts(cuts))

    def dense(self) -> Tensor:
        return self.at([tuple(range(size + 1)) for size in self.shape]).contiguous()


def on_blocks(op: Any, type_: TensorType, args: Any, kwargs: dict[str, Any]) -> Blocks | None:
    """Run an op on block tensors. None if its result is not known to be one too."""
    if op in _OPS:
        return _OPS[op](type_, *args)
    if not is_elementwise(op):
        return None
    cuts = _common_cuts(type_.shape, leaves((args, kwargs), Blocks))
    if math.prod(_counts(cuts)) > _MOST_BLOCKS:
        return None
    args, kwargs = map_leaves(lambda x: x.at(cuts), (args, kwargs), Blocks)
    return Blocks(op(*args, **kwargs).expand(_counts(cuts)), cuts).merged()


def _full(type_: TensorType, shape: Shape, value: float) -> Blocks:
    return Blocks.uniform(torch.full((), value, dtype=type_.dtype, device="cpu"), type_.shape)


def _expand(type_: TensorType, x: Blocks, *_: Any) -> Blocks:
    cuts = _common_cuts(type_.shape, [x])
    return Blocks(x.at(cuts).expand(_counts(cuts)), cuts)


def _copy(type_: TensorType, base: Blocks, source: Blocks, *_: Any) -> Blocks:
    return _expand(type_, Blocks(source.values.to(type_.dtype), source.cuts))


def _permute(type_: TensorType, x: Blocks, dims: list[int]) -> Blocks:
    return Blocks(x.values.permute(dims), tuple(x.cuts[dim] for dim in dims))


def _reshape(type_: TensorType, x: Blocks, *_: Any) -> Blocks | None:
    """Dims of size 1 may come and go. Others may change only if they and all before are uniform."""
    outer = [cuts for cuts in x.cuts if cuts[-1] != 1]
    found = []
    for size in reversed(type_.shape):
        if outer and outer[-1][-1] == size:
            found.append(outer.pop())
        elif size == 1 or all(len(cuts) == 2 for cuts in outer):
            found.append((0, size))
        else:
            return None
    cuts = tuple(reversed(found))
    return Blocks(x.values.reshape(_counts(cuts)), cuts) if type_.numel else None


def _repeat(type_: TensorType, x: Blocks, repeats: list[int]) -> Blocks | None:
    """Handles repeats only along dims that do not vary, such as a batch."""
    pairs = zip(reversed(x.cuts), reversed(repeats), strict=False)
    return None if any(len(cuts) > 2 and n != 1 for cuts, n in pairs) else _expand(type_, x)


def _slice(type_: TensorType, x: Blocks, dim: int, start: int, stop: int, step: int) -> Blocks:
    kept = range(start, stop, step)
    edges = [bisect_left(kept, cut) for cut in x.cuts[dim]]
    return x.picked(dim, [i for i, (a, b) in enumerate(pairwise(edges)) if a < b], _union(edges))


def _select(type_: TensorType, x: Blocks, dim: int, index: int) -> Blocks:
    values = x.values.select(dim, bisect_right(x.cuts[dim], index) - 1)
    return Blocks(values, x.cuts[:dim] + x.cuts[dim + 1 :])


def _slice_scatter(
    type_: TensorType,
    base: Blocks,
    source: Blocks,
    dim: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> Blocks | None:
    dim %= type_.ndim
    written = range(type_.shape[dim])[start:stop:step]
    if not written:
        return base
    if step != 1 and len(written) > 1:
        return None
    shifted = along(source.cuts, dim, tuple(written.start + cut for cut in source.cuts[dim]))
    cuts = tuple(_union(own + other) for own, other in zip(base.cuts, shifted, strict=True))
    first, last = (bisect_left(cuts[dim], shifted[dim][end]) for end in (0, -1))
    inside = tuple(cut - written.start for cut in cuts[dim][first : last + 1])
    values = base.at(cuts).clone(memory_format=torch.contiguous_format)
    values.narrow(dim, first, last - first).copy_(source.at(along(cuts, dim, inside)))
    return Blocks(values, cuts).merged()


def _select_scatter(
    type_: TensorType, base: Blocks, source: Blocks, dim: int, index: int
) -> Blocks | None:
    dim, index = dim % type_.ndim, index % type_.shape[dim]
    row = Blocks(source.values.unsqueeze(dim), (*source.cuts[:dim], (0, 1), *source.cuts[dim:]))
    return _slice_scatter(type_, base, row, dim, index, index + 1)


_OPS: dict[Any, Callable[..., Blocks | None]] = {
    aten.full.default: _full,
    aten.expand.default: _expand,
    aten.copy.default: _copy,
    aten.fill.Tensor: _copy,
    aten.permute.default: _permute,
    aten.reshape.default: _reshape,
    aten.repeat.default: _repeat,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.slice_scatter.default: _slice_scatter,
    aten.select_scatter.default: _select_scatter,
}


def _common_cuts(shape: Shape, operands: Iterable[Blocks]) -> tuple[Cuts, ...]:
    """The cuts of all operands, once they are broadcast to ``shape``."""
    edges = [{0, size} for size in shape]
    for x in operands:
        for dim, own in enumerate(x.cuts, len(shape) - len(x.cuts)):
            edges[dim].update(own[:-1])
    return tuple(map(_union, edges))


def _union(edges: Iterable[int]) -> Cuts:
    return tuple(sorted(set(edges)))


def _counts(cuts: Sequence[Cuts]) -> list[int]:
    return [len(each) - 1 for each in cuts]
