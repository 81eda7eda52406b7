"""A heartbeat in the group's store, so that a rank that is compiling is not taken for dead."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from fxvae.runtime.sync.groups import private_groups
from fxvae.support._torch.dynamo import dynamo_is_compiling

#: Seconds between two beats.
INTERVAL = 0.2

_lock = threading.Lock()
_thread: threading.Thread | None = None
_compilations: set[object] = set()


def start() -> None:
    """Start a thread that beats whenever this process compiles and has a process group.

    It must start early, because Dynamo traces a model before it calls the backend.
    """
    global _thread
    with _lock:
        if _homes() and not (_thread and _thread.is_alive()):
            _thread = threading.Thread(target=_beat, name="fxvae-heartbeat", daemon=True)
            _thread.start()


@contextmanager
def compiling() -> Iterator[None]:
    """Keep the heartbeat going during compilation outside Dynamo."""
    start()
    _compilations.add(this := object())
    try:
        yield
    finally:
        _compilations.remove(this)


def is_compiling() -> bool:
    return bool(_compilations) or dynamo_is_compiling()


def reader(group: dist.ProcessGroup) -> Callable[[int], int]:
    """Return a function that gives a rank's count of beats, which rises while it compiles."""
    home = group if group in private_groups else dist.group.WORLD or group
    store = home.get_group_store()
    return lambda rank: store.add(_key(rank), 0)


def _key(rank: int) -> str:
    return f"fxvae/heartbeat/{rank}"


def _homes() -> list[dist.ProcessGroup]:
    """Return the groups in whose stores this process beats. The default one serves its parts."""
    world = dist.group.WORLD if dist.is_available() else None
    return [group for group in (world, *private_groups) if group and group.size() > 1]


def _beat() -> None:
    while _homes():
        if is_compiling():
            _beat_once()
        time.sleep(INTERVAL)


def _beat_once() -> None:
    for group in _homes():
        # The group may be destroyed, or its store lost, at any time. The next call reports that.
        with suppress(RuntimeError, ValueError, KeyError):
            rank = dist.get_process_group_ranks(group)[group.rank()]
            group.get_group_store().add(_key(rank), 1)
