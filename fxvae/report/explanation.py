"""Reports a plan to the user: each rank's work, traffic, memory and time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from torch import fx

from fxvae.cost.memory import ClipMemory, memory_at_nodes
from fxvae.cost.work import traffic, unsplit_work, work
from fxvae.driver.compile import Memory, predict_memory, predict_seconds
from fxvae.driver.fit import Plans, smallest_limit
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.driver.scripts import script_peak
from fxvae.ir.ops import op_name
from fxvae.ir.plan import Rewrite, Step
from fxvae.ir.provenance import module_path, source_line
from fxvae.report.handover import Handover
from fxvae.report.measured import measured_choices
from fxvae.report.summary import output_traffic, plan_warnings
from fxvae.support.messages import columns, counted
from fxvae.support.units import in_bytes, in_multiply_adds, in_seconds


class Explanation:
    """What each rank would do and what it would cost. ``print`` it for a summary.

    Work and traffic are counted from the plan. Memory and time are predictions.
    """

    def __init__(
        self, partitions: Sequence[PartitionedProgram], remarks: Sequence[str] = ()
    ) -> None:
        self._partitions, self._remarks = partitions, tuple(remarks)
        # The chunks of a long clip repeat, so each plan is looked at once, and counted.
        counts = Counter(map(id, partitions))
        self._distinct = list({id(each): each for each in partitions}.values())
        self._plans = [each.plan for each in self._distinct]
        self._handovers: dict[int, Handover] = {}
        self._memories: dict[tuple[int, int], Memory] = {}
        self._counted = [(each, counts[id(each)]) for each in self._distinct]
        self._calls = list(_calls(partitions))
        self._scripts = [plans[0].script for plans in self._calls if plans[0].script]
        self._plain = [each for plans in self._calls if not plans[0].script for each in plans]
        self._running = running_plans(partitions)

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of ranks; after graph breaks, those of the graph with the most work."""
        rows, cols = max(
            (each.plan for each, _ in self._running), key=lambda x: unsplit_work(x.program)
        ).grid
        return rows, cols

    @property
    def world_size(self) -> int:
        return self._plans[0].grid.size

    @property
    def graphs(self) -> int:
        """The number of graphs. More than one means that there are graph breaks."""
        return max(sum(each.role == "graph" for each in self._partitions), 1)

    @cached_property
    def work(self) -> tuple[int, ...]:
        """The multiply-adds of each rank."""
        return self._per_rank(work)

    @property
    def work_share(self) -> float:
        """The busiest rank's work, in even shares of one device's. 1 is a perfect split."""
        return max(self.work) * self.world_size / self._unsplit_work if self._unsplit_work else 1.0

    @property
    def collectives(self) -> int:
        """How many collectives each rank joins."""
        return sum(len(each.plan.collectives) * n for each, n in self._running)

    @cached_property
    def bytes_received(self) -> tuple[int, ...]:
        """What each rank receives from the others."""
        return self._per_rank(traffic)

    @cached_property
    def peak_memory(self) -> tuple[int, ...]:
        """The predicted peak of each rank's activations, in bytes."""
        return tuple(map(self._peak, range(self.world_size)))

    @cached_property
    def smallest_limit(self) -> int:
        """The lowest ``memory_limit`` that the call can meet. It is planned when asked for."""
        return max(map(smallest_limit, {id(plans[0]): plans for plans in self._calls}.values()))

    @property
    def unsplit_peak_memory(self) -> int:
        """The predicted peak of the activations on one device, op by op."""
        peak = max(max(memory_at_nodes(plan.program.graph)) for plan in self._plans)
        return peak + _clip(self._partitions, 0).delivered

    @cached_property
    def prepared_weights(self) -> tuple[int, ...]:
        """The bytes that each rank is predicted to keep between calls, besides the weights."""

        def kept(rank: int) -> int:
            shared: dict[Hashable, int] = {}
            # Only the chunks of a clip are known to share inputs.
            for each in {id(each): each for each in self._plain}.values():
                owner = None if each.role == "chunk" else id(each)
                shared |= {(owner, key): n for key, n in self._memory(each, rank).prepared.items()}
            return sum(shared.values()) + sum({id(x): x.prepared for x in self._scripts}.values())

        return tuple(map(kept, range(self.world_size)))

    @cached_property
    def sharded_state(self) -> tuple[int, ...]:
        """The most bytes that one graph leaves sharded on each rank, halos included."""
        return tuple(
            max(sum(p.outputs[i].on(rank).nbytes for i in p.shard_specs) for p in self._plans)
            for rank in range(self.world_size)
        )

    @cached_property
    def seconds(self) -> float:
        """The predicted time of a call, by the option ``hardware`` or by what tuning measured."""
        return sum(predict_seconds(each) * n for each, n in self._running)

    @cached_property
    def measured(self) -> dict[str, Any]:
        """The choices of this call that tuning has measured, such as ``{"grid": (1, 2)}``."""
        return measured_choices(self._distinct)

    @property
    def rewrites(self) -> dict[str, int]:
        """How many nodes each rewrite handles."""
        return self._tally(lambda step: step.rewrite.value)

    @property
    def winograd(self) -> dict[str, int]:
        """How many convolutions run in each Winograd form, such as ``"F(4×4, 3×3)"``."""
        return self._tally(lambda step: self._forms.get(step.node))

    @property
    def kernels(self) -> dict[str, int]:
        """How often the first rank runs each piece of compiled code. Empty with no compiler."""
        tally: Counter[str] = Counter()
        for each, count in self._running:
            tally.update({name: n * count for name, n in self._handover(each).launches.items()})
        return dict(tally.most_common())

    @property
    def graph_breaks(self) -> list[dict[str, Any]]:
        """Each ``cause`` of a graph's end, its ``count``, and the most ``bytes`` received there."""
        ended: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        for each in [each for each in self._partitions if each.role == "graph"][:-1]:
            ended[each.graph_break or "the graph ends"].append(output_traffic(each.plan))
        return [
            {"cause": cause, "count": len(rows), "bytes": max(map(sum, zip(*rows, strict=True)))}
            for cause, rows in sorted(ended.items(), key=lambda item: -len(item[1]))
        ]

    @property
    def notes(self) -> list[str]:
        """Lines on algorithms, kernels, prepared weights, sharded tensors and graph breaks."""
        lines = [self._convolutions, self._code, self._tuning, *self._remarks, *self._bands]
        if prepared := max(self.prepared_weights):
            lines.append(f"Prepared weights: {in_bytes(prepared)} a rank, kept between calls.")
        if most := max(len(plan.shard_specs) for plan in self._plans):
            lines.append(
                f"Sharded between graphs: up to {counted(most, 'tensor')}, and "
                f"{in_bytes(max(self.sharded_state))} a rank."
            )
        lines += [
            f"Graph break, {counted(each['count'], 'time')}, for {in_bytes(each['bytes'])} "
            f"received: {each['cause']}"
            for each in self.graph_breaks
        ]
        return list(filter(None, lines))

    @property
    def warnings(self) -> list[str]:
        """Ops that are gathered for, and graph breaks."""
        found = list(plan_warnings(self._plans).values())
        if self.graphs > 1 and self._partitions[0].options.state == "whole":
            by_rank = zip(*(output_traffic(p.plan) for p in self._partitions[:-1]), strict=False)
            found.append(
                f"Graph breaks make {self.graphs} graphs, each ending in a gather. That costs the "
                f"busiest rank an extra {in_bytes(max(map(sum, by_rank)))}."
            )
        return found

    def to_dict(self) -> dict[str, Any]:
        """Return all totals and one entry for each node, ready for ``json.dump``."""
        names = "world_size grid graphs work work_share collectives bytes_received peak_memory"
        names += " prepared_weights sharded_state seconds rewrites winograd warnings"
        names += " kernels graph_breaks measured"
        totals = {name: getattr(self, name) for name in names.split()}
        return totals | {"nodes": [self._node(*pair) for pair in self._steps()]}

    def table(self) -> str:
        """Return a table with one line for each node that is sharded or that communicates."""
        rows = [("node", "module", "shape", "layout", "rewrite", "received", "why")]
        for planned, step in self._steps():
            if step.rewrite is not Rewrite.REPLICATED or step.node in self._forms:
                node, layout = self._node(planned, step), step.layouts[0] if step.layouts else None
                most = max(node["bytes_received"])
                shape = "×".join(map(str, layout.shape)) if layout else ""
                cells = node["name"], node["module"], shape, str(layout or ""), node["rewrite"]
                rows.append((*cells, in_bytes(most) if most else "", "; ".join(_remarks(node))))
        return "\n".join(columns(rows))

    def __str__(self) -> str:
        rows, cols = self.grid
        unsplit = self.unsplit_peak_memory
        ranks: list[tuple[str, ...]] = [
            ("rank", "work", "received", "peak memory (predicted)", "prepared weights")
        ]
        for rank in range(self.world_size):
            totals = self.bytes_received, self.peak_memory, self.prepared_weights
            sizes = (in_bytes(each[rank]) for each in totals)
            ranks.append((str(rank), in_multiply_adds(self.work[rank]), *sizes))
        ranks.append(("unsplit", in_multiply_adds(self._unsplit_work), "", in_bytes(unsplit), ""))
        rewrites = [("rewrite", "nodes", "collectives", "received by the busiest rank")]
        for rewrite in Rewrite:
            if steps := list(self._counted_steps(rewrite)):
                collectives = sum(len(step.collectives) * n for step, n in steps)
                received = in_bytes(max(self._per_rank(traffic, rewrite)))
                rewrites.append(
                    (rewrite.value, str(sum(n for _, n in steps)), str(collectives), received)
                )
        notes = [f"{_title(s)}: {s.reason}." for s, _ in self._counted_steps(Rewrite.CHANNEL_SPLIT)]
        sections = [
            f"{counted(self.world_size, 'rank')} on a {rows}×{cols} grid. The "
            f"busiest does {self.work_share:.3f} of an even share of the work, and each joins "
            f"{self.collectives} collectives.",
            f"Predicted time: {in_seconds(self.seconds)}, at {self._hardware}.",
            "\n".join(columns(ranks)),
            "\n".join(columns(rewrites)),
            "\n".join(self.notes),
            "\n".join(dict.fromkeys(notes)),
            "\n".join(f"Warning: {warning}" for warning in self.warnings),
        ]
        return "\n\n".join(filter(None, sections))

    __repr__ = __str__

    @cached_property
    def _forms(self) -> dict[fx.Node, str]:
        layers = (each.decisions.winograd_layers.items() for each in self._distinct)
        return {node: str(layer) for node, layer in chain.from_iterable(layers)}

    @property
    def _convolutions(self) -> str:
        count = self._tally(lambda step: op_name(step.node)).get("aten.convolution", 0)
        direct = count - sum(self.winograd.values())
        kinds = [f"{number} as Winograd {form}" for form, number in self.winograd.items()]
        if direct:
            kinds.append(f"{direct} direct")
        counts = "Work counts" if "convolution" in self.measured else "Work and time count"
        note = f" {counts} them as direct." if self._forms else ""
        return f"Convolutions: {', '.join(kinds)}.{note}" if count else ""

    @property
    def _tuning(self) -> str:
        listed = ", ".join(f"{name}={value}" for name, value in self.measured.items())
        return f"Measured by tuning: {listed}." if listed else ""

    @property
    def _bands(self) -> Iterator[str]:
        """Say how each script saves memory, and what that costs."""
        for plans in {id(plans[0]): plans for plans in self._calls}.values():
            if (planned := plans[0].script) and planned.script.summary:
                before, after = _total_work(plans), _total_work(planned.plans)
                cost = f" That takes {after / before:.2f}× the work." if before else ""
                yield f"Bands: {planned.script.summary}.{cost}"

    @property
    def _code(self) -> str:
        first = self._partitions[0]
        name = first.decisions.target.name
        if name == "eager":
            line = "Compiler: none, so ops run one by one."
            if first.options.compiler == "auto" and first.decisions.device.type == "meta":
                line += ' compiler="inductor" or hardware="cpu" plans for Inductor.'
            return line
        if not (kernels := self.kernels):
            return f"Compiler: {name}, with no code that runs twice."
        most = ", ".join(f"{kernel} ×{count}" for kernel, count in list(kernels.items())[:3])
        return (
            f"Compiler: {name}. Rank 0 makes {counted(sum(kernels.values()), 'call')} of "
            f"{counted(len(kernels), 'piece')} of code, led by {most}."
        )

    def _memory(self, planned: PartitionedProgram, rank: int) -> Memory:
        if (id(planned), rank) not in self._memories:
            self._memories[id(planned), rank] = predict_memory(planned, rank)
        return self._memories[id(planned), rank]

    def _handover(self, planned: PartitionedProgram) -> Handover:
        if id(planned) not in self._handovers:
            self._handovers[id(planned)] = Handover.of(planned, 0)
        return self._handovers[id(planned)]

    @property
    def _hardware(self) -> str:
        figures = self._partitions[0].options.hardware_for(self._plans[0].program.device.type)
        return (
            f"{in_multiply_adds(figures.multiply_adds_per_second)}/s, with links of "
            f"{in_bytes(figures.link_bytes_per_second)}/s and {in_seconds(figures.latency)}"
        )

    @cached_property
    def _unsplit_work(self) -> int:
        return sum(unsplit_work(each.plan.program) * n for each, n in self._counted)

    def _peak(self, rank: int) -> int:
        distinct = {id(each): each for each in self._plain}.values()
        peak = max((self._memory(each, rank).activations for each in distinct), default=0)
        peak = _clip(self._plain, rank)._replace(chunk=peak).peak
        return max([peak, *(script_peak(script, rank) for script in self._scripts)])

    def _steps(self) -> Iterator[tuple[PartitionedProgram, Step]]:
        return ((each, step) for each in self._partitions for step in each.plan.steps)

    def _counted_steps(self, rewrite: Rewrite | None = None) -> Iterator[tuple[Step, int]]:
        for each, count in self._running:
            yield from ((s, count) for s in each.plan.steps if rewrite in (None, s.rewrite))

    def _tally(self, name_of: Callable[[Step], str | None]) -> dict[str, int]:
        tally: Counter[str] = Counter()
        for step, count in ((s, n) for each, n in self._counted for s in each.plan.steps):
            tally.update({name: count} if (name := name_of(step)) else {})
        return dict(tally)

    def _per_rank(
        self, measure: Callable[[Step, int], int], rewrite: Rewrite | None = None
    ) -> tuple[int, ...]:
        steps, ranks = list(self._counted_steps(rewrite)), range(self.world_size)
        return tuple(sum(measure(step, rank) * n for step, n in steps) for rank in ranks)

    def _node(self, planned: PartitionedProgram, step: Step) -> dict[str, Any]:
        ranks, handover = range(self.world_size), self._handover(planned)
        return {
            "name": step.node.name,
            "op": op_name(step.node),
            "module": module_path(step.node),
            "source": source_line(step.node),
            "shapes": [layout.shape for layout in step.layouts],
            "layouts": list(map(str, step.layouts)),
            "rewrite": step.rewrite.value,
            "reason": step.reason,
            "winograd": self._forms.get(step.node),
            "kernels": handover.kernels_of(step.node.name),
            "prepared_weights": handover.prepared_for(step.node.name),
            "stays_sharded": step.node in planned.plan.sharded_nodes,
            "collectives": [collective.kind for collective in step.collectives],
            "bytes_received": [traffic(step, rank) for rank in ranks],
            "work": [work(step, rank) for rank in ranks],
        }


def running_plans(partitions: Sequence[PartitionedProgram]) -> list[tuple[PartitionedProgram, int]]:
    """Return each plan that runs, and how often. A script's steps stand for what it replaces."""
    calls = (plans[0].script.plans if plans[0].script else plans for plans in _calls(partitions))
    running = list(chain.from_iterable(calls))
    counts = Counter(map(id, running))
    return [(each, counts[key]) for key, each in {id(each): each for each in running}.items()]


def _calls(partitions: Sequence[PartitionedProgram]) -> Iterator[Plans]:
    """Yield each graph by itself, and the chunks and deliveries of one call together."""
    place = 0
    while place < len(partitions):
        clip = partitions[place].clip
        count = 2 * len(clip.chunks) if clip else 1
        yield partitions[place : place + count]
        place += count


def _clip(partitions: Plans, rank: int) -> ClipMemory:
    plans = [each.plan for each in partitions if each.role in ("chunk", "delivery")]
    return ClipMemory.of(plans, rank) if len(plans) > 2 else ClipMemory(0, 0, 0)


def _total_work(plans: Plans) -> int:
    distinct = {id(each): each.plan.program for each in plans}
    return sum(unsplit_work(distinct[key]) * n for key, n in Counter(map(id, plans)).items())


def _remarks(node: Mapping[str, Any]) -> Iterator[str]:
    """Say why a node of ``to_dict`` is split as it is, and what the compiler makes of it."""
    if node["reason"]:
        yield node["reason"]
    if node["winograd"]:
        yield f"it runs as Winograd {node['winograd']}"
    yield from node["kernels"]
    if node["prepared_weights"]:
        yield f"{in_bytes(node['prepared_weights'])} of prepared weights"
    if node["stays_sharded"]:
        yield "it stays sharded"


def _title(step: Step) -> str:
    return module_path(step.node) or op_name(step.node)
