"""Writes reports from a running ``torch.compile``, when ``FXVAE_DEBUG_DIR`` is set."""

from __future__ import annotations

import warnings
from pathlib import Path

from fxvae.debug.findings import Findings, Run, Variant
from fxvae.debug.origins import Origins
from fxvae.debug.report import Diff
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.errors import FxvaeWarning


def write_report(folder: str, planned: PartitionedProgram) -> None:
    """Write the text, the JSON and the page of one graph, under a name that no report has yet.

    A folder that cannot be written only warns: an error on one rank would leave the others waiting.
    """
    variant = Variant(planned.plan.grid.size, planned.options, [Run(Origins(planned))])
    try:
        path = _claim(Path(folder).expanduser())
        report = Diff(Findings(f"Graph {path.stem}", [variant]))
        forms = {".txt": f"{report}\n", ".json": report.to_json(), ".html": report.to_html()}
        for suffix, text in forms.items():
            path.with_suffix(suffix).write_text(text, "utf-8")
    except OSError as error:
        message = f"No report was written to FXVAE_DEBUG_DIR={folder}: {error.strerror or error}."
        warnings.warn(message, FxvaeWarning, stacklevel=2)


def _claim(folder: Path) -> Path:
    """Create the first free ``diff-NNN.html``, since several groups and runs may share a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    number = 0
    while True:
        path = folder / f"diff-{number:03}.html"
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            number += 1
