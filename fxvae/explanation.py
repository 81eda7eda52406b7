"""Reports a plan to the user: each rank's work, traffic, memory and time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from torch import fx

from fxvae.cost.memory import memory_at_nodes
from fxvae.cost.time import seconds
from fxvae.cost.work import traffic, unsplit_work, work
from fxvae.ir.ops import op_name
from fxvae.ir.plan import SAFE_ELEMENTS, Plan, Rewrite, Step
from fxvae.ir.provenance import module_path, source_line
from fxvae.pipeline import PartitionedProgram
from fxvae.support.messages import columns, counted
from fxvae.support.units import in_bytes, in_multiply_adds, in_seconds


class Explanation:
    """What each rank would do and what it would cost. ``print`` it for a summary.

    Work and traffic are counted from the plan. Memory and time are predictions.
    """

    def __init__(self, partitions: Sequence[PartitionedProgram]) -> None:
        self._partitions = partitions
        self._plans = [each.plan for each in partitions]

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of ranks; after graph breaks, those of the graph with the most work."""
        rows, cols = max(self._plans, key=lambda plan: unsplit_work(plan.program)).grid
        return rows, cols

    @property
    def world_size(self) -> int:
        return self._plans[0].grid.size

    @property
    def graphs(self) -> int:
        """The number of graphs. More than one means that there are graph breaks."""
        return len(self._plans)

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
        return sum(len(plan.collectives) for plan in self._plans)

    @cached_property
    def bytes_received(self) -> tuple[int, ...]:
        """What each rank receives from the others."""
        return self._per_rank(traffic)

    @cached_property
    def peak_memory(self) -> tuple[int, ...]:
        """The predicted peak of each rank's activations, in bytes."""
        return tuple(
            max(each.peak_memory(rank) for each in self._partitions)
            for rank in range(self.world_size)
        )

    @cached_property
    def prepared_weights(self) -> tuple[int, ...]:
        """The bytes that each rank is predicted to keep between calls, besides the weights."""
        return tuple(
            sum(each.prepared_memory(rank) for each in self._partitions)
            for rank in range(self.world_size)
        )

    @cached_property
    def seconds(self) -> float:
        """The predicted time of a call, by the option ``hardware``."""
        return sum(
            seconds(each.plan, each.options.hardware_for(each.plan.program.device.type))
            for each in self._partitions
        )

    @property
    def rewrites(self) -> dict[str, int]:
        """How many nodes each rewrite handles."""
        return dict(Counter(step.rewrite.value for step in self._steps()))

    @property
    def winograd(self) -> dict[str, int]:
        """How many convolutions run in each Winograd form, such as ``"F(4×4, 3×3)"``."""
        return dict(Counter(self._forms.values()))

    @property
    def warnings(self) -> list[str]:
        """Ops that are gathered for, graph breaks, and tensors too large for some kernels."""
        found = list(plan_warnings(self._plans).values())
        if self.graphs > 1:
            by_rank = zip(*map(output_traffic, self._plans[:-1]), strict=False)
            found.append(
                f"Graph breaks make {self.graphs} graphs, each ending in a gather. That costs the "
                f"busiest rank an extra {in_bytes(max(map(sum, by_rank)))}."
            )
        return found

    def to_dict(self) -> dict[str, Any]:
        """Return all totals and one entry for each node, ready for ``json.dump``."""
        names = "world_size grid graphs work work_share collectives bytes_received peak_memory"
        names += " prepared_weights seconds rewrites winograd warnings"
        totals = {name: getattr(self, name) for name in names.split()}
        return totals | {"nodes": [self._node(step) for step in self._steps()]}

    def table(self) -> str:
        """Return a table with one line for each node that is sharded or that communicates."""
        rows = [("node", "module", "shape", "layout", "rewrite", "received", "why")]
        for step in self._steps():
            if step.rewrite is not Rewrite.REPLICATED or step.node in self._forms:
                node, layout = self._node(step), step.layouts[0] if step.layouts else None
                most = max(node["bytes_received"])
                shape = "×".join(map(str, layout.shape)) if layout else ""
                cells = node["name"], node["module"], shape, str(layout or ""), node["rewrite"]
                form = node["winograd"] and f"it runs as Winograd {node['winograd']}"
                why = "; ".join(filter(None, (step.reason, form)))
                rows.append((*cells, in_bytes(most) if most else "", why))
        return "\n".join(columns(rows))

    def __str__(self) -> str:
        rows, cols = self.grid
        unsplit = max(max(memory_at_nodes(plan.program.graph)) for plan in self._plans)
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
            if steps := list(self._steps(rewrite)):
                collectives = sum(len(step.collectives) for step in steps)
                received = in_bytes(max(self._per_rank(traffic, rewrite)))
                rewrites.append((rewrite.value, str(len(steps)), str(collectives), received))
        notes = [f"{_title(s)}: {s.reason}." for s in self._steps(Rewrite.CHANNEL_SPLIT)]
        sections = [
            f"{counted(self.world_size, 'rank')} on a {rows}×{cols} grid. The "
            f"busiest does {self.work_share:.3f} of an even share of the work, and each joins "
            f"{self.collectives} collectives.",
            f"Predicted time: {in_seconds(self.seconds)}, at {self._hardware}.",
            "\n".join(columns(ranks)),
            "\n".join(columns(rewrites)),
            self._convolutions,
            "\n".join(dict.fromkeys(notes)),
            "\n".join(f"Warning: {warning}" for warning in self.warnings),
        ]
        return "\n\n".join(filter(None, sections))

    __repr__ = __str__

    @cached_property
    def _forms(self) -> dict[fx.Node, str]:
        layers = (each.winograd_layers.items() for each in self._partitions)
        return {node: str(layer) for node, layer in chain.from_iterable(layers)}

    @property
    def _convolutions(self) -> str:
        count = sum(op_name(step.node) == "aten.convolution" for step in self._steps())
        kinds = [f"{number} as Winograd {form}" for form, number in self.winograd.items()]
        kinds += [f"{count - len(self._forms)} direct"] * (count > len(self._forms))
        note = " Work and time count them as direct." if self._forms else ""
        return f"Convolutions: {', '.join(kinds)}.{note}" if count else ""

    @property
    def _hardware(self) -> str:
        figures = self._partitions[0].options.hardware_for(self._plans[0].program.device.type)
        return (
            f"{in_multiply_adds(figures.multiply_adds_per_second)}/s, with links of "
            f"{in_bytes(figures.link_bytes_per_second)}/s and {in_seconds(figures.latency)}"
        )

    @cached_property
    def _unsplit_work(self) -> int:
        return sum(unsplit_work(plan.program) for plan in self._plans)

    def _steps(self, rewrite: Rewrite | None = None) -> Iterator[Step]:
        return (s for plan in self._plans for s in plan.steps if rewrite in (None, s.rewrite))

    def _per_rank(
        self, measure: Callable[[Step, int], int], rewrite: Rewrite | None = None
    ) -> tuple[int, ...]:
        steps = list(self._steps(rewrite))
        return tuple(sum(measure(s, rank) for s in steps) for rank in range(self.world_size))

    def _node(self, step: Step) -> dict[str, Any]:
        ranks = range(self.world_size)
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
            "collectives": [collective.kind for collective in step.collectives],
            "bytes_received": [traffic(step, rank) for rank in ranks],
            "work": [work(step, rank) for rank in ranks],
        }


def plan_warnings(plans: Sequence[Plan]) -> dict[str, str]:
    """Return warnings by subject: ops that fall back to a gather, and too large a tensor."""
    steps = [step for plan in plans for step in plan.steps]
    found: dict[str, str] = {}
    for step in steps:
        if step.rewrite is Rewrite.FALLBACK:
            found.setdefault(op_name(step.node), step.reason)
    sizes = (
        (max(map(math.prod, result.shapes)), step)
        for step in steps
        for instruction in step.instructions
        for result in instruction.results
    )
    elements, largest = max(sizes, key=lambda pair: pair[0], default=(0, None))
    if largest and elements >= SAFE_ELEMENTS:
        found["too many elements"] = (
            f"{_title(largest)} holds {elements:,} elements on one rank. Past 2³¹ some kernels "
            "go silently wrong: use more ranks."
        )
    return found


def output_traffic(plan: Plan) -> tuple[int, ...]:
    """Return the bytes that each rank receives when the plan's results are gathered."""
    return tuple(traffic(plan.steps[-1], rank) for rank in range(plan.grid.size))


def _title(step: Step) -> str:
    return module_path(step.node) or op_name(step.node)
