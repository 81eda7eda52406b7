"""Writes an artifact's folder atomically, and verifies each file's checksum when it is read."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from fxvae.aot.manifest import MANIFEST, Manifest, read_raw
from fxvae.errors import ArtifactError
from fxvae.support.scratch import scratch_folder, signals_held

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(path: Path) -> None:
    """Raise unless ``path`` is absent, an empty folder, or an artifact with no other file in it."""
    try:
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        own = {MANIFEST, *read_raw(path)["files"]}
    except OSError as error:
        raise ArtifactError(f"Cannot write {path}: {error.strerror}.") from error
    except (ArtifactError, KeyError, TypeError):
        raise ArtifactError(
            f"Will not replace {path}: it exists, and is not an artifact. Choose another path, "
            "or remove it."
        ) from None
    if foreign := sorted(set(_files_in(path)) - own):
        raise ArtifactError(
            f"Will not replace {path}: it holds {foreign[0]}, which is no part of the artifact. "
            "Choose another path, or move that file."
        )


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder, and move it to ``path`` if the block succeeds."""
    check_replaceable(path)
    target = path.resolve()
    try:
        # A rename is atomic only within one file system.
        nearest = next(parent for parent in target.parents if parent.exists())
        with scratch_folder(".fxvae-", nearest) as scratch:
            new = scratch / "new"
            new.mkdir()
            yield new
            for name in _files_in(new):
                with (new / name).open("r+b") as file:
                    os.fsync(file.fileno())
            check_replaceable(path)  # An export takes long enough for that to have changed.
            with signals_held():
                target.parent.mkdir(parents=True, exist_ok=True)
                _move(new, target)
    except OSError as error:
        raise ArtifactError(f"Cannot write {path}: {error.strerror or error}.") from error


def checksums(folder: Path) -> dict[str, str]:
    return {name: _sha256((folder / name).read_bytes()) for name in _files_in(folder)}


def read_checked(folder: Path, manifest: Manifest, name: str) -> bytes:
    """Return the bytes of one of the artifact's files, if they match its checksum.

    Callers must use these bytes and not open the file again, as it may be replaced at any time.
    """
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ArtifactError(f"{folder / MANIFEST} names {name}, which lies outside the artifact.")
    try:
        data = (folder / name).read_bytes()
    except FileNotFoundError:
        fault = "is missing"
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    else:
        if _sha256(data) == manifest.files.get(name):
            return data
        fault = "is corrupt: it does not match its checksum"
    raise ArtifactError(
        f"{folder / name} {fault}. Copy or export the artifact again. {manifest.contents}"
    )


def _move(new: Path, target: Path) -> None:
    """Move ``new`` to ``target``. What was there ends up in the parent folder of ``new``."""
    if not target.exists():
        new.rename(target)
    elif not _swap(new, target):
        old = target.rename(new.with_name("old"))
        try:
            new.rename(target)
        except BaseException:
            old.rename(target)
            raise


def _swap(a: Path, b: Path) -> bool:
    """Exchange two folders atomically, or return False. Linux can on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if rename is None:
        return False
    return not rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE)


def _files_in(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
