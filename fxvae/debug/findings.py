"""All that is known of one call, and its form as plain data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import compress
from typing import Any

from fxvae.cost.memory import memory_at_nodes
from fxvae.debug import notation
from fxvae.debug.divergence import Divergence, finite_or_none
from fxvae.debug.listings import PER_RANK, STAGES, Lines, listing
from fxvae.debug.nodes import REWRITES, Node, join
from fxvae.debug.numeric import Verdict
from fxvae.debug.origins import Origins
from fxvae.debug.plane import ShardMap
from fxvae.debug.view import Side, View
from fxvae.explanation import Explanation
from fxvae.ir.metadata import info_of
from fxvae.options import Options
from fxvae.support.messages import counted

#: Of the JSON. It goes up when a key is removed or changes its meaning.
FORMAT = 1


@dataclass
class Variant:
    """One set of options, and what it gave for each graph."""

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
        """Such as ``8 ranks on a 2×4 grid, optimize=False``: only what is not the default."""
        rows, cols = self.explanation.grid
        names = (option.name for option in fields(Options) if option.name not in ("grid", "group"))
        changed = (
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name in names
            if (value := getattr(self.options, name)) != getattr(Options(), name)
        )
        ranks = f"{counted(self.world_size, 'rank')} on a {rows}×{cols} grid"
        return ", ".join((ranks, *changed))

    @property
    def divergence(self) -> Divergence | None:
        return next((verdict.first for verdict in self.verdicts if verdict.first), None)

    def error(self, node: Node) -> float | None:
        return self.verdicts[node.graph].errors.get(node.name) if self.verdicts else None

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
            return f"{self.divergence}\nWrong: {wrong} of the {len(errors)} nodes compared."
        return (
            f"No divergence in {len(errors)} nodes, run op by op with no compiler.\nThe largest "
            f"error is {max(errors, default=0):.1e} of a node's largest value."
        )


class Findings:
    """Listings are made when first asked for: emitting every rank takes longer than planning."""

    def __init__(self, title: str, variants: Sequence[Variant]) -> None:
        self.title = title
        self.variants = variants
        self.nodes = join([variant.graphs for variant in variants])
        self._listings: dict[Side, list[Lines]] = {}

    @property
    def inputs(self) -> str:
        program = self.variants[0].graphs[0].planned.captured
        data = compress(program.inputs, program.activations)
        return ", ".join(notation.type_text(info_of(node).type) for node in data)

    def code(self, side: Side) -> list[Lines]:
        """For each node."""
        if side not in self._listings:
            graphs = self.variants[side.variant].graphs
            listings = (listing(origins, side.stage, side.rank) for origins in graphs)
            self._listings[side] = [lines for each in listings for lines in each]
        return self._listings[side]

    def totals(self, number: int) -> dict[str, Any]:
        """The summary of one variant."""
        variant = self.variants[number]
        fates = [node.fates[number] for node in self.nodes]
        rewrites = {}
        for name in REWRITES:
            if some := [fate for fate in fates if name in fate.rewrites]:
                # A node's traffic counts once, for the last of its rewrites.
                own = [fate for fate in some if fate.rewrites[-1] == name]
                rewrites[name] = {
                    "nodes": len(some),
                    "collectives": sum(len(fate.collectives) for fate in own),
                    "bytes_received": _per_rank(sum, (f.bytes_received for f in own), variant),
                }
        programs = (origins.planned.plan.program for origins in variant.graphs)
        return {
            "label": variant.label,
            "world_size": variant.world_size,
            "grid": variant.explanation.grid,
            "work": _per_rank(sum, (fate.work for fate in fates), variant),
            "work_share": variant.explanation.work_share,
            "collectives": variant.explanation.collectives,
            "bytes_received": _per_rank(sum, (fate.bytes_received for fate in fates), variant),
            "peak_memory": _per_rank(max, (fate.memory for fate in fates), variant),
            "unsplit_peak_memory": max(max(memory_at_nodes(each.graph)) for each in programs),
            "rewrites": rewrites,
            "warnings": variant.explanation.warnings,
            "verdict": variant.verdict,
            "divergence": variant.divergence and variant.divergence.to_dict(),
        }

    def to_dict(self, view: View, indices: Iterable[int]) -> dict[str, Any]:
        """The nodes at ``indices``, at every stage and on every rank."""
        pictures: dict[ShardMap, int] = {}
        nodes = [self._node(index, pictures) for index in indices]
        return {
            "format": FORMAT,
            "title": self.title,
            "inputs": self.inputs,
            "view": view.to_dict(),
            "variants": [self.totals(number) for number in range(len(self.variants))],
            "nodes": nodes,
            "pictures": [picture.to_dict() for picture in pictures],
        }

    def _node(self, index: int, pictures: dict[ShardMap, int]) -> dict[str, Any]:
        node = self.nodes[index]
        fates = []
        for number, (variant, fate) in enumerate(zip(self.variants, node.fates, strict=True)):
            code = {
                stage: [
                    self.code(Side(number, stage, rank))[index]
                    for rank in range(variant.world_size if stage in PER_RANK else 1)
                ]
                for stage in STAGES
            }
            error = variant.error(node)
            extra = {
                "picture": fate.picture and pictures.setdefault(fate.picture, len(pictures)),
                "plain": fate.is_plain,
                "error": error and finite_or_none(error),
                "wrong": variant.is_wrong(node),
                "code": code,
            }
            fates.append(vars(fate) | extra)
        return {"index": index} | vars(node) | {"fates": fates}


def _per_rank(merge: Any, rows: Iterable[Sequence[int]], variant: Variant) -> list[int]:
    return list(map(merge, zip([0] * variant.world_size, *rows, strict=True)))
