"""Renders the diff as coloured text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

import click

from fxvae.debug.findings import Findings
from fxvae.debug.nodes import Node
from fxvae.debug.view import Selection
from fxvae.support.messages import columns, listed, plural
from fxvae.support.units import in_bytes

#: Lines kept on each side of a change within one node.
_CONTEXT = 2


def render(findings: Findings, view: Selection) -> str:
    """Return the text. The summary comes last, so that it is on screen when the command ends."""
    sections = [_heading(findings, view), *_nodes(findings, view)]
    for number in range(len(findings.variants)):
        sections += _summary(findings.totals(number))
    return "\n\n".join(map("\n".join, sections))


def _styled(text: str, **style: Any) -> str:
    """Style text, and replace control characters, since names come from the user's model."""
    return click.style(re.sub(r"[\x00-\x1f\x7f-\x9f]", "\ufffd", text), **style)


def _heading(findings: Findings, view: Selection) -> list[str]:
    before, after = (
        f"{side} ({findings.variants[side.variant].label})" for side in (view.before, view.after)
    )
    return [
        _styled(f"{findings.title} on {findings.inputs}", bold=True),
        _styled(f"--- {before}", fg="red"),
        _styled(f"+++ {after}", fg="green"),
    ]


def _nodes(findings: Findings, view: Selection) -> Iterator[list[str]]:
    """Yield one block of lines for each node shown, or for each run of folded nodes."""
    nodes, before, after = findings.nodes, findings.code(view.before), findings.code(view.after)
    runs: Counter[int | None] = Counter()
    for node in nodes:
        runs[node.repeats] += node.runs

    def folded_as(index: int) -> str | None:
        node = nodes[index]
        if not view.fold or any(variant.is_wrong(node) for variant in findings.variants):
            return None
        is_unchanged = before[index] == after[index] or all(r.is_plain for r in node.reports)
        if is_unchanged and not view.rewrite:
            return "unchanged"
        return None if node.repeats is None else "repeated"

    shown = [index for index, node in enumerate(nodes) if view.shows(node)]
    if not shown:
        yield ["No node passes the filters."]
    for is_folded, run in groupby(shown, lambda index: folded_as(index) is not None):
        if is_folded:
            yield [_fold([(nodes[index], folded_as(index)) for index in run])]
            continue
        for index in run:
            count = nodes[index].runs + (runs[index] if view.fold else 0)
            title = _title(findings, view, nodes[index], count)
            yield [*title, *_changes(before[index], after[index])]


def _fold(run: Sequence[tuple[Node, str | None]]) -> str:
    counts = Counter(why for _, why in run)
    what = " and ".join(f"{count} {why}" for why, count in counts.items())
    ops = [op.removeprefix("aten.") for op in dict.fromkeys(node.op for node, _ in run)]
    names = ", ".join(ops if len(ops) <= 6 else [*ops[:6], "…"])
    return _styled(f"  ⋯ {what} {plural('node', len(run))}: {names}", dim=True)


def _title(findings: Findings, view: Selection, node: Node, runs: int) -> Iterator[str]:
    """Yield the lines above a node's code: where it is, its rewrites, and its layouts."""
    call, times = f"call {node.call}", f"×{runs}"
    notes = node.source, call if node.call > 1 else "", times if runs > 1 else ""
    where = _styled(node.module or node.name, bold=True)
    yield where + _styled("".join(f"  {note}" for note in notes if note), dim=True)
    is_pair = view.before.variant != view.after.variant or view.before.rank != view.after.rank
    for mark, side in (("-", view.before), ("+", view.after)) if is_pair else ((" ", view.after),):
        report, variant = node.reports[side.variant], findings.variants[side.variant]
        facts = [" and ".join(report.rewrites), "; ".join(report.reasons)]
        text = ": ".join(filter(None, facts)).rstrip(".") + "."
        if senders := report.senders[side.rank]:
            received = in_bytes(report.bytes_received[side.rank])
            text += f" Rank {side.rank} receives {received} from {listed('rank', senders)}."
        yield _styled(f"{mark} {text}", fg="cyan")
        rounding = variant.rounding(node)
        compiled = [
            report.algorithm and f"{report.algorithm} convolution",
            rounding and f"its form rounds by {rounding:.1e}",
            *variant.compiled(node, side.rank),
            report.stays_sharded and "stays sharded",
        ]
        if line := "; ".join(each for each in compiled if isinstance(each, str)):
            yield _styled(f"{mark} {line}", fg="magenta")
        if report.layouts and (mark != "-" or report.layouts != node.reports[-1].layouts):
            yield _styled(f"{mark} {'; '.join((node.type, *report.layouts))}", dim=True)
        if variant.is_wrong(node):
            yield _styled(f"! wrong by {variant.error(node):.1e}", fg="red", bold=True)


def _changes(before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    for kind, i, i_stop, j, j_stop in SequenceMatcher(None, before, after, False).get_opcodes():
        if kind == "equal":
            same = list(before[i:i_stop])
            if len(same) > 2 * _CONTEXT + 1:
                same[_CONTEXT:-_CONTEXT] = [f"⋯ {len(same) - 2 * _CONTEXT} equal lines"]
            yield from (_styled(f"  {line}") for line in same)
        else:
            yield from (_styled(f"- {line}", fg="red") for line in before[i:i_stop])
            yield from (_styled(f"+ {line}", fg="green") for line in after[j:j_stop])


def _summary(totals: dict[str, Any]) -> Iterator[list[str]]:
    rows = [("rewrite", "nodes", "collectives", "received by the busiest rank")]
    for name, counts in totals["rewrites"].items():
        received = in_bytes(max(counts["bytes_received"]))
        rows.append((name, str(counts["nodes"]), str(counts["collectives"]), received))
    yield [
        _styled(totals["label"], bold=True),
        *columns(rows),
        f"The busiest rank does {totals['work_share']:.3f} of an even share of the work. Predicted "
        f"peak memory: {in_bytes(max(totals['peak_memory']))} a rank, "
        f"{in_bytes(totals['unsplit_peak_memory'])} unsplit.",
        *map(_styled, totals["notes"]),
        *(_styled(f"Warning: {warning}", fg="yellow") for warning in totals["warnings"]),
    ]
    if totals["verdict"]:
        color = "red" if totals["divergence"] else "green"
        yield [_styled(line, fg=color, bold=True) for line in totals["verdict"].split("\n")]
