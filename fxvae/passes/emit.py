"""Writes out one rank's part of a plan as an FX graph of ATen ops and functional collectives."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxvae._torch import HigherOrderOperator, OpOverload
from fxvae.passes.exchange import Exchanger
from fxvae.passes.writer import Writer
from fxvae.plan.steps import Buffer, Call, Fetch, Plan, map_leaves
from fxvae.program import SOURCE_KEYS

aten = torch.ops.aten


def emit(
    plan: Plan, rank: int, group_name: str, device: torch.device | None = None
) -> fx.GraphModule:
    """The graph of ``rank``, with the constants that rules make on ``device``.

    It takes the program's inputs whole, and returns its outputs. If it has collectives, it also
    returns the last one's token, which keeps all of them alive. ``node.meta["origin"]`` names the
    node of the program that a node stands for, and ``node.meta["buffers"]`` what it holds.
    """
    program = plan.program
    writer = Writer(device or program.device)
    exchanger = Exchanger(writer, rank, group_name)
    proxies: dict[Buffer, Any] = {}
    for node, buffer in plan.given.items():
        if node.op == "placeholder":
            proxies[buffer] = writer.input(node.name)
    for node, buffer in plan.given.items():
        if node.op == "get_attr":
            proxies[buffer] = writer.attribute(program.constants[str(node.target)])

    def bind(returns: Any, returned: Any) -> None:
        if isinstance(returns, Buffer):
            proxies[returns] = returned
            returned.node.meta.setdefault("buffers", []).append(returns)
        elif returns is not None:
            for index, item in enumerate(returns):
                bind(item, returned[index] if item else None)

    def passed_on(argument: Any) -> Any:
        is_constant = isinstance(argument, fx.Node)
        return writer.attribute(program.constants[argument.target]) if is_constant else argument

    def run(call: Call) -> Any:
        args, kwargs = map_leaves(passed_on, call.arguments(rank, proxies.__getitem__))
        if isinstance(call.function, OpOverload | HigherOrderOperator):
            return writer.call(call.function, *args, **kwargs)
        return call.function(*args, **kwargs)

    for step in plan.steps:
        source = {key: step.node.meta[key] for key in SOURCE_KEYS if key in step.node.meta}
        writer.meta = {"origin": step.node.name, **source}
        for instruction in step.instructions:
            if isinstance(instruction, Fetch):
                sources = [proxies[buffer] for buffer in instruction.operands]
                bind(instruction.results, exchanger.fetch(instruction, sources))
            elif instruction.runs_on(rank):
                bind(instruction.returns, run(instruction))
            else:
                for result in instruction.results:
                    bind(result, writer.full(result.shapes[rank], 0, result))

    outputs = map(_laid_out, (proxies[buffer] for buffer in plan.outputs), program.dim_orders)
    return writer.finish((*outputs, *([] if exchanger.token is None else [exchanger.token])))


def _laid_out(x: fx.Proxy, order: tuple[int, ...]) -> Any:
    """Give ``x`` the memory format that one device returns, on which a ``view`` may count."""
    if order == tuple(sorted(order)):
        return aten.contiguous.default(x)
    dense = aten.contiguous.default(aten.permute.default(x, list(order)))
    return aten.permute.default(dense, [order.index(dim) for dim in range(len(order))])
