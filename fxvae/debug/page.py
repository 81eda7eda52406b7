"""The diff as one HTML file, with its style, script and data inside."""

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
    """The page for a report in its JSON form.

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
        data=data.replace("<", "\\u003c"),  # Or "</script>" in a name would end the element.
    )


def _asset(name: str) -> str:
    return (resources.files("fxvae.debug") / "assets" / name).read_text("utf-8")


def _packed(report: dict[str, Any]) -> dict[str, Any]:
    """Ranks and frames share most lines of code, so each line is stored once, and numbered."""
    lines: dict[str, int] = {}

    def numbered(listing: Sequence[str]) -> list[int]:
        return [lines.setdefault(line, len(lines)) for line in listing]

    def pack(fate: dict[str, Any]) -> dict[str, Any]:
        code = {stage: list(map(numbered, ranks)) for stage, ranks in fate["code"].items()}
        return fate | {"code": code}

    nodes = [node | {"fates": list(map(pack, node["fates"]))} for node in report["nodes"]]
    return report | {"nodes": nodes, "lines": list(lines)}
