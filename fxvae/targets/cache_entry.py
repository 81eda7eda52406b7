"""A folder of compiled code in a cache, with a manifest that shows it whole and the user's own."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fxvae.errors import CompilerError
from fxvae.targets.cache_folder import is_private

#: The longest wait for another process that compiles the same code.
LOCK_SECONDS = 900
_MANIFEST = "manifest.json"


def is_intact(folder: Path, key: str) -> bool:
    """Whether a folder holds exactly what was written for ``key``."""
    try:
        is_ours = all(map(is_private, (folder, *folder.iterdir())))
        return is_ours and (folder / _MANIFEST).read_bytes() == _describe(folder, key)
    except OSError:  # It is missing, or another process is writing it.
        return False


def lock_of(folder: Path, patience: float = LOCK_SECONDS) -> filelock.BaseFileLock:
    folder.parent.mkdir(0o755, exist_ok=True)
    return filelock.FileLock(f"{folder}.lock", timeout=patience)


@contextmanager
def explaining_timeouts() -> Iterator[None]:
    try:
        yield
    except filelock.Timeout as timeout:
        raise CompilerError(
            f"Another process has held {timeout.lock_file} for {LOCK_SECONDS} s. End that "
            "process, or give this one another TORCHINDUCTOR_CACHE_DIR."
        ) from None


@contextmanager
def writing(folder: Path, key: str) -> Iterator[None]:
    """Empty a folder for the block to fill. Hold its lock.

    The manifest comes last, so a reader needs no lock, and no right to write.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o755)
    yield
    (folder / _MANIFEST).touch()
    for path in folder.iterdir():
        path.chmod(path.stat().st_mode & 0o755)
    (folder / _MANIFEST).write_bytes(_describe(folder, key))


def _describe(folder: Path, key: str) -> bytes:
    """The manifest of a folder as it is now: its key, and the hash of each other file."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and path.name != _MANIFEST)
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    return json.dumps({"key": key, "files": hashes}, indent=1).encode()
