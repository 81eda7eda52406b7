"""Collects all that the diff knows about one call, and converts it to JSON data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import compress
from typing import Any, NamedTuple

from fxvae.debug import notation
from fxvae.debug.divergence import Divergence, finite_or_none
from fxvae.debug.listings import PER_RANK, STAGES, Lines, listing
from fxvae.debug.nodes import MEANINGS, REWRITES, Node, NodeReport, report_nodes
from fxvae.debug.numeric import Verdict
from fxvae.debug.origins import Origins
from fxvae.debug.plane import ShardMap
from fxvae.debug.view import Selection, Side
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.report.explanation import Explanation
from fxvae.support.messages import counted
from fxvae.support.units import in_bytes

#: The version of the JSON. It goes up when a key is removed or changes its meaning.
FORMAT = 1
#: The fields whose key in the JSON is not their name.
_JSON_KEYS = {"reports": "fates", "shard_map": "picture"}


class Run(NamedTuple):
    """One run of a graph, or of a chunk of a clip, with the numeric check's verdict on it."""

    origins: Origins
    verdict: Verdict | None = None


@dataclass
class Variant:
    """One set of options, with its plan for each graph of the call."""

    world_size: int
    options: Options
    #: In the order of the call.
    runs: list[Run] = field(default_factory=list)
    remarks: Sequence[str] = ()
    #: The types of the call's tensors, if it is a replay, whose chunks take only some frames.
    clip: Sequence[TensorType] = ()
    #: The types of such a call's results.
    clip_results: Sequence[TensorType] = ()
    #: Each distinct graph, once :meth:`fold` has found them.
    graphs: list[Origins] = field(default_factory=list)
    #: One for each of those, on all its runs, if the ranks were run.
    verdicts: list[Verdict] = field(default_factory=list)

    def fold(self, groups: Iterable[Sequence[int]]) -> None:
        """Make one graph of each group of runs, which are given by their places."""
        for places in groups:
            self.graphs.append(self.runs[places[0]].origins)
            if verdicts := [found for place in places if (found := self.runs[place].verdict)]:
                self.verdicts.append(reduce(Verdict.merged, verdicts))

    @cached_property
    def explanation(self) -> Explanation:
        return Explanation([run.origins.planned for run in self.runs], self.remarks)

    @property
    def label(self) -> str:
        """The grid and any non-default options: ``8 ranks on a 2×4 grid, optimize=False``."""
        rows, cols = self.explanation.grid
        label, defaults = f"{counted(self.world_size, 'rank')} on a {rows}×{cols} grid", Options()
        for name, value in vars(self.options).items():
            if name not in ("grid", "group", "choices") and value != getattr(defaults, name):
                label += f", {name}={getattr(value, '__name__', None) or repr(value)}"
        return label

    @property
    def divergence(self) -> Divergence | None:
        return next((found.first for _, found in self.runs if found and found.first), None)

    def error(self, node: Node) -> float | None:
        return self.verdicts[node.graph].errors.get(node.name) if self.verdicts else None

    def rounding(self, node: Node) -> float | None:
        """How far a convolution's Winograd form is from the direct one, if that was compared."""
        return self.verdicts[node.graph].winograd.get(node.name) if self.verdicts else None

    def compiled(self, node: Node, rank: int) -> list[str]:
        """What the compiler makes of a node on one rank: its prepared weights, and its kernels."""
        origins = self.graphs[node.graph]
        given, names = origins.handover(rank), [x.name for x in origins.simplified[node.name]]
        prepared = sum(map(given.prepared_for, names))
        kernels = dict.fromkeys(kernel for name in names for kernel in given.kernels_of(name))
        weights = [f"{in_bytes(prepared)} of prepared weights"] if prepared else []
        return weights + [f"{kernel} ×{given.launches[kernel]}" for kernel in kernels]

    def is_wrong(self, node: Node) -> bool:
        return bool(self.verdicts) and node.name in self.verdicts[node.graph].wrong

    @property
    def verdict(self) -> str | None:
        """What the numeric check found, in a few sentences."""
        if not self.verdicts:
            return None
        errors = [error for verdict in self.verdicts for error in verdict.errors.values()]
        if self.divergence:
            wrong = sum(len(verdict.wrong) for verdict in self.verdicts)
            found = f"{self.divergence}\nWrong: {wrong} of the {len(errors)} nodes compared."
        else:
            found = (
                f"No divergence in {len(errors)} nodes, run op by op with no compiler.\nThe "
                f"largest error is {max(errors, default=0):.1e} of a node's largest value."
            )
        forms = [(error, name) for each in self.verdicts for name, error in each.winograd.items()]
        if forms:
            error, name = max(forms)
            found += (
                f"\nApart from that, Winograd rounds {counted(len(forms), 'convolution')} "
                f"differently, by up to {error:.1e} at {name}. That is no fault of a rule, and "
                'convolution="direct" avoids it.'
            )
        return found


class Findings:
    """The reports on all nodes of a call, under each variant.

    Listings are made on first use, because emitting every rank takes longer than planning.
    """

    def __init__(self, title: str, variants: Sequence[Variant]) -> None:
        self.title = title
        self.variants = variants
        # Gathers that end the call under only one variant count in its totals, and have no nodes.
        groups: dict[tuple[Origins, ...], list[int]] = defaultdict(list)
        for place, runs in enumerate(zip(*(variant.runs for variant in variants), strict=False)):
            groups[tuple(run.origins for run in runs)].append(place)
        for variant in variants:
            variant.fold(groups.values())
        #: How often the call runs each distinct graph.
        self.runs = list(map(len, groups.values()))
        self.nodes = report_nodes([variant.graphs for variant in variants], self.runs)
        self._listings: dict[Side, list[Lines]] = {}

    @property
    def inputs(self) -> str:
        """The types of the call's inputs, without the weights."""
        if clip := self.variants[0].clip:
            return ", ".join(map(notation.type_text, clip))
        program = self.variants[0].graphs[0].planned.captured
        data = compress(program.inputs, program.activations)
        return ", ".join(notation.type_text(info_of(node).type) for node in data)

    @property
    def result(self) -> str:
        """The type of the call's largest result, such as a decoder's picture."""
        variant = self.variants[0]
        outputs = variant.runs[-1].origins.planned.captured.outputs
        types = variant.clip_results or list(map(type_of, outputs))
        return notation.type_text(max(types, key=lambda each: each.numel)) if types else ""

    @property
    def graphs(self) -> list[dict[str, Any]]:
        """The role of each distinct graph, and how often it runs, as JSON data."""
        pairs = zip(self.variants[0].graphs, self.runs, strict=True)
        return [{"role": origins.planned.role, "runs": runs} for origins, runs in pairs]

    @property
    def replay(self) -> str | None:
        """A sentence on how often each chunk runs, if the call is a replay."""
        runs = [each["runs"] for each in self.graphs if each["role"] == "chunk"]
        if not runs:
            return None
        return (
            f"The clip is replayed in {sum(runs)} chunks. The {len(runs)} distinct ones are shown, "
            f"and run {', '.join(f'{n}×' for n in runs)}. Totals count every run."
        )

    def code(self, side: Side) -> list[Lines]:
        """Return the listing of each node on one side of the diff."""
        if side not in self._listings:
            graphs = self.variants[side.variant].graphs
            listings = (listing(origins, side.stage, side.rank) for origins in graphs)
            self._listings[side] = [lines for each in listings for lines in each]
        return self._listings[side]

    def totals(self, number: int) -> dict[str, Any]:
        """Return the summary of one variant, as JSON data."""
        variant, plan = self.variants[number], self.variants[number].explanation
        reports = [node.reports[number] for node in self.nodes for _ in range(node.runs)]
        rewrites = {}
        for name in REWRITES:
            if some := [report for report in reports if name in report.rewrites]:
                # A node's traffic counts once, for the last of its rewrites.
                own = [report for report in some if report.rewrites[-1] == name]
                received = [0] * variant.world_size, *(report.bytes_received for report in own)
                rewrites[name] = {
                    "nodes": len(some),
                    "collectives": sum(len(report.collectives) for report in own),
                    "bytes_received": list(map(sum, zip(*received, strict=True))),
                }
        return {
            "label": variant.label,
            "world_size": variant.world_size,
            "grid": plan.grid,
            "work": plan.work,
            "work_share": plan.work_share,
            "collectives": plan.collectives,
            "bytes_received": plan.bytes_received,
            "peak_memory": plan.peak_memory,
            "unsplit_peak_memory": plan.unsplit_peak_memory,
            "rewrites": rewrites,
            "prepared_weights": plan.prepared_weights,
            "sharded_state": plan.sharded_state,
            "kernels": plan.kernels,
            "graph_breaks": plan.graph_breaks,
            "notes": [*filter(None, [self.replay]), *plan.notes],
            "warnings": plan.warnings,
            "verdict": variant.verdict,
            "divergence": variant.divergence and variant.divergence.to_dict(),
        }

    def to_dict(self, view: Selection, indices: Iterable[int]) -> dict[str, Any]:
        """Return the nodes at ``indices`` as JSON data, at every stage and on every rank."""
        maps: dict[ShardMap, int] = {}
        nodes = [self._node(index, maps) for index in indices]
        return {
            "format": FORMAT,
            "title": self.title,
            "inputs": self.inputs,
            "result": self.result,
            "view": view.to_dict(),
            "variants": [self.totals(number) for number in range(len(self.variants))],
            "graphs": self.graphs,
            "legend": MEANINGS,
            "nodes": nodes,
            "pictures": [shard_map.to_dict() for shard_map in maps],
        }

    def _node(self, index: int, maps: dict[ShardMap, int]) -> dict[str, Any]:
        """Return one node as JSON data. Its shard maps are entered in ``maps``, by number."""
        node, reports = self.nodes[index], []
        for number, (variant, report) in enumerate(zip(self.variants, node.reports, strict=True)):
            data = _json_fields(report)
            if report.shard_map:
                data["picture"] = maps.setdefault(report.shard_map, len(maps))
            error = variant.error(node)
            error = None if error is None else finite_or_none(error)
            data.update(plain=report.is_plain, error=error, wrong=variant.is_wrong(node), code={})
            rounding = variant.rounding(node)
            data["winograd_error"] = rounding and finite_or_none(rounding)
            data["compiled"] = [variant.compiled(node, r) for r in range(variant.world_size)]
            for stage in STAGES:
                ranks = range(variant.world_size if stage in PER_RANK else 1)
                data["code"][stage] = [self.code(Side(number, stage, r))[index] for r in ranks]
            reports.append(data)
        return {"index": index, **_json_fields(node), "fates": reports}


def _json_fields(record: Node | NodeReport) -> dict[str, Any]:
    return {_JSON_KEYS.get(name, name): value for name, value in vars(record).items()}
