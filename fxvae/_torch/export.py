"""The dialect and the saved form of ``torch.export`` programs."""

from __future__ import annotations

from typing import Any


def export_verifier() -> Any:
    """The dialect of ``torch.export.export``, which keeps composite ops whole."""
    from torch._export.verifier import TrainingIRVerifier

    return TrainingIRVerifier


def export_enums() -> dict[str, dict[Any, Any]]:
    """What the numbers in a saved ``torch.export`` program stand for."""
    from torch._export.serde import serialize

    return {
        "scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
        "memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
        "layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    }
