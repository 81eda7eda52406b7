"""Renders the diff as one HTML file, with its style, script and data inside."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

_SCRIPTS = ("base.js", "figures.js", "tree.js", "main.js")


def render(report: dict[str, Any]) -> str:
    """Return the page for a report, given as JSON data.

    The script puts the report's strings into the page only as text. The page's own policy also
    forbids any other script, and any request.
    """
    script = "\n".join(map(_asset, _SCRIPTS))
    data = json.dumps(_packed(report), separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=html.escape(report["title"]),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # So that "</script>" in a name stays data.
    )


def _asset(name: str) -> str:
    return (resources.files("fxvae.debug") / "assets" / name).read_text("utf-8")


def _packed(report: dict[str, Any]) -> dict[str, Any]:
    """Replace each line of code by its number in one list, as ranks and frames share most lines."""
    lines: dict[str, int] = {}

    def numbered(listing: Sequence[str]) -> list[int]:
        return [lines.setdefault(line, len(lines)) for line in listing]

    def pack(data: dict[str, Any]) -> dict[str, Any]:
        code = {stage: list(map(numbered, ranks)) for stage, ranks in data["code"].items()}
        return data | {"code": code}

    nodes = [node | {"fates": list(map(pack, node["fates"]))} for node in report["nodes"]]
    return report | {"nodes": nodes, "lines": list(lines)}
