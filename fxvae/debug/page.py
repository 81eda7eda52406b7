"""Renders the diff as one HTML file, with its style, script and data inside."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Iterator
from importlib import resources
from string import Template
from typing import Any

from fxvae.debug.listings import STAGES

_SCRIPTS = ("base.js", "view.js", "summary.js", "figures.js", "tree.js", "main.js")


def render(report: dict[str, Any]) -> str:
    """Return the page for a report, given as JSON data.

    The script puts the report's strings into the page only as text. The page's own policy also
    forbids any other script, and any request.
    """
    script = "\n".join(map(_asset, _SCRIPTS))
    blocks = dict(_code_by_stage(report), report=_without_code(report))
    return Template(_asset("page.html")).substitute(
        title=html.escape(report["title"]),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data="\n".join(map(_block, blocks, blocks.values())),
    )


def _asset(name: str) -> str:
    return (resources.files("fxvae.debug") / "assets" / name).read_text("utf-8")


def _block(name: str, data: Any) -> str:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    text = text.replace("<", "\\u003c")  # So that "</script>" in a name stays data.
    return f'<script id="data-{name}" type="application/json">{text}</script>'


class _Table:
    """Holds each distinct item once, as ranks and frames have most of theirs in common."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._numbers: dict[str, int] = {}

    def number(self, item: Any) -> int:
        number = self._numbers.setdefault(repr(item), len(self.items))
        if number == len(self.items):
            self.items.append(item)
        return number


def _without_code(report: dict[str, Any]) -> dict[str, Any]:
    fates = _Table()
    nodes = [
        node | {"fates": [fates.number(each | {"code": None}) for each in node["fates"]]}
        for node in report["nodes"]
    ]
    return report | {"nodes": nodes, "fates": fates.items}


def _code_by_stage(report: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The page parses a stage only once it shows it. Its code is by node, variant and rank."""
    for stage in STAGES:
        lines = _Table()
        code = [
            [
                [list(map(lines.number, own)) for own in each["code"][stage]]
                for each in node["fates"]
            ]
            for node in report["nodes"]
        ]
        yield stage, {"lines": lines.items, "code": code}
