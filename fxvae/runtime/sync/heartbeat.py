"""A heartbeat in the group's store, so that a rank that is compiling is not taken for dead."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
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
        if _has_peers() and not (_thread and _thread.is_alive()):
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


def beats(rank: int) -> int:
    """Return a count that rises while the process with this global rank compiles."""
    return _add(rank, 0)


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _add(rank: int, amount: int) -> int:
    world = dist.group.WORLD
    return world.get_group_store().add(f"fxvae/heartbeat/{rank}", amount) if world else 0


def _beat() -> None:
    # The group may be destroyed, or its store lost, at any time. The next call reports that.
    with suppress(RuntimeError, ValueError):
        while _has_peers():
            if _compilations or dynamo_is_compiling():
                _add(dist.get_rank(), 1)
            time.sleep(INTERVAL)
