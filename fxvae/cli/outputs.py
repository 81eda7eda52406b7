"""Output files: checked before the work starts, and in place only once they are whole."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from fxvae.errors import InputError


def check_suffix(path: Path, known: Collection[str]) -> None:
    if path.suffix.lower() not in known:
        raise InputError(f"Cannot tell a format from {path}. End it in one of {' '.join(known)}.")


def check_writable(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    if path.is_file() and any(x and x.exists() and x.samefile(path) for x in inputs):
        raise InputError(f"Cannot write {path}: this command reads it. Name another file.")
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it exists, and is not a file.")
    if not path.resolve().parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
    with _scratch_beside(path):
        pass


def numbered(path: Path, count: int) -> list[Path]:
    """Return ``path`` for one file, and out-0000.png, out-0001.png, ... for more."""
    if count == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{index:04}") for index in range(count)]


@contextlib.contextmanager
def staged(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a temporary name for each of the paths, and rename them all if nothing fails."""
    with staging(paths[0]) as temporary:
        yield [temporary.with_name(path.name) for path in paths]


@contextlib.contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yield a temporary name in an empty folder. If nothing fails, its files go beside ``path``."""
    with _scratch_beside(path) as scratch:
        yield scratch / path.name
        for file in sorted(scratch.iterdir()):
            target = path.with_name(file.name).resolve()
            if target.exists():
                shutil.copymode(target, file)
            file.replace(target)


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """Make a temporary folder beside ``path``, as a rename is atomic only on one file system."""
    try:
        with tempfile.TemporaryDirectory(prefix=".fxvae-", dir=path.resolve().parent) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
