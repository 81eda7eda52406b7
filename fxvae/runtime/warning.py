"""Warnings that a process gives once, however many shapes and recompiles it goes through."""

from __future__ import annotations

import warnings

from fxvae.capture.trace import Source
from fxvae.errors import FxvaeWarning
from fxvae.pipeline import Partition
from fxvae.plan.steps import Rewrite
from fxvae.program import op_name

#: The subjects that this process has warned of.
WARNED: set[str] = set()


def warn_once(subject: str, message: str, warned: set[str] = WARNED) -> None:
    if subject not in warned:
        warned.add(subject)
        warnings.warn(message, FxvaeWarning, stacklevel=2)


def warn_of_gathers(planned: Partition, source: Source, warned: set[str] = WARNED) -> None:
    """Warn once of each op that makes all ranks repeat work, and of a graph break."""
    steps = planned.plan.steps
    messages = {op_name(s.node): s.reason for s in reversed(steps) if s.rewrite is Rewrite.FALLBACK}
    if source.graph_break and steps[-1].collectives:
        messages["graph break"] = (
            f"A graph break costs an extra gather of whole tensors on every rank: "
            f"{source.graph_break}. TORCH_LOGS=graph_breaks shows where it is."
        )
    for subject, message in messages.items():
        warn_once(subject, message, warned)
