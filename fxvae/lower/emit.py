"""Writes out one rank's part of a plan as an FX graph of ATen ops and functional collectives."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import fx

from fxvae.cost.memory import may_alias, storages
from fxvae.cost.work import is_heavy
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.instructions import Buffer, Call, Fetch, OutputBuffer
from fxvae.ir.local_attention import LOCAL_ATTENTION
from fxvae.ir.metadata import NodeInfo, annotate, info_of, updates_output_buffer
from fxvae.ir.ops import aten, is_opaque
from fxvae.ir.plan import Plan, Step
from fxvae.ir.program import Program
from fxvae.lower.collectives import Exchanger
from fxvae.lower.local_attention import attend_locally
from fxvae.support._torch.distributed import functional_collectives
from fxvae.support.trees import map_leaves


def emit(
    plan: Plan, rank: int, group_name: str, device: torch.device | None = None
) -> fx.GraphModule:
    """Build the graph of ``rank``. Constants that rules have made are put on ``device``.

    It takes the program's inputs, and returns its outputs. If it has collectives, it also
    returns the last one's token, which keeps all of them alive.
    """
    program = plan.program
    builder = GraphBuilder(device or program.device)
    exchanger = Exchanger(builder, rank, group_name, program.device)
    scope = Scope(builder, program, rank, given_proxies(plan, builder, rank))
    for step in plan.steps:
        builder.info = info_for(step)
        for instruction in step.instructions:
            if isinstance(instruction, Fetch):
                scope.bind(instruction.results, exchanger.fetch(instruction, scope.lookup))
            else:
                scope.run(instruction)
    outputs = _unshared(program, [scope.lookup(buffer) for buffer in plan.outputs])
    # A view would keep all of its storage alive until the later graph has run.
    outputs = [
        aten.clone.default(x) if i in program.sharded_outputs and may_alias(x.node) else x
        for i, x in enumerate(outputs)
    ]
    outputs = list(map(laid_out, outputs, program.dim_orders))
    _wait_late(builder.graph)
    return builder.finish((*outputs, *([] if exchanger.token is None else [exchanger.token])))


def given_proxies(plan: Plan, builder: GraphBuilder, rank: int = 0) -> dict[Buffer, fx.Proxy]:
    """Begin a graph with the program's inputs and constants."""
    proxies = {
        plan.given[n]: builder.input(n.name, plan.given[n].on(rank)) for n in plan.program.inputs
    }
    for place in plan.program.donated:
        successor = plan.program.replaced_by.get(place)
        annotate(list(proxies.values())[place].node, is_donated=True, replaced_by=successor)
    for node, buffer in plan.given.items():
        if node.op == "get_attr":
            proxies[buffer] = builder.attribute(plan.program.constants[str(node.target)])
    return proxies


def info_for(step: Step) -> NodeInfo:
    """The record of the nodes that are written for a step."""
    info = info_of(step.node)
    return NodeInfo(
        source=info.source, local=info.local, upsamples=info.upsamples, origin=step.node.name
    )


class Scope:
    """Maps each buffer of a plan to its proxy on one rank, and writes calls on those proxies."""

    def __init__(
        self, builder: GraphBuilder, program: Program, rank: int, proxies: dict[Buffer, fx.Proxy]
    ) -> None:
        self._builder = builder
        self._constants = program.constants
        self._rank = rank
        self._proxies = dict(proxies)

    def lookup(self, buffer: Buffer) -> fx.Proxy:
        if buffer not in self._proxies:  # The rank has skipped the call, as the result is empty.
            self.bind(buffer, self._builder.full(buffer.shapes[self._rank], 0, buffer))
        return self._proxies[buffer]

    def bind(self, returns: Any, returned: Any) -> None:
        if isinstance(returns, Buffer):
            self._proxies[returns] = returned
            buffers = (*info_of(returned.node).buffers, returns)
            is_output = any(isinstance(buffer, OutputBuffer) for buffer in buffers)
            annotate(returned.node, buffers=buffers, updates_output_buffer=is_output)
        elif returns is not None:
            for index, item in enumerate(returns):
                self.bind(item, returned[index] if item else None)

    def run(self, call: Call) -> None:
        if not call.runs_on(self._rank):
            return
        args, kwargs = map_leaves(self._constant, call.arguments(self._rank, self.lookup), fx.Node)
        if call.function is LOCAL_ATTENTION:
            self.bind(call.returns, attend_locally(*args, **kwargs))
        elif is_opaque(call.function):
            types = map_leaves(lambda buffer: buffer.on(self._rank), call.returns, Buffer)
            self.bind(call.returns, self._builder.call_as(types, call.function, args, kwargs))
        else:
            self.bind(call.returns, call.function(*args, **kwargs))

    def _constant(self, node: fx.Node) -> fx.Proxy:
        """Pass on a subgraph or a generator of the program."""
        return self._builder.attribute(self._constants[str(node.target)])


def _unshared(program: Program, outputs: Sequence[fx.Proxy]) -> list[Any]:
    """Copy an output that has come to share memory with an input or another output."""
    if not outputs:
        return []
    before, now = storages(program.graph), storages(outputs[0].node.graph)
    taken = dict(zip(outputs[0].node.graph.nodes, program.inputs, strict=False))
    return [
        x if taken.setdefault(now[x.node], before[node]) is before[node] else aten.clone.default(x)
        for x, node in zip(outputs, program.outputs, strict=True)
    ]


def laid_out(x: fx.Proxy, order: tuple[int, ...]) -> Any:
    """Give ``x`` the memory format that one device returns, on which a ``view`` may count."""
    if order == tuple(sorted(order)):
        return aten.contiguous.default(x)
    back = [order.index(dim) for dim in range(len(order))]
    if x.node.target is aten.permute.default and updates_output_buffer(x.node.all_input_nodes[0]):
        return x
    return aten.permute.default(aten.contiguous.default(aten.permute.default(x, list(order))), back)


def _wait_late(graph: fx.Graph) -> None:
    """Within a step, put off the wait for a collective past any layer that does not need it."""
    for _, nodes in groupby(list(graph.nodes), key=lambda node: info_of(node).origin):
        waiting: dict[fx.Node, None] = {}
        for node in nodes:
            is_wait = node.target is functional_collectives.wait_tensor.default
            if is_wait or not waiting.keys().isdisjoint(node.all_input_nodes):
                waiting[node] = None
            elif is_heavy(node):
                for each in reversed(waiting):
                    node.append(each)
