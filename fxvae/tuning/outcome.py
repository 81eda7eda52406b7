"""What tuning has found for one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxvae.support.units import in_seconds


@dataclass(frozen=True)
class Tuning:
    """``print`` it for a summary. Times are medians of warm calls that took turns."""

    #: Such as ``decode(float32[1, 4, 64, 64])``.
    call: str
    untuned_seconds: float
    seconds: float
    #: As ``Explanation.measured`` has them.
    measured: Mapping[str, Any]
    #: The candidates that failed, or that failed the check of rounding, each with the reason.
    rejected: Mapping[str, str]
    #: What the budget left no time for.
    skipped: Sequence[str]
    #: Where the first rank keeps the record.
    file: Path

    def __str__(self) -> str:
        lines = [
            f"{self.call}: {in_seconds(self.seconds)} tuned, {in_seconds(self.untuned_seconds)} "
            f"untuned ({self.untuned_seconds / self.seconds:.2f}×)."
        ]
        if self.measured:
            lines.append(f"Measured: {', '.join(f'{k}={x}' for k, x in self.measured.items())}.")
        lines += [f"Rejected {title}: {reason}" for title, reason in self.rejected.items()]
        if self.skipped:
            lines.append(f"The budget left no time for: {', '.join(self.skipped)}.")
        return "\n".join(lines)


def headline(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
