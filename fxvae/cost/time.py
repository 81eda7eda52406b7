"""What a plan costs each rank: multiply-adds, bytes received and, as a prediction, time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxvae.cost.hardware import Hardware
from fxvae.geometry.indices import Shape
from fxvae.ir.plan import Call, Fetch, Instruction, Plan, Step, map_leaves
from fxvae.ir.program import Program, type_of

aten = torch.ops.aten


def _convolution(out: Shape, x: Shape, weight: Shape, *rest: Any) -> int:
    transposed = rest[4]
    return math.prod(x if transposed else out) * math.prod(weight[1:])


def _attention(out: Shape, query: Shape, key: Shape, *_: Any) -> int:
    return (math.prod(query) + math.prod(out)) * key[-2]


def _product(out: Shape, left: Shape, *_: Any) -> int:
    return math.prod(out) * left[-1]


def _biased_product(out: Shape, bias: Shape, left: Shape, *_: Any) -> int:
    return _product(out, left)


#: From the shape of the result, and the positional arguments with shapes in place of tensors.
_MULTIPLY_ADDS: dict[Any, Callable[..., int]] = {
    aten.convolution.default: _convolution,
    aten.scaled_dot_product_attention.default: _attention,
    **dict.fromkeys((aten.linear.default, aten.matmul.default), _product),
    **dict.fromkeys((aten.mm.default, aten.bmm.default), _product),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _biased_product),
}


def is_heavy(node: fx.Node) -> bool:
    """Whether a node is a convolution, a matrix product or attention."""
    return node.target in _MULTIPLY_ADDS


def node_work(node: fx.Node) -> int:
    """The multiply-adds of a node of a typed graph."""

    def shape(argument: Any) -> Any:
        return type_of(argument).shape if isinstance(argument, fx.Node) else argument

    if not is_heavy(node):
        return 0
    return _MULTIPLY_ADDS[node.target](shape(node), *map_leaves(shape, node.args))


def unsplit_work(program: Program) -> int:
    """The multiply-adds of the whole program on one device."""
    return sum(map(node_work, program.graph.nodes))


def work(step: Step, rank: int) -> int:
    """The multiply-adds of one step on one rank."""
    return sum(_work(call, rank) for call in step.instructions if isinstance(call, Call))


def _work(call: Call, rank: int) -> int:
    if call.function not in _MULTIPLY_ADDS or not call.runs_on(rank):
        return 0
    args, _ = call.arguments(rank, lambda buffer: buffer.shapes[rank])
    return _MULTIPLY_ADDS[call.function](call.results[0].shapes[rank], *args)


def traffic(step: Step, rank: int) -> int:
    """The bytes that one rank receives from others for one step."""
    attributed_bytes = sum(
        i.attributed_bytes[rank]
        for i in step.instructions
        if isinstance(i, Fetch) and i.attributed_bytes
    )
    return attributed_bytes + sum(
        collective.bytes_received(rank) for collective in step.collectives
    )


def seconds(plan: Plan, hardware: Hardware) -> float:
    """The predicted time of a call, running op by op.

    A collective starts once all ranks have reached it, even those with which a rank trades nothing.
    A rank goes on meanwhile with what does not depend on it.
    """
    ranks = range(plan.grid.size)
    # When each rank is done with all so far, and with what does not wait for the last collective.
    done, free = [0.0] * len(ranks), [0.0] * len(ranks)
    late: set[Any] = set()
    for instruction in plan.instructions:
        if isinstance(instruction, Fetch) and (collective := instruction.collective):
            most = max(map(collective.bytes_received, ranks))
            arrival = max(done) + hardware.exchange_seconds(most, len(ranks))
            free, done = done, [arrival] * len(ranks)
            late = set(instruction.results)
        costs = [_seconds(instruction, rank, hardware) for rank in ranks]
        if late.isdisjoint((*instruction.operands, *instruction.results)):
            free = [a + b for a, b in zip(free, costs, strict=True)]
            done = list(map(max, done, free))
        else:
            late.update(instruction.results)
            done = [a + b for a, b in zip(done, costs, strict=True)]
            free = [a + b for a, b in zip(free, costs, strict=True)]
    return max(done)


def _seconds(instruction: Instruction, rank: int, hardware: Hardware) -> float:
    if isinstance(instruction, Fetch):
        copied = [t.result for t in instruction.transfers if not t.route.is_slice(rank)]
        return sum(hardware.op_seconds(0, 2 * result.on(rank).nbytes) for result in copied)
    if instruction.viewed or not instruction.runs_on(rank):
        return 0.0
    touched = sum(each.on(rank).nbytes for each in (*instruction.operands, *instruction.results))
    return hardware.op_seconds(_work(instruction, rank), touched)
