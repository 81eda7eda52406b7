"""Copies a slice out early, if it is all that keeps a larger tensor alive.

A slice is planned where it is read. For the cache of a video model that is a whole frame later, and
the activation that it is cut from would live until then.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fxvae.cost.work import is_heavy
from fxvae.ir.instructions import Buffer, Call, Fetch, Instruction, trim
from fxvae.ir.ops import aten
from fxvae.ir.plan import Plan

#: Copies may take this much of the memory that they free.
_WORTHWHILE = 0.75


@dataclass
class _Storage:
    """The memory of one buffer and its views, and the slices of it that are taken much later."""

    size: int
    #: The last step that needs it for more than a late slice, and how many layers had then begun.
    step: int
    layers: int
    late: list[tuple[int, Instruction]] = field(default_factory=list)


def copy_slices_early(plan: Plan) -> Plan:
    steps = [list(step.instructions) for step in plan.steps]
    for storage in _storages(plan):
        if sum(_size(each.results[0]) for _, each in storage.late) <= _WORTHWHILE * storage.size:
            for index, instruction in storage.late:
                steps[index].remove(instruction)
                steps[storage.step] += _copying(instruction)
    return plan.rewritten(steps)


def _storages(plan: Plan) -> list[_Storage]:
    """The storages that are only sliced after two or more further layers have begun."""
    storages: dict[Buffer, _Storage] = {}
    layers = 0
    for index, step in enumerate(plan.steps):
        layers += is_heavy(step.node)
        for instruction in step.instructions:
            read = [storages[x] for x in instruction.operands if x in storages]
            is_late = read and _is_slicing(instruction) and layers > read[0].layers + 1
            for storage in read:
                if is_late:
                    storage.late.append((index, instruction))
                else:
                    storage.step, storage.layers, storage.late = index, layers, []
            for result in instruction.results:
                if is_late or not _is_view(instruction):
                    storages[result] = _Storage(_size(result), index, layers)
                elif read:
                    storages[result] = read[0]
    return list({id(each): each for each in storages.values() if each.late}.values())


def _is_slicing(instruction: Instruction) -> bool:
    if isinstance(instruction, Fetch):
        return not instruction.collective and len(instruction.operands) == 1
    return instruction.function is trim


def _is_view(instruction: Instruction) -> bool:
    if isinstance(instruction, Call):
        return instruction.viewed is not None
    route = instruction.transfers[0].route
    return _is_slicing(instruction) and any(map(route.is_slice, range(len(route.want))))


def _copying(instruction: Instruction) -> list[Instruction]:
    """Instructions that do what a slicing one does, but leave a copy in place of a view."""
    if not _is_view(instruction):
        return [instruction]
    (result,) = instruction.results
    view = replace(result)
    slicing: Instruction
    if isinstance(instruction, Fetch):
        slicing = Fetch((replace(instruction.transfers[0], result=view),), None)
    else:
        slicing = Call.of(trim, instruction.args, {}, view)
    return [slicing, Call.of(aten.clone.default, (view,), {}, result)]


def _size(buffer: Buffer) -> int:
    return sum(buffer.on(rank).nbytes for rank in range(len(buffer.shapes)))
