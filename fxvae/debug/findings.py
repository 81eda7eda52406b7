"""Collects all that the diff knows about one call, and converts it to JSON data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

from fxvae.cost.memory import memory_at_nodes
from fxvae.debug import notation
from fxvae.debug.divergence import Divergence, finite_or_none
from fxvae.debug.listings import PER_RANK, STAGES, Lines, listing
from fxvae.debug.nodes import MEANINGS, REWRITES, Node, NodeReport, report_nodes
from fxvae.debug.numeric import Verdict
from fxvae.debug.origins import Origins
from fxvae.debug.plane import ShardMap
from fxvae.debug.view import Selection, Side
from fxvae.ir.metadata import info_of
from fxvae.options import Options
from fxvae.report.explanation import Explanation
from fxvae.support.messages import counted
from fxvae.support.units import in_bytes

#: The version of the JSON. It goes up when a key is removed or changes its meaning.
FORMAT = 1
#: The fields whose key in the JSON is not their name.
_JSON_KEYS = {"reports": "fates", "shard_map": "picture"}


@dataclass
class Variant:
    """One set of options, with its plan for each graph of the call."""

    world_size: int
    options: Options
    graphs: list[Origins] = field(default_factory=list)
    #: One for each graph, if the ranks were run.
    verdicts: list[Verdict] = field(default_factory=list)

    @cached_property
    def explanation(self) -> Explanation:
        return Explanation([origins.planned for origins in self.graphs])

    @property
    def label(self) -> str:
        """The grid and any non-default options: ``8 ranks on a 2×4 grid, optimize=False``."""
        rows, cols = self.explanation.grid
        label, defaults = f"{counted(self.world_size, 'rank')} on a {rows}×{cols} grid", Options()
        for name, value in vars(self.options).items():
            if name not in ("grid", "group") and value != getattr(defaults, name):
                label += f", {name}={getattr(value, '__name__', None) or repr(value)}"
        return label

    @property
    def divergence(self) -> Divergence | None:
        return next((verdict.first for verdict in self.verdicts if verdict.first), None)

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
        self.nodes = report_nodes([variant.graphs for variant in variants])
        self._listings: dict[Side, list[Lines]] = {}

    @property
    def inputs(self) -> str:
        """The types of the call's inputs, without the weights."""
        program = self.variants[0].graphs[0].planned.captured
        data = compress(program.inputs, program.activations)
        return ", ".join(notation.type_text(info_of(node).type) for node in data)

    def code(self, side: Side) -> list[Lines]:
        """Return the listing of each node on one side of the diff."""
        if side not in self._listings:
            graphs = self.variants[side.variant].graphs
            listings = (listing(origins, side.stage, side.rank) for origins in graphs)
            self._listings[side] = [lines for each in listings for lines in each]
        return self._listings[side]

    def totals(self, number: int) -> dict[str, Any]:
        """Return the summary of one variant, as JSON data."""
        variant = self.variants[number]
        reports = [node.reports[number] for node in self.nodes]
        rewrites = {}
        for name in REWRITES:
            if some := [report for report in reports if name in report.rewrites]:
                # A node's traffic counts once, for the last of its rewrites.
                own = [report for report in some if report.rewrites[-1] == name]
                rewrites[name] = {
                    "nodes": len(some),
                    "collectives": sum(len(report.collectives) for report in own),
                    "bytes_received": _per_rank(sum, (r.bytes_received for r in own), variant),
                }
        programs = (origins.planned.plan.program for origins in variant.graphs)
        return {
            "label": variant.label,
            "world_size": variant.world_size,
            "grid": variant.explanation.grid,
            "work": _per_rank(sum, (r.work for r in reports), variant),
            "work_share": variant.explanation.work_share,
            "collectives": variant.explanation.collectives,
            "bytes_received": _per_rank(sum, (r.bytes_received for r in reports), variant),
            "peak_memory": _per_rank(max, (r.memory for r in reports), variant),
            "unsplit_peak_memory": max(max(memory_at_nodes(each.graph)) for each in programs),
            "rewrites": rewrites,
            "prepared_weights": variant.explanation.prepared_weights,
            "sharded_state": variant.explanation.sharded_state,
            "kernels": variant.explanation.kernels,
            "graph_breaks": variant.explanation.graph_breaks,
            "notes": variant.explanation.notes,
            "warnings": variant.explanation.warnings,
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
            "view": view.to_dict(),
            "variants": [self.totals(number) for number in range(len(self.variants))],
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


def _per_rank(merge: Callable[..., int], rows: Iterable[Sequence[int]], of: Variant) -> list[int]:
    """Reduce rows that have one number for each rank. With no rows, each rank gets 0."""
    return list(map(merge, zip([0] * of.world_size, *rows, strict=True)))
