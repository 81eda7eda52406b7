"""Predicts how long a plan takes to run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import fx

from fxvae.cost.hardware import Hardware
from fxvae.cost.work import call_work
from fxvae.ir.instructions import Fetch, Instruction
from fxvae.ir.plan import Plan


def seconds(plan: Plan, hardware: Hardware, rates: Mapping[fx.Node, float] = {}) -> float:
    """The predicted time of a call, running op by op. Some nodes have ``rates`` of their own.

    A collective starts once all ranks have reached it, even those with which a rank trades nothing.
    A rank goes on meanwhile with what does not depend on it.
    """
    ranks = range(plan.grid.size)
    # For each rank: when it is done with all instructions so far, and when it would be if it did
    # not have to wait for the last collective. `late` holds the buffers that do wait for that.
    done, free = [0.0] * len(ranks), [0.0] * len(ranks)
    late: set[Any] = set()
    for node, instruction in ((s.node, each) for s in plan.steps for each in s.instructions):
        if collective := instruction.collective:
            most = max(map(collective.bytes_received, ranks))
            arrival = max(done) + hardware.exchange_seconds(most, len(ranks))
            free, done = done, [arrival] * len(ranks)
            late = set(instruction.results)
        costs = [_seconds(instruction, rank, hardware, rates.get(node)) for rank in ranks]
        free = [a + b for a, b in zip(free, costs, strict=True)]
        if late.isdisjoint((*instruction.operands, *instruction.results)):
            done = list(map(max, done, free))
        else:
            late.update(instruction.results)
            done = [a + b for a, b in zip(done, costs, strict=True)]
    return max(done)


def _seconds(instruction: Instruction, rank: int, hardware: Hardware, rate: float | None) -> float:
    if isinstance(instruction, Fetch):
        copied = [t.result for t in instruction.transfers if not t.route.is_slice(rank)]
        return sum(hardware.op_seconds(0, 2 * result.on(rank).nbytes) for result in copied)
    if instruction.viewed or not instruction.runs_on(rank):
        return 0.0
    work = call_work(instruction, rank)
    if rate and work:
        return work / rate
    touched = sum(each.on(rank).nbytes for each in (*instruction.operands, *instruction.results))
    return hardware.op_seconds(work, touched)
