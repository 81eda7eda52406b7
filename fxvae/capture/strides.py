"""Where a tensor lies in memory, and how to take the same view of another tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fxvae.geometry.indices import Shape
from fxvae.support._torch.dispatch import negated_view

#: The size of the largest dtype, in bytes. A view as any dtype starts at a multiple of its size.
_WIDEST = 16


@dataclass(frozen=True)
class Strided:
    """A view of a storage: which bytes a tensor reads, in what order, and as which dtype."""

    shape: Shape
    #: In elements.
    strides: tuple[int, ...]
    #: In bytes from the start of the storage, so that tensors of two dtypes compare.
    start: int
    dtype: torch.dtype
    #: Whether torch conjugates or negates the elements as it reads them.
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(x: Tensor) -> Strided:
        start = int(x.storage_offset()) * x.element_size()
        return Strided(tuple(x.shape), x.stride(), start, x.dtype, x.is_conj(), x.is_neg())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> int:
        """The byte after the last that it reads."""
        last = sum((size - 1) * stride for stride, size in self._steps)
        return self.start + (last + 1) * self.dtype.itemsize if self.numel else self.start

    @property
    def _steps(self) -> list[tuple[int, int]]:
        """The stride and size of each dim that has several indices, innermost first."""
        return sorted(pair for pair in zip(self.strides, self.shape, strict=True) if pair[1] > 1)

    @property
    def may_repeat(self) -> bool:
        """Whether two of its elements may be one in memory, as after ``expand`` or ``unfold``."""
        reach = 0
        for stride, size in self._steps:
            if stride <= reach:
                return self.numel > 0
            reach += (size - 1) * stride
        return False

    @property
    def repeats(self) -> bool:
        """Whether two of its elements are one in memory. This may list all their offsets."""
        if not self.may_repeat:
            return False
        offsets = np.zeros(1, np.int64)
        for stride, size in self._steps:
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
            if len(np.unique(offsets)) < len(offsets):
                return True
        return False

    @property
    def is_dense(self) -> bool:
        """Whether it reads each byte from ``start`` to ``stop`` once."""
        return self.stop - self.start == self.numel * self.dtype.itemsize and not self.may_repeat

    @property
    def dim_order(self) -> tuple[int, ...]:
        """The dims from outermost to innermost in memory."""
        dims = range(len(self.shape))
        strides = [self.strides[dim] for dim in dims if self.shape[dim] > 1]
        if 0 in strides or not self.numel or strides == sorted(strides, reverse=True):
            return tuple(dims)
        return tuple(sorted(dims, key=lambda dim: -self.strides[dim]))

    def spans(self, other: Strided) -> bool:
        return self.start <= other.start and other.stop <= self.stop

    def counted_from(self, origin: int) -> Strided:
        """The same view, if the storage began at the byte ``origin``."""
        return replace(self, start=self.start - origin)

    def near_start(self) -> Strided:
        """The same view in a storage that begins just before it, and aligns it as before."""
        return replace(self, start=self.start % _WIDEST)

    def is_laid_out_as(self, other: Strided) -> bool:
        """Whether the two differ only in where they start, and in strides that are never used."""
        dims = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or own == theirs for size, own, theirs in dims)

    def empty(self, device: torch.device) -> Tensor:
        """A tensor with this shape and these strides, at the start of a storage of its own."""
        x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        return self._with_signs(x)

    def allocate(self, device: torch.device) -> Tensor:
        """Like :meth:`empty`, but as far into its new storage as this view starts."""
        count = self.stop // self.dtype.itemsize
        return self.view_of(torch.empty(count, dtype=self.dtype, device=device))

    def view_of(self, x: Tensor) -> Tensor:
        """This view of the storage of ``x``, with ``start`` counted from where ``x`` starts."""
        start, size = Strided.of(x).start + self.start, x.element_size()
        x = replace(self, is_conj=False, is_neg=False)._with_signs(x)
        if x.dtype != self.dtype:
            first, stop = start // size, -(-(start + self.stop - self.start) // size)
            x = _reinterpreted(x.as_strided([stop - first], [1], first), self.dtype)
        offset = start // self.dtype.itemsize
        return self._with_signs(x.as_strided(self.shape, self.strides, offset))

    def _with_signs(self, x: Tensor) -> Tensor:
        x = x if x.is_conj() == self.is_conj else x.conj()
        return x if x.is_neg() == self.is_neg else negated_view(x)


def _reinterpreted(flat: Tensor, dtype: torch.dtype) -> Tensor:
    """``flat.view(dtype)``, through the ops that have a derivative where there is one."""
    if flat.is_complex() and flat.dtype.to_real() == dtype:
        return torch.view_as_real(flat)
    if dtype.is_complex and dtype.to_real() == flat.dtype:
        return torch.view_as_complex(flat.view(-1, 2))
    return flat.view(dtype)


def without_broadcast(x: Tensor, like: Tensor) -> Tensor:
    """``x`` at the first index of each dim along which ``like`` was expanded."""
    for dim, (size, stride) in enumerate(zip(like.shape, like.stride(), strict=True)):
        if size > 1 and not stride:
            x = x.narrow(dim, 0, 1)
    return x


def by_slicing(dense: Tensor, view: Strided) -> Tensor | None:
    """Take a view of a contiguous tensor by ops that can be split, which ``as_strided`` cannot.

    ``view.start`` counts from the start of ``dense``. Returns None if the view is no box in any
    reshape of ``dense``, as overlapping windows are not.
    """
    if not view.numel:
        return dense.view(-1)[:0].view(view.shape)
    moving = [dim for dim, size in enumerate(view.shape) if size > 1 and view.strides[dim]]
    moving.sort(key=lambda dim: -view.strides[dim])
    steps = [(view.strides[dim], view.shape[dim]) for dim in moving]
    # The dims of the tensor itself come first, as a reshape can lose its sharding. The others are
    # the coarsest ones along which the view moves by whole steps.
    coarsest = [dense.numel()]
    for stride, _ in steps:
        coarsest.append(math.gcd(stride, coarsest[-1]))
    for levels in (dense.stride(), coarsest):
        strides = sorted({dense.numel(), *levels, 1}, reverse=True)
        sizes = [outer // inner for outer, inner in pairwise(strides)]
        box = _box(sizes, strides[1:], steps, view.start // view.dtype.itemsize)
        if box is not None and math.prod(sizes) == dense.numel():
            x = dense.view(sizes)[box].view([size for _, size in steps])
            x = x.permute([moving.index(dim) for dim in sorted(moving)])
            sizes = [size if dim in moving else 1 for dim, size in enumerate(view.shape)]
            return x.view(sizes).expand(view.shape)
    return None


def _box(
    sizes: Sequence[int], strides: Sequence[int], steps: Sequence[tuple[int, int]], offset: int
) -> tuple[slice, ...] | None:
    """A slice of each dim, so that each of a view's ``steps`` moves along one dim of its own."""
    remaining, box = list(steps), []
    for size, stride in zip(sizes, strides, strict=True):
        first, offset = divmod(offset, stride)
        step, count = remaining.pop(0) if remaining and remaining[0][0] >= stride else (stride, 1)
        last = first + (count - 1) * (step // stride)
        if step % stride or last >= size:
            return None
        box.append(slice(first, last + 1, step // stride))
    return None if remaining else tuple(box)
