"""What a plan costs each rank: multiply-adds, bytes received and live memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxvae.geometry.indices import Shape
from fxvae.plan.steps import Buffer, Call, Fetch, Instruction, Plan, Step, leaves, map_leaves
from fxvae.program import Program, TensorType, type_of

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


def unsplit_work(program: Program) -> int:
    """The multiply-adds of the whole program on one device."""

    def shape(argument: Any) -> Any:
        return type_of(argument).shape if isinstance(argument, torch.fx.Node) else argument

    return sum(
        _MULTIPLY_ADDS[node.target](shape(node), *map_leaves(shape, node.args))
        for node in program.graph.nodes
        if node.target in _MULTIPLY_ADDS
    )


def work(step: Step, rank: int) -> int:
    """The multiply-adds of one step on one rank."""
    total = 0
    for call in step.instructions:
        if isinstance(call, Call) and call.function in _MULTIPLY_ADDS and call.runs_on(rank):
            args, _ = call.arguments(rank, lambda buffer: buffer.shapes[rank])
            total += _MULTIPLY_ADDS[call.function](call.results[0].shapes[rank], *args)
    return total


def traffic(step: Step, rank: int) -> int:
    """The bytes that one rank receives from others in one step."""
    return sum(collective.bytes_received(rank) for collective in step.collectives)


def unsplit_peak_memory(program: Program) -> int:
    """The most bytes of activations that one device holds at once, running op by op."""
    events = []
    for node in program.graph.nodes:
        size = sum(type_.nbytes for type_ in leaves(node.meta.get("type"), TensorType))
        if node.op == "call_function" and getattr(node.target, "is_view", False):
            events.append((node.all_input_nodes, [(node, node.args[0])], 0))
        else:
            events.append((node.all_input_nodes, [(node, size * (node.op == "call_function"))], 0))
    return max(_live_bytes(events), default=0)


def memory_over_time(plan: Plan, rank: int) -> list[int]:
    """For each step, the most bytes of activations that one rank holds, running op by op."""
    events = [(i.operands, _made(i, rank), _scratch(i, rank)) for i in plan.instructions]
    live = iter(_live_bytes([*events, (plan.outputs, [], 0)]))
    peaks: list[int] = []
    for step in plan.steps:
        during = [next(live) for _ in step.instructions]
        peaks.append(max(during, default=peaks[-1] if peaks else 0))
    return peaks


def _made(instruction: Instruction, rank: int) -> list[tuple[Any, Any]]:
    if isinstance(instruction, Fetch):
        return [
            (t.result, t.source if t.route.is_slice(rank) else t.result.on(rank).nbytes)
            for t in instruction.transfers
        ]
    if getattr(instruction.function, "is_view", False):
        return [(result, instruction.operands[0]) for result in instruction.results]
    return [(result, result.on(rank).nbytes) for result in instruction.results]


def _scratch(instruction: Instruction, rank: int) -> int:
    """The send and receive buffers of a collective."""
    if not isinstance(instruction, Fetch) or not (collective := instruction.collective):
        return 0
    sent = collective.send_counts(rank)
    elements = sum(sent if collective.kind == "all_to_all" else sent[:1])
    return (elements + sum(collective.receive_counts(rank))) * collective.dtype.itemsize


#: What an instruction reads; what it makes, each with its bytes or with the tensor that it views;
#: and its scratch bytes.
_Event = tuple[Sequence[Any], list[tuple[Any, Any]], int]


def _live_bytes(events: Sequence[_Event]) -> list[int]:
    storage: dict[Any, Any] = {}
    size: dict[Any, int] = {}
    last_use: dict[Any, int] = {}
    for time, (read, made, _) in enumerate(events):
        for tensor, how in made:
            is_view = isinstance(how, Buffer | torch.fx.Node)
            storage[tensor] = storage.get(how, how) if is_view else tensor
            size[tensor] = 0 if is_view else how
        for tensor in (*read, *(tensor for tensor, _ in made)):
            last_use[storage.get(tensor, tensor)] = time
    freed = [0] * len(events)
    for tensor, time in last_use.items():
        freed[time] += size.get(tensor, 0)
    live, curve = 0, []
    for (_, made, scratch), released in zip(events, freed, strict=True):
        live += sum(size[tensor] for tensor, _ in made)
        curve.append(live + scratch)
        live -= released
    return curve
