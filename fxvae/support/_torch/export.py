"""The dialect and the saved form of ``torch.export`` programs."""

from __future__ import annotations

from typing import Any

import torch


def export_verifier() -> Any:
    """Return the dialect of ``torch.export.export``, which keeps composite ops whole."""
    from torch._export.verifier import TrainingIRVerifier

    return TrainingIRVerifier


def export_enums() -> dict[str, dict[Any, Any]]:
    """Return what the numbers in a saved ``torch.export`` program stand for."""
    from torch._export.serde import serialize

    return {
        "scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
        "memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
        "layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    }


def cpu_features() -> list[str]:
    """Return the instruction sets of this CPU. Torch 2.10 has only a private function for each."""
    if hasattr(torch.cpu, "get_capabilities"):
        return sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    probes = (name for name in dir(torch.cpu) if name.endswith("_supported"))
    found = (name for name in probes if getattr(torch.cpu, name)())
    return sorted(name.removeprefix("_is_").removesuffix("_supported") for name in found)
