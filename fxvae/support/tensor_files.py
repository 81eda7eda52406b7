"""Tensors in safetensors, torch and NumPy files. Reading never runs pickled code."""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fxvae.errors import InputError

SUFFIXES = (".safetensors", ".pt", ".npy")


@dataclass(frozen=True)
class TensorFile:
    """The tensors of a file by dotted name ("" for a bare one), and its safetensors metadata."""

    tensors: dict[str, Tensor]
    metadata: Mapping[str, str] = field(default_factory=dict)


class _Skipped:
    """Takes the place of each class and function that a pickle names, and does nothing."""

    def __new__(cls, *arguments: object) -> Any:
        # With no arguments it may be a kind of dict, and torch sets items only on plain ones.
        return super().__new__(cls) if arguments else OrderedDict()

    def __setstate__(self, state: object) -> None:
        pass


def read_tensors(path: Path, *, skip_objects: bool = False) -> TensorFile:
    """Read a file by what it holds, whatever its name ends in.

    Pickled objects are refused. ``skip_objects`` passes over those that lie beside tensors, such as
    the callbacks and settings in a trainer's checkpoint.
    """
    try:
        with path.open("rb") as file:
            head = file.read(16)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if head.startswith(b"version https"):
        raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    try:
        contents = _parse(path, head, skip_objects)
    except Exception as error:  # Each parser has errors of its own for damaged files.
        if _is_refusal(error):
            raise InputError(
                f"{path} holds pickled Python objects, and loading those could run code. "
                "Save plain tensors instead, best as .safetensors."
            ) from error
        reason = str(error).split(". ")[0] or type(error).__name__
        raise InputError(f"{path} is truncated or damaged ({reason}).") from error
    if contents is None:
        what = "is not a safetensors, torch or NumPy file" if head else "is empty"
        raise InputError(f"{path} {what}.")
    return contents


def write_tensor(path: Path, name: str, tensor: Tensor, metadata: dict[str, str]) -> None:
    """Write in the format of the suffix. Only safetensors keeps the name and the metadata."""
    tensor = tensor.clone(memory_format=torch.contiguous_format)  # A view would save its base.
    with path.open("wb") as file:
        match path.suffix.lower():
            case ".safetensors":
                file.write(safetensors.torch.save({name: tensor}, metadata))
            case ".npy":
                np.save(file, tensor.float().numpy())
            case _:
                torch.save(tensor, file)


def _parse(path: Path, head: bytes, skip_objects: bool) -> TensorFile | None:
    if head.startswith(b"\x93NUMPY"):
        return TensorFile({"": _tensor(np.load(path, allow_pickle=False))})
    if head.startswith(b"PK"):  # Torch's files are archives too.
        with np.load(path, allow_pickle=False) as archive:
            if all(name.endswith(".npy") for name in archive.zip.namelist()):
                numbers = ((name, x) for name, x in archive.items() if x.dtype.kind in "biufc")
                return TensorFile({name: _tensor(x) for name, x in numbers})
    if head[8:9] == b"{":
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            return TensorFile(
                {name: file.get_tensor(name) for name in names}, file.metadata() or {}
            )
    if head.startswith((b"PK", b"\x80")):
        skipped = []
        if skip_objects and head.startswith(b"PK"):
            skipped = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins = torch.serialization.safe_globals([(_Skipped, name) for name in skipped])
        with stand_ins, path.open("rb") as stream:  # Given a path, torch would go by the suffix.
            tensors = dict(_flatten(torch.load(stream, map_location="cpu", weights_only=True)))
        if skipped and not tensors:
            raise pickle.UnpicklingError(f"GLOBAL {skipped[0]}")
        return TensorFile(tensors)
    return None


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, pickle.UnpicklingError):
        return any(word in str(error) for word in ("GLOBAL", "Can only", "Trying to call"))
    return "allow_pickle" in str(error)


def _flatten(value: object, *names: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(names), value.detach()
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, *names, str(key))
