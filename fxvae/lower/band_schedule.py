"""Writes all bands of a plan into one graph, in an order that keeps few of them alive.

The plan's ranks become the bands, and what they would send each other becomes a copy of a few rows.
Nothing is computed twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from torch import fx

from fxvae.cost.work import is_heavy
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.instructions import Buffer, Call, PerRank, Transfer
from fxvae.ir.metadata import SHARED, NodeInfo, Task, info_of
from fxvae.ir.ops import aten, is_collective
from fxvae.ir.plan import Plan
from fxvae.lower.assembly import Assembler, Block
from fxvae.lower.emit import Scope, given_proxies, info_for
from fxvae.support.trees import leaves


def interleave(plan: Plan) -> fx.GraphModule:
    """A graph that computes the plan's program. Each node is marked with its task."""
    scheduler = BandScheduler(plan)
    for step in plan.steps:
        scheduler.info = info_for(step)
        for instruction in step.instructions:
            if isinstance(instruction, Call):
                scheduler.call(instruction)
            else:
                scheduler.fetch(instruction.transfers)
    return scheduler.finish(plan.outputs)


class BandScheduler:
    """Writes each instruction once for each band, or only once if all bands would do the same."""

    def __init__(self, plan: Plan) -> None:
        self.info = NodeInfo()
        self._builder = GraphBuilder(plan.program.device)
        given = given_proxies(plan, self._builder)
        self._scopes = [Scope(self._builder, plan.program, b, given) for b in range(plan.grid.size)]
        self._shared = set(given)
        self._stage = 0

    def call(self, call: Call) -> None:
        varying = (each.values for each in leaves((call.args, call.kwargs), PerRank))
        is_shared = self._shared.issuperset(call.operands) and all(
            len(set(map(repr, values))) == 1
            for values in (*varying, *(result.shapes for result in call.results))
        )
        self._each_band(is_shared, call.results, lambda band: self._scopes[band].run(call))

    def fetch(self, transfers: tuple[Transfer, ...]) -> None:
        is_shared = {t: len(set(t.route.want)) == 1 for t in transfers}
        self._stage += any(
            t.source not in self._shared and (is_shared[t] or not t.route.is_local)
            for t in transfers
        )
        for t in transfers:
            self._each_band(is_shared[t], [t.result], partial(self._transfer, t))

    def finish(self, outputs: Iterable[Buffer]) -> fx.GraphModule:
        returned = list(map(self._scopes[0].lookup, outputs))
        _schedule(self._builder.graph)
        self._builder.info = NodeInfo()
        return self._builder.finish(returned)

    def _each_band(
        self, is_shared: bool, results: Iterable[Buffer], write: Callable[[int], None]
    ) -> None:
        for band in range(1 if is_shared else len(self._scopes)):
            task = Task(self._stage, SHARED if is_shared else band)
            self._builder.info = self.info._replace(task=task)
            write(band)
        for result in results if is_shared else ():
            self._shared.add(result)
            for scope in self._scopes[1:]:
                scope.bind(result, self._scopes[0].lookup(result))

    def _transfer(self, transfer: Transfer, band: int) -> None:
        assembler = Assembler(self._builder, transfer.result, transfer.fill)
        own = self._builder.info
        blocks = []
        for source, _, region in transfer.route.arriving(band):
            shard = Block(self._scopes[source].lookup(transfer.source), transfer.route.have[source])
            maker = info_of(shard.tensor.node).task
            if maker.band not in (SHARED, own.task.band) and region != shard.region:
                # Its band sets a copy aside as late as it can, so that the rest can go.
                latest = max(maker, Task(self._stage - 1, maker.band))
                self._builder.info = own._replace(task=latest)
                piece = aten.clone.default(assembler.build([shard], region))
                self._builder.info = own
            else:
                piece = assembler.build([shard], region)
            blocks.append(Block(piece, region))
        self._scopes[band].bind(transfer.result, assembler.build(blocks, transfer.route.want[band]))


def _schedule(graph: fx.Graph) -> None:
    """Run each task when another needs it, so that a band is used up before the next is made."""
    tasks: dict[Task, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.op == "call_function":
            tasks.setdefault(info_of(node).task, []).append(node)
    communicating = [task.stage for task, nodes in tasks.items() if any(map(is_collective, nodes))]

    def is_due(task: Task) -> bool:
        # Ranks need different bands first. To reach each collective together, they finish layers.
        before_collective = task.stage < max(communicating, default=0)
        return task.band == SHARED or (before_collective and any(map(is_heavy, tasks[task])))

    *_, last = graph.nodes
    stack = [*sorted(tasks, reverse=True), *sorted(filter(is_due, tasks), reverse=True)]
    done: set[Task] = set()
    while stack:
        task = stack[-1]
        read = (x for node in tasks[task] for x in node.all_input_nodes if x.op == "call_function")
        if task not in done and (missing := {info_of(x).task for x in read} - done - {task}):
            stack += sorted(missing, reverse=True)
        elif stack.pop() not in done:
            done.add(task)
            for node in tasks[task]:
                if node is not last:
                    last.append(node)
                last = node
