"""Drops and moves the instructions of a plan. Collectives stay, and stay in order."""

from __future__ import annotations

from collections.abc import Collection

from fxvae.ir.instructions import Buffer, Instruction
from fxvae.ir.plan import Plan


def pruned(plan: Plan, root: Instruction) -> Plan:
    """Remove ``root`` and the instructions that depend on it, unless something else needs them."""
    following, instructions = set(root.results), list(plan.instructions)
    for each in instructions:
        if not following.isdisjoint(each.operands):
            following.update(each.results)
    needed, kept = set(plan.outputs), set()
    for each in reversed(instructions):
        if following.isdisjoint(each.results) or needed & {*each.results} or each.collective:
            kept.add(each)
            needed.update(each.operands)
    return plan.rewritten(filter(kept.__contains__, step.instructions) for step in plan.steps)


def hoisted(plan: Plan, early: Collection[Instruction]) -> Plan:
    """Move each instruction of ``early`` up to the step that makes the last of its operands."""
    steps: list[list[Instruction]] = [[] for _ in plan.steps]
    made_in: dict[Buffer, int] = {}
    for own, step in enumerate(plan.steps):
        for each in step.instructions:
            index = own
            if each in early and not each.collective:
                index = max((made_in.get(x, 0) for x in each.operands), default=0)
            steps[index].append(each)
            made_in.update(dict.fromkeys(each.results, index))
    return plan.rewritten(steps)
