"""Chooses where compiled code is kept. It is loaded and run, so no other user may write there.

Inductor's default folder has a name that anybody can guess and make first, in the temporary folder.
"""

from __future__ import annotations

import atexit
import os
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from fxvae.support._torch import inductor
from fxvae.support.once import warn_once

#: fxvae's own kernels lie in this folder of a cache.
KERNELS = "fxvae"
#: Inductor's settings and its cache directory are global, so threads compile one at a time.
lock = threading.RLock()


def cache_folders() -> list[Path]:
    """Return the folders that code may be loaded from. The last is the one to write to.

    That is Inductor's own, unless it is read-only or others can change it.
    """
    with lock:
        given = inductor.cache_folder().resolve()
    if not _is_private_cache(given):
        spare = _spare_folder()
        warn_once(
            f"cache {given}",
            f"Another user owns or may write to the cache {given}, or a folder in or above it, "
            f"and could put code there. So kernels are kept in {spare}. To choose the place, set "
            "TORCHINDUCTOR_CACHE_DIR to a folder that only you can write to.",
        )
        return [spare]
    return [given] if _is_writable(given) else [given, _spare_folder()]


@contextmanager
def compiling_in(folder: Path) -> Iterator[None]:
    """Have Inductor and Triton keep their code in ``folder``, the last of the cache folders."""
    # Triton compiles as late as a kernel's first launch, so its folder changes for good.
    if (triton := os.environ.get("TRITON_CACHE_DIR")) and not _is_private_cache(Path(triton)):
        os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    headers = inductor.header_folder()
    with lock, inductor.caching_in(folder, _is_private_cache(headers) and _is_writable(headers)):
        yield


def is_private(path: Path) -> bool:
    """Whether only this user and root can change a file or a folder, if there is one."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return True
    if sys.platform == "win32":  # Its modes say nothing, and each user has a temporary folder.
        return True
    is_group_open = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    is_open = is_group_open or status.st_mode & stat.S_IWOTH
    return status.st_uid in (0, os.geteuid()) and not is_open


def _is_private_cache(folder: Path) -> bool:
    folder = folder.resolve()
    try:
        inside = [folder / KERNELS]
        if folder.exists() and folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
            inside += folder.iterdir()
        return all(map(_keeps_entries, folder.parents)) and all(map(is_private, (folder, *inside)))
    except PermissionError:
        return False


def _keeps_entries(parent: Path) -> bool:
    """Whether no other user can replace our entry of a folder, as in a sticky one like /tmp."""
    if is_private(parent):
        return True
    status = parent.stat()
    return bool(status.st_mode & stat.S_ISVTX) and status.st_uid in (0, os.geteuid())


def _is_own_group(group: int) -> bool:
    """Whether a group is this user's alone. Systems that give each user one let it write."""
    import grp
    import pwd

    try:
        user, found = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(group)
    except KeyError:
        return False
    return found.gr_name == user and set(found.gr_mem) <= {user}


def _is_writable(folder: Path) -> bool:
    return all(os.access(each, os.W_OK) for each in (folder, folder / KERNELS) if each.exists())


def _spare_folder() -> Path:
    """Return a folder in the user's own cache, or else one that ends with the process."""
    with suppress(OSError, RuntimeError):
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := (home / "fxvae").resolve()).mkdir(0o700, parents=True, exist_ok=True)
        if _is_private_cache(folder) and _is_writable(folder):
            return folder
    return _temporary_folder()


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="fxvae-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
