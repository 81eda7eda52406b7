"""Keeps what tuning has measured on disk, in one file for each kind of device and number of ranks.

A file's name is the digest of all that its timings depend on. So those of another device, or of
other versions, are never opened.
"""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

from fxvae.errors import InputError
from fxvae.ir.digest import digest
from fxvae.options.choices import Choices
from fxvae.runtime.devices import threads_each
from fxvae.support.once import warn_once
from fxvae.targets.cache_folder import KERNELS, cache_folders, is_private

#: Names a folder for the records, in place of the one beside the kernels.
VARIABLE = "FXVAE_TUNING_DIR"
#: A file keeps this many calls, the most recently tuned.
_MOST_CALLS = 256
_LOCK_SECONDS = 60


class TunedCall(NamedTuple):
    #: The key of each program that the call runs.
    programs: frozenset[str]
    choices: Choices


@dataclass(frozen=True)
class Records:
    """All that has been measured on one kind of device, with one number of ranks."""

    #: The figures and layers, for any program that has not been tuned itself.
    general: Choices = field(default_factory=Choices)
    #: The latest first.
    calls: tuple[TunedCall, ...] = ()

    def choices_for(self, program: str) -> Choices:
        return next((call.choices for call in self.calls if program in call.programs), self.general)

    def adding(self, call: TunedCall, layers: Collection[str]) -> Records:
        """Add a call, whose figures other programs then take.

        They also take its forms of the ``layers`` whose size is typical. If it has any, they take
        its form of strided convolutions and its correction too.
        """
        new, old = call.choices, self.general
        typical = new if layers else old
        general = Choices(
            strided_conv=typical.strided_conv or old.strided_conv,
            forms={**old.forms, **{kind: new.forms[kind] for kind in layers if kind in new.forms}},
            figures={**old.figures, **new.figures},
            rates={**old.rates, **new.rates},
            correction=typical.correction,
        )
        others = [each for each in self.calls if not each.programs <= call.programs]
        return Records(general, (call, *others[: _MOST_CALLS - 1]))

    @staticmethod
    def parse(plain: Mapping[str, Any]) -> Records:
        calls = (TunedCall(frozenset(keys), Choices.parse(x)) for keys, x in plain["calls"])
        return Records(Choices.parse(plain["general"]), tuple(calls))

    def plain(self) -> dict[str, Any]:
        calls = [[sorted(call.programs), call.choices.plain()] for call in self.calls]
        return {"general": self.general.plain(), "calls": calls}


def read_records(device: torch.device, ranks: int) -> Records:
    """Return this machine's records. There are none for a device that was never tuned."""
    for folder in reversed(_folders()) if device.type != "meta" else ():
        if os.path.isdir(folder):  # noqa: PTH112  It never raises.
            context = _context(device, ranks)
            if records := _read(_file(folder, context), context):
                return records
    return Records()


def prepare_folder() -> Path:
    """Return the folder to write to, or raise if there can be none."""
    folder = _folders()[-1]
    with suppress(OSError):
        folder.parent.mkdir(0o755, parents=True, exist_ok=True)
        folder.mkdir(0o755, exist_ok=True)
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
    raise InputError(
        f"Cannot keep the results of tuning in {folder}. Set {VARIABLE} to a folder that you can "
        "write to."
    )


def add_record(device: torch.device, ranks: int, call: TunedCall, layers: Collection[str]) -> Path:
    """Add a call to this machine's records, and return their file."""
    context = _context(device, ranks)
    path = _file(prepare_folder(), context)
    with filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
        records = read_records(device, ranks).adding(call, layers).plain()
        stored = {"context": context, "digest": _checksum(context, records), "records": records}
        draft = path.with_suffix(".draft")  # Readers take no lock.
        draft.touch()
        draft.chmod(0o644)
        draft.write_text(json.dumps(stored, indent=1), "utf-8")
        return draft.replace(path)


def _read(path: Path, context: Mapping[str, Any]) -> Records | None:
    try:
        stored = json.loads(path.read_bytes())
        if not is_private(path):
            reason = "another user can change it"
        elif stored["digest"] != _checksum(context, stored["records"]):
            reason = "it is damaged, or was made for another device"
        else:
            return Records.parse(stored["records"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        reason = "it is damaged, or cannot be read"
    warn_once(f"record {path}", f"The tuning in {path} is ignored, as {reason}. Tune again.")
    return None


def _folders() -> list[Path]:
    if given := os.environ.get(VARIABLE):
        return [Path(given)]
    return [each / KERNELS / "tuning" for each in cache_folders()]


def _file(folder: Path, context: Mapping[str, Any]) -> Path:
    return folder / f"{digest(context.items())}.json"


def _checksum(context: Mapping[str, Any], records: Any) -> str:
    return digest([json.dumps([context, records], sort_keys=True)])


def _context(device: torch.device, ranks: int) -> dict[str, Any]:
    """Return all that a timing depends on, besides the program."""
    context = {"ranks": ranks, "torch": str(torch.__version__), "fxvae": _source_digest()}
    if device.type == "cpu":
        kind = f"{_processor()}, {torch.backends.cpu.get_cpu_capability()}"
        return context | {"device": kind, "threads": threads_each(ranks)}
    context["device"] = torch.get_device_module(device).get_device_name(device.index)
    if device.type == "cuda":
        context["cudnn"] = torch.backends.cudnn.version()
    return context


@cache
def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text("utf-8").splitlines():
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@cache
def _source_digest() -> str:
    """Stands for fxvae's version, as its kernels and its planner change between releases too."""
    files = sorted(Path(__file__).parents[1].rglob("*"))
    return digest(path.read_bytes() for path in files if path.suffix in (".py", ".cpp"))
