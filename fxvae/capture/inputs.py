"""Tells how a call's inputs lie in memory, and makes fake tensors that lie and share alike."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from fxvae.capture.sharded import ShardedTensor
from fxvae.capture.strides import Strided, without_broadcast
from fxvae.ir.gradients import with_history
from fxvae.support._torch.layouts import LayoutGuard, layout_guard, never

#: Inputs that lie in one stretch of memory, by their place among the inputs.
Group = Mapping[int, Strided]


class Layouts:
    """Numbers the layouts of some tensors. Telling that they are the last ones again is quick."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._last: tuple[LayoutGuard, int] = never, 0

    def number_of(self, tensors: Sequence[Tensor]) -> int:
        guard, number = self._last
        if not guard(tensors):
            number = self._numbers.setdefault(tuple(map(layout_of, tensors)), next(_serial))
            self._last = layout_guard(tensors), number
        return number


_serial = count()


def layout_of(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg()


def overlapping(inputs: Sequence[Tensor]) -> list[Group]:
    """The groups of inputs in which a write to one element may change another.

    A tensor that repeats its own elements is such a group by itself. Addresses count from near the
    group's first byte, so that equal groups in two calls compare equal.
    """
    plain = ((i, x) for i, x in enumerate(inputs) if x.numel() and not isinstance(x, ShardedTensor))
    found = sorted((*_address(x), index) for index, x in plain)
    groups: list[list[tuple[int, int]]] = []
    reached = None
    for space, start, stop, index in found:
        if reached is None or (space, start) >= reached:
            groups.append([])
        groups[-1].append((index, start))
        reached = max((space, stop), reached or (space, stop))
    return [
        _placed(inputs, group)
        for group in sorted(groups, key=min)
        if len(group) > 1 or _may_repeat(inputs[group[0][0]])
    ]


def _address(x: Tensor) -> tuple[tuple[str, int], int, int]:
    """The address space of ``x``, and the range of bytes that it spans there."""
    storage = x.untyped_storage()
    start = int(x.storage_offset()) * x.element_size()
    stop = start + x.nbytes if x.is_contiguous() else Strided.of(x).stop
    if storage.device.type == "meta":  # It has no address. This includes fake tensors.
        return ("meta", id(storage)), start, stop
    # Two storages can wrap one buffer, as `torch.from_numpy` makes them do.
    return (x.device.type, x.get_device()), storage.data_ptr() + start, storage.data_ptr() + stop


def _may_repeat(x: Tensor) -> bool:
    return not x.is_contiguous() and Strided.of(x).may_repeat


def _placed(inputs: Sequence[Tensor], starts: Sequence[tuple[int, int]]) -> Group:
    members = {i: replace(Strided.of(inputs[i]), start=start) for i, start in sorted(starts)}
    first, lowest = starts[0]
    origin = lowest - Strided.of(inputs[first]).start % _period(members)
    return {index: member.counted_from(origin) for index, member in members.items()}


def _period(group: Group) -> int:
    """The group's largest stride in bytes.

    Shifting a buffer by a multiple of it keeps every element in its column.
    """
    widest = max(member.dtype.itemsize for member in group.values())
    strides = (
        stride * member.dtype.itemsize
        for member in group.values()
        for size, stride in zip(member.shape, member.strides, strict=True)
        if size > 1
    )
    return -(-max((1, *strides)) // widest) * widest


def group_key(group: Group) -> Hashable:
    return tuple((index, member.start) for index, member in group.items())


def fake_like(x: Tensor, keep_offset: bool) -> Tensor:
    """A fake tensor with the type and strides of ``x``. It must be called in a fake mode."""
    memory = Strided.of(x)
    return memory.allocate(x.device) if keep_offset and memory.start else memory.empty(x.device)


def share_memory(group: Group, fakes: list[Tensor], wants_gradient: Sequence[bool]) -> list[int]:
    """Replace the group's ``fakes`` with views of one tensor. Returns the inputs to write back.

    It runs under the recorder, so the program does the same. That tensor is one of the inputs if it
    contains the others, and else a new buffer into which all are copied.
    """
    needs_gradient = any(wants_gradient[index] for index in group)

    def taken(index: int, view: Tensor) -> Tensor:
        return view.detach() if needs_gradient and not wants_gradient[index] else view

    for index, outer in group.items():
        contains_all = outer.is_dense and all(map(outer.spans, group.values()))
        if contains_all and wants_gradient[index] == needs_gradient:
            for other in group.keys() - {index}:
                fakes[other] = taken(
                    other, group[other].counted_from(outer.start).view_of(fakes[index])
                )
            return [index]

    dtypes = {member.dtype for member in group.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.uint8
    period = _period(group)
    size = -(-max(member.stop for member in group.values()) // period) * period
    buffer = fakes[min(group)].new_zeros(size // dtype.itemsize, dtype=dtype)
    # Where inputs overlap, the gradient goes to the one that is copied last.
    for index in sorted(group, key=wants_gradient.__getitem__):
        view = group[index].view_of(buffer)
        (write_with_history if wants_gradient[index] else write_back)(view, fakes[index])
        fakes[index] = taken(index, view)
    return list(group)


def write_back(x: Tensor, value: Tensor) -> None:
    """Copy ``value`` into ``x``, even if ``x`` was expanded, which ``copy_`` refuses."""
    without_broadcast(x, x).copy_(without_broadcast(value, x))


def write_with_history(x: Tensor, value: Tensor) -> None:
    """Like :func:`write_back`, for a ``value`` that takes the gradient of what it overwrites.

    Where ``x`` repeats an element, as overlapping windows do, autograd would give each repeat all
    of that gradient. Here they share it.
    """
    x, value = without_broadcast(x, x), without_broadcast(value, x)
    if (place := Strided.of(x)).repeats:
        span = (place.stop - place.start) // x.element_size()
        cells = torch.arange(span, device=x.device).as_strided(x.shape, x.stride())
        repeats = cells.new_zeros(span).put(cells, torch.ones_like(cells), accumulate=True)[cells]
        value = with_history(value, value / repeats)
    x.copy_(value)
