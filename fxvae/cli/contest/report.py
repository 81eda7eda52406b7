"""Shows a contest as Markdown, to read or to paste into a bug, and as JSON."""

from __future__ import annotations

import contextlib
import importlib.metadata
import math
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxvae.cli.contest.contender import Task
from fxvae.cli.contest.turns import Row
from fxvae.support.units import in_bytes, in_seconds

_PACKAGES = ("fxvae", "torch", "torch-npu", "diffusers")
_COLUMNS = ("", "first wait", "warm", "speed-up", "peak memory", "of that, kept", "error", "result")
LEGEND = """\
The first wait is what the first call takes beyond a warm one, with this machine's caches as they
were. Memory is the first rank's, beyond the loaded model; what is kept stays between calls. Errors
are relative to the reference's largest value."""


def machine(device: torch.device) -> dict[str, str]:
    """Return the versions and the hardware, by their labels."""
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    if device.type == "npu":
        from fxvae.targets.ascend import vendor

        versions.append(f"CANN {vendor.cann_version()}")
    host = f"{platform.platform()}, {os.cpu_count()} cores"
    facts = {"software": ", ".join(versions), "host": host}
    if device.type != "cpu":
        module = torch.get_device_module(device)
        facts["devices"] = f"{module.device_count()} x {module.get_device_name(device.index)}"
    return facts


def title(task: Task) -> str:
    dtype = str(task.dtype).removeprefix("torch.")
    return f"{task.source}: {task.direction} {list(task.input.shape)} in {dtype}"


def table(rows: Sequence[Row]) -> str:
    """Return a line for each row, and then what is the matter with any."""
    reference = next((row for row in rows if row.is_reference), None)
    lines = [_COLUMNS, *(_cells(row, reference) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    text = "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
    remarks = "\n".join(f"- {row.contender.name}: {said}" for row in rows for said in _remarks(row))
    return f"{text}\n\n{remarks}" if remarks else text


def data(row: Row) -> dict[str, Any]:
    """Return a row for JSON, in seconds and bytes. What is unknown or not finite is None."""
    contender = row.contender
    facts = {
        "name": contender.name,
        "devices": [str(device) for device in contender.devices],
        "options": dict(contender.options),
        "result": row.verdict.lower(),
    }
    if row.failure:
        return facts | {"failure": str(row.failure), "out_of_memory": row.failure.lacks_memory}
    figures = {
        "first_wait": row.first_wait,
        "warm": row.warm_seconds,
        "peak_memory": row.memory.peak,
        "kept_memory": row.memory.kept,
        "error": row.error,
        "allowed_error": row.limit,
        "psnr": row.psnr,
    }
    finite = {key: x if x is None or math.isfinite(x) else None for key, x in figures.items()}
    return facts | finite | {"warm_calls": row.seconds, "tuning": row.tuning or None}


def _cells(row: Row, reference: Row | None) -> tuple[str, ...]:
    name = row.contender.name.replace("|", r"\|")
    if row.failure:
        return name, *"------", "out of memory" if row.failure.lacks_memory else row.verdict
    has_psnr = row.psnr is not None and math.isfinite(row.psnr)
    return (
        name,
        f"{row.first_wait:.1f} s",
        in_seconds(row.warm_seconds),
        f"{reference.warm_seconds / row.warm_seconds:.2f}x" if reference else "-",
        in_bytes(row.memory.peak),
        in_bytes(row.memory.kept),
        "-" if row.is_reference or not reference else f"{row.error:.1e}",
        f"{row.verdict}, {row.psnr:.1f} dB" if has_psnr else row.verdict,
    )


def _remarks(row: Row) -> Iterator[str]:
    if row.tuning:
        yield " ".join(row.tuning.splitlines())
    if row.failure:
        yield str(row.failure)
    elif row.verdict == "WRONG":
        yield f"It differs from the reference by more than rounding, which is {row.limit:.1e}."
    elif row.verdict == "unjudged":
        yield "Whether its error is rounding is unknown, as eager did not run in a wider dtype."
    elif row.contender.kind == "tiling" and row.error == 0:
        yield "The result is the reference's, so this size seems to be a single tile."
