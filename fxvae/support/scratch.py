"""Temporary folders that are removed even if a signal ends the process."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

#: By default these end a process at once, and no ``finally`` runs. Windows has only the first.
_FATAL = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGQUIT")]
#: Each folder that exists, and the process that made it. A forked child inherits this table.
_owners: dict[Path, int] = {}


@contextlib.contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Yield a new private folder, and remove it when the block or the process ends.

    A signal that the program handles or ignores stays the program's own.
    """
    unhandled = [number for number in _FATAL if signal.getsignal(number) is signal.SIG_DFL]
    with _handling(unhandled, _remove_all_and_die), contextlib.ExitStack() as stack:
        with signals_held():
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            _owners[folder] = os.getpid()
            stack.callback(_remove, folder)
        yield folder


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Put off Ctrl-C and the fatal signals until the block ends, so that it is not cut short."""
    arrived: list[int] = []
    try:
        with _handling([signal.SIGINT, *_FATAL], lambda number, _: arrived.append(number)):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


@contextlib.contextmanager
def _handling(
    numbers: Iterable[signal.Signals], handler: Callable[[int, object], None]
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in numbers:
                if signal.getsignal(number) is not None:  # One set from C cannot be put back.
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _remove(folder: Path) -> None:
    with signals_held():
        shutil.rmtree(folder, ignore_errors=True)
        _owners.pop(folder, None)


def _remove_all_and_die(number: int, _: object) -> None:
    with signals_held():
        for folder, owner in list(_owners.items()):
            if owner == os.getpid():
                _remove(folder)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # The first process of a container is immune to a default action.
