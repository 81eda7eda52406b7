"""Runs a schedule, as a flat list of calls whose arguments are made beforehand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxvae.capture.inputs import write_back
from fxvae.ir.ops import aten
from fxvae.support import local_mesh
from fxvae.support._torch.dispatch import OpOverload, below_autograd
from fxvae.support._torch.distributed import functional_collectives
from fxvae.support._torch.layouts import LayoutGuard, layout_guard, never
from fxvae.support._torch.symbolic import restrided
from fxvae.support.pages import HUGE_PAGE, prefer_huge_pages
from fxvae.support.trees import leaves, map_leaves
from fxvae.targets.donation import taken
from fxvae.targets.schedule.arena import Arena, plan_arena
from fxvae.targets.schedule.copies import Batch
from fxvae.targets.schedule.kernel import ALIGNMENT, Launch
from fxvae.targets.schedule.kernel_cache import Launcher
from fxvae.targets.schedule.steps import Schedule, ScheduledCall
from fxvae.targets.schedule.views import Storage, View, same_strides

#: The commonest ops, as the functions that parse their arguments in a fraction of the time.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: torch.convolution,
    aten.view.dtype: Tensor.view,
}
_CPU_BINDINGS: dict[Any, Callable[..., Any]] = {
    **_BINDINGS,
    functional_collectives.all_to_all_single.default: local_mesh.all_to_all,
    functional_collectives.all_gather_into_tensor.default: local_mesh.all_gather,
}

_Call = Callable[[], object]
#: The tensors whose memory differs from call to call, by their block.
_Memory = dict[Storage, Tensor]


class Executor:
    """Calls the steps of a schedule in turn, and frees each block of memory after its last use.

    It holds no memory between calls, and any number of threads may call it at once.
    """

    def __init__(self, schedule: Schedule, kernels: Sequence[Launcher]) -> None:
        self.schedule, remaining = schedule, iter(kernels)

        def function_for(step: ScheduledCall) -> Any:
            if isinstance(step.action, OpOverload):
                is_on_cpu = all(x.device.type == "cpu" for x in step.arguments)
                return (_CPU_BINDINGS if is_on_cpu else _BINDINGS).get(step.action, step.action)
            return next(remaining) if isinstance(step.action, Launch) else step.action

        self._new_frame = partial(
            _Frame,
            schedule,
            plan_arena(schedule),
            list(map(function_for, schedule.steps)),
            {storage: x.to(storage.device) for storage, x in schedule.constants.items()},
        )
        self._idle = [self._new_frame()]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame()
        outputs = frame.run(inputs)  # A frame that raises is dropped, with all that it holds.
        self._idle.append(frame)
        return outputs


class _Frame:
    """The calls of a schedule, bound to their arguments. It serves one thread at a time.

    A block that only the schedule knows of has one ``UntypedStorage`` for good, which is empty
    while it is not needed. So its views are made once, wherever the allocator puts it. Views of
    inputs, of outputs and of what a library returns are made in each call.
    """

    def __init__(
        self,
        schedule: Schedule,
        arena: Arena,
        actions: Sequence[Callable[..., Any]],
        constants: _Memory,
    ) -> None:
        self._schedule, self._arena = schedule, arena
        self._memory: _Memory = {}
        self._lasting = dict(constants)
        self._input_blocks = [view.storage for view in schedule.inputs]
        self._input_guard: LayoutGuard = never
        devices = (block.device for block in arena.lifetimes if block.device.type != "cpu")
        self._device = next(devices, torch.device("cpu"))
        with torch.inference_mode(False):
            self._calls = list(self._bound(actions))
            self._outputs = list(map(self._operand, schedule.outputs))

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._take(list(map(taken, inputs)) if self._schedule.donated else inputs)
        index = self._device.index if self._is_accelerated else None
        # Autograd's kernels for the collectives are Python, and take longer than NCCL's calls.
        with torch.accelerator.device_index(index), below_autograd():
            for step in self._calls:
                step()
        outputs: list[Tensor] = map_leaves(partial(_made, self._memory), self._outputs, _Late)
        self._memory.clear()
        return outputs

    @property
    def _is_accelerated(self) -> bool:
        return self._device.type not in ("cpu", "meta")

    def _take(self, inputs: Sequence[Tensor]) -> None:
        """Take the inputs as they are if they lie like the last ones that did not need a copy."""
        if self._input_guard(inputs) and (not self._is_accelerated or _are_aligned(inputs)):
            self._memory.update(zip(self._input_blocks, inputs, strict=True))
            return
        _store(self._memory, self._schedule.inputs, inputs)
        if all(map(_is_at, inputs, self._schedule.inputs)):
            self._input_guard = layout_guard(inputs)

    def _bound(self, actions: Sequence[Callable[..., Any]]) -> Iterator[_Call]:
        """Yield each step, after the allocations that it needs and before what it frees."""
        steps, device = self._schedule.steps, self._device
        given = {*self._schedule.donated, *(x for step in steps for x in step.returned)}
        # An output that no step writes is allocated last.
        before: list[list[_Call]] = [[] for _ in range(len(steps) + 1)]
        after: list[list[_Call]] = [[] for _ in range(len(steps) + 1)]
        for block, life in self._arena.lifetimes.items():
            if block.is_private and block not in given:
                self._lasting[block] = torch.empty(0, dtype=block.dtype, device=block.device)
                memory = self._lasting[block].untyped_storage()
                before[life.start].append(partial(_reserve, memory, block))
                if block.device.type == "cpu" and block.nbytes >= HUGE_PAGE:
                    before[life.start].append(partial(prefer_huge_pages, memory))
                after[life[-1]].append(partial(memory.resize_, 0))
                continue
            if block not in given:
                before[life.start].append(partial(_allocate, self._memory, block))
            after[life[-1]].append(partial(self._memory.pop, block))
        for time, (action, step) in enumerate(zip(actions, steps, strict=True)):
            yield from before[time]
            own = next((x.device for x in step.arguments if x.device.type == device.type), device)
            if own != device:  # A launcher takes the current one.
                yield partial(torch.accelerator.set_device_index, device := own)
            yield self._step(action, step)
            yield from after[time]
        yield from before[-1]

    def _step(self, action: Callable[..., Any], step: ScheduledCall) -> _Call:
        operand = partial(self._operand, is_address=isinstance(step.action, Launch | Batch))
        args, kwargs = map_leaves(operand, (list(step.args), step.kwargs), View)
        late = [(place, *x) for place, x in enumerate(args) if isinstance(x, _Late)]
        if len(late) < len(leaves((args, kwargs), _Late)):
            bound: _Call = partial(_call_nested, self._memory, action, args, kwargs)
        elif late:
            bound = partial(_call, self._memory, partial(action, **kwargs), args, late)
        else:
            bound = partial(action, *args, **kwargs)
        return partial(_keep, self._memory, step.returns, bound) if step.returned else bound

    def _operand(self, view: View, is_address: bool = False) -> Tensor | _Late:
        """With ``is_address`` the step is one of our kernels, which reads no shape or strides."""
        block, offset = self._arena.place(view.storage)
        layout = view.shape, view.strides, offset + view.offset
        if block in self._lasting:
            return restrided(self._lasting[block], *layout)
        return _Late(block, None if is_address and not layout[-1] else layout)


class _Late(NamedTuple):
    """Stands for a view that must be made in each call."""

    block: Storage
    #: Its shape, strides and offset. None if the block's own tensor will do.
    layout: tuple[Sequence[int], Sequence[int], int] | None


def _made(memory: _Memory, x: _Late) -> Tensor:
    return restrided(memory[x.block], *x.layout) if x.layout else memory[x.block]


def _call(memory: _Memory, action: Callable[..., Any], args: list[Any], late: list[Any]) -> Any:
    args = args.copy()
    for place, block, layout in late:
        args[place] = restrided(memory[block], *layout) if layout else memory[block]
    return action(*args)


def _call_nested(memory: _Memory, action: Callable[..., Any], *arguments: Any) -> Any:
    args, kwargs = map_leaves(partial(_made, memory), arguments, _Late)
    return action(*args, **kwargs)


def _reserve(memory: torch.UntypedStorage, block: Storage) -> None:
    memory.resize_(block.nbytes)


def _allocate(memory: _Memory, block: Storage) -> None:
    memory[block] = torch.empty(block.numel, dtype=block.dtype, device=block.device)


def _keep(memory: _Memory, views: Any, step: _Call) -> None:
    _store(memory, views, step())


def _store(memory: _Memory, views: Any, tensors: Any) -> None:
    """Take tensors that others have made for the storages of ``views``."""
    if isinstance(views, View):
        memory[views.storage] = tensors if _is_at(tensors, views) else _copied(tensors, views)
    elif views is not None:
        for view, x in zip(views, tensors, strict=True):
            _store(memory, view, x)


def _is_at(x: Tensor, view: View) -> bool:
    """Whether ``x`` lies in memory as all kernels that read it were promised."""
    if x.shape != view.shape or x.dtype != view.storage.dtype:
        raise TypeError(f"Expected a tensor of {view.type}, but got {x.dtype}{list(x.shape)}.")
    if x.is_conj() or x.is_neg() or (not x.is_cpu and x.data_ptr() % ALIGNMENT):
        return False
    return x.stride() == view.strides or same_strides(view.shape, x.stride(), view.strides)


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    return math.gcd(ALIGNMENT, *map(Tensor.data_ptr, tensors)) == ALIGNMENT


def _copied(x: Tensor, view: View) -> Tensor:
    copy = torch.empty_strided(view.shape, view.strides, dtype=x.dtype, device=x.device)
    write_back(copy, x)
    return copy
