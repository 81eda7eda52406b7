"""Defines ``Diff``, the result of :func:`fxvae.diff`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import click

from fxvae.debug import page, terminal
from fxvae.debug.divergence import Divergence
from fxvae.debug.findings import Findings
from fxvae.debug.view import Selection, is_inside
from fxvae.errors import OptionError
from fxvae.support.messages import spelling_hint


class Diff:
    """A graph before and after sharding, node by node. ``print`` it, or make a page of it.

    Example:
        >>> report = fxvae.diff(vae.decode, z, world_size=8)
        >>> print(report.select(rewrite="halo"))
        >>> Path("diff.html").write_text(report.to_html(), "utf-8")
    """

    def __init__(self, findings: Findings, view: Selection | None = None) -> None:
        self._findings = findings
        self._world_sizes = [variant.world_size for variant in findings.variants]
        self._view = view or Selection.parse(self._world_sizes)

    @property
    def divergence(self) -> Divergence | None:
        """The first node that ``numeric=True`` found wrong, or None if it found none."""
        variants = self._findings.variants
        if not variants[0].verdicts:
            raise OptionError("No values were compared. Pass numeric=True to fxvae.diff.")
        return next(filter(None, (variant.divergence for variant in variants)), None)

    def select(
        self,
        *,
        stages: str | Sequence[str] | None = None,
        rank: int | Sequence[int] = 0,
        module: str | None = None,
        rewrite: str | None = None,
        fold: bool = True,
    ) -> Diff:
        """Return another view of the report. It starts from all nodes, and traces nothing again.

        Args:
            stages: Two of "captured", "simplified", "planned", "emitted" and "compiled", or one
                for both sides.
            rank: The rank to show, or two to compare.
            module: Only nodes in this module, such as ``"mid_block"`` or ``"up_blocks.*.conv1"``.
            rewrite: Only nodes that went through this rewrite, such as ``"halo"``.
            fold: Whether to fold unchanged runs and repeated frames.
        """
        view = Selection.parse(self._world_sizes, stages, rank, module, rewrite, fold)
        paths = dict.fromkeys(node.module for node in self._findings.nodes)
        if module and not any(is_inside(path, module) for path in paths):
            names = {name for path in paths for name in (path, *path.split("."))}
            raise OptionError(f"No node is in a module {module!r}.{spelling_hint(module, names)}")
        return Diff(self._findings, view)

    def to_text(self, *, color: bool = False) -> str:
        """Return the report as text, with a terminal's colour codes if ``color`` is true."""
        text = terminal.render(self._findings, self._view)
        return text if color else click.unstyle(text)

    def to_dict(self) -> dict[str, Any]:
        """Return the selected nodes at every stage and on every rank, ready for ``json.dump``."""
        data: dict[str, Any] = json.loads(self.to_json())
        return data

    def to_json(self) -> str:
        """Return :meth:`to_dict` as JSON text."""
        shown = (i for i, node in enumerate(self._findings.nodes) if self._view.shows(node))
        return json.dumps(self._findings.to_dict(self._view, shown), allow_nan=False) + "\n"

    def to_html(self) -> str:
        """Return a page that needs no network. It holds all nodes, and opens at this view."""
        return page.render(self._findings.to_dict(self._view, range(len(self._findings.nodes))))

    def __str__(self) -> str:
        return self.to_text()

    __repr__ = __str__
