"""The manifest, which describes all that an artifact holds.

The fields of these classes are a stored format. Add to them, but do not rename or change any.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from fxvae.errors import ArtifactError
from fxvae.support.messages import counted

FORMAT = "fxvae"
#: Increase it when an older release would run a new artifact wrongly. Keep reading old versions.
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
#: Stands for the process group in stored graphs. A real group's name depends on creation order.
GROUP_ALIAS = "fxvae_group"

#: A value as JSON holds it: a scalar, or an object whose one key says what it is.
Tree = Any
#: The paths of one graph by kind: ``portable``, and perhaps ``inductor`` or ``air``.
Files = dict[str, str]

T = TypeVar("T")


@dataclass(frozen=True)
class ProgramEntry:
    """The program for one example call: a graph for each rank, and how to call it."""

    #: By name, without those that have their default value. Tensors are given by type.
    arguments: dict[str, Tree]
    #: The type of device of each tensor among the arguments.
    devices: list[str]
    grid: list[int]
    plan_hash: str
    #: For each input of a graph: ``{"argument": place}`` or ``{"weight": name}``.
    inputs: list[Tree]
    #: The inputs that the function changes. The first outputs are their new values.
    mutated: list[int]
    #: The dtype and global shape of each further output.
    outputs: list[dict[str, Any]]
    #: What the call returns, as ``results.describe`` gives it.
    result: Tree
    #: Whether the graph draws random numbers.
    random: bool
    #: For each rank, the files of its graph. An entry graph that calls bodies is never compiled.
    ranks: list[Files]
    #: For each rank, the files of each body that its portable program calls.
    bodies: list[list[Files]] = field(default_factory=list)

    @property
    def kinds(self) -> list[str]:
        """The forms in which its graphs are stored."""
        return list(dict.fromkeys(chain(*self.ranks, *chain(*self.bodies))))


@dataclass(frozen=True)
class Manifest:
    """The contents of ``manifest.json``. docs/reference.md documents each field."""

    function: str
    #: The names of the function's positional parameters, and the defaults that are scalars.
    parameters: list[str]
    defaults: dict[str, Any]
    world_size: int
    #: The type of device that the function ran on.
    device: str
    options: dict[str, Any]
    versions: dict[str, str]
    #: What AOTInductor compiled for. None if the artifact holds no packages.
    machine: dict[str, Any] | None
    #: For the command line: the diffusers autoencoder whose method the function is, if any.
    model: dict[str, Any] | None
    #: By name: each weight's dtype, shape and device, and whether a state dict has it.
    weights: dict[str, dict[str, Any]]
    programs: list[ProgramEntry]
    #: The SHA-256 of every other file.
    files: dict[str, str]
    #: The other names in the models' state dicts. None if an older release has not listed them.
    unused_weights: list[str] | None = None

    @property
    def checksum(self) -> str:
        return _checksum(asdict(self))

    @property
    def contents(self) -> str:
        """A sentence that lists the calls that the artifact serves, for error messages."""
        calls = "; ".join(spell_call(entry.arguments) for entry in self.programs)
        ranks = counted(self.world_size, "rank")
        return f"It holds {self.function} for {ranks}, called with: {calls}."

    def write(self, folder: Path) -> None:
        stored = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        text = json.dumps({**stored, "checksum": self.checksum}, indent=1)
        (folder / MANIFEST).write_text(text + "\n", "utf-8")

    @staticmethod
    def read(folder: Path) -> Manifest:
        """Read the manifest, and check its format version and its checksum."""
        stored = read_raw(folder)
        del stored["format"]
        version, checksum = stored.pop("format_version", None), stored.pop("checksum", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ArtifactError(
                f"{folder} has format version {version}, and this fxvae reads up to version "
                f"{FORMAT_VERSION}. Upgrade fxvae, or export it again. {_try_contents(stored)}"
            )
        if version != FORMAT_VERSION or checksum != _checksum(stored):
            raise ArtifactError(
                f"{folder / MANIFEST} is corrupt or was edited: it does not match its checksum. "
                f"Copy or export it again. {_try_contents(stored)}"
            )
        try:
            return _parse(stored)
        except (TypeError, KeyError) as error:
            raise ArtifactError(f"{folder / MANIFEST} is incomplete: {error}") from error


def read_raw(folder: Path) -> dict[str, Any]:
    """Return the JSON of a manifest of any format version, without checking its checksum."""
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise ArtifactError(
            f"{folder} is no artifact: {cause}. Pass a folder that fxvae export wrote."
        ) from None
    except OSError as error:
        raise ArtifactError(f"Cannot read {folder / MANIFEST}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ArtifactError(
            f"{folder / MANIFEST} is corrupt ({error}). Copy or export it again."
        ) from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ArtifactError(f"{folder} is no artifact: fxvae did not write its {MANIFEST}.")
    return stored


def spell_call(arguments: dict[str, Tree]) -> str:
    """Format a call's arguments, such as ``z=float32[1, 4, 64, 64], return_dict=False``."""
    return ", ".join(f"{name}={_format(tree)}" for name, tree in arguments.items())


def _format(tree: Tree) -> str:
    match tree:
        case {"tensor": {"dtype": dtype, "shape": shape}}:
            return f"{dtype}{shape}"
        case {"list": items}:
            return f"[{', '.join(map(_format, items))}]"
        case {"dict": items}:
            return f"{{{spell_call(items)}}}"
    return repr(tree)


def _parse(stored: dict[str, Any]) -> Manifest:
    programs = [_from_known_fields(ProgramEntry, entry) for entry in stored["programs"]]
    return _from_known_fields(Manifest, {**stored, "programs": programs})


def _from_known_fields(cls: type[T], stored: dict[str, Any]) -> T:
    """Build a dataclass, ignoring fields that a later release added to this format version."""
    names = {field.name for field in fields(cls)}  # type: ignore[arg-type]
    return cls(**{name: stored[name] for name in names & stored.keys()})


def _try_contents(stored: dict[str, Any]) -> str:
    """Return ``contents`` for a manifest that may be damaged, or nothing if that fails."""
    try:
        return _parse(stored).contents
    except (TypeError, KeyError, AttributeError):
        return ""


def _checksum(stored: dict[str, Any]) -> str:
    text = json.dumps(stored, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
