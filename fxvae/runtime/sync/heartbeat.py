"""A heartbeat in the group's store, so that a rank that is compiling is not taken for dead."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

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
        if _world() and not (_thread and _thread.is_alive()):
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


def reader(group: dist.ProcessGroup) -> Callable[[int], int]:
    """Return a function that gives a rank's count of beats, which rises while it compiles."""
    store = (_world() or group).get_group_store()
    return lambda rank: store.add(_key(rank), 0)


def _key(rank: int) -> str:
    return f"fxvae/heartbeat/{rank}"


def _world() -> dist.ProcessGroup | None:
    """Return the default group, if it has other ranks. Its store serves all of its parts."""
    world = dist.group.WORLD if dist.is_available() else None
    return world if world and world.size() > 1 else None


def _beat() -> None:
    while _world():
        # The group may be destroyed, or its store lost, at any time. The next call reports that.
        with suppress(RuntimeError, ValueError):
            if (_compilations or dynamo_is_compiling()) and (world := _world()):
                world.get_group_store().add(_key(world.rank()), 1)
                del world
        time.sleep(INTERVAL)
