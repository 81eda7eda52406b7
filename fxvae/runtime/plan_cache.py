"""A least-recently-used cache of compiled plans, with one limit for the whole process.

A limit for each function would not do, as there may be a compiled function for each shape. Ranks
evict independently. That is safe, because every call begins by asking whether some rank must
compile.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from fxvae.errors import OptionError
from fxvae.support._torch.dispatch import forget_traced_shapes
from fxvae.support.once import warn_once

_VARIABLE, _DEFAULT = "FXVAE_MAX_PLANS", 32

V = TypeVar("V")


def limit() -> int:
    """Return how many plans a process keeps."""
    given = os.environ.get(_VARIABLE) or str(_DEFAULT)
    if not given.isdecimal() or int(given) < 1:
        raise OptionError(f"{_VARIABLE} must be a positive integer, not {given!r}.")
    return int(given)


class PlanCache(Generic[V]):
    """The plans of one function. They are freed with it, or evicted earlier."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, V] = {}
        self._dropped: set[int] = set()

    def get(self, key: Hashable) -> V | None:
        with _lock:
            if (weakref.ref(self), key) in _shares:
                _shares.move_to_end((weakref.ref(self), key))
            return self._kept.get(key)

    def keep(self, key: Hashable, plan: V, share: float) -> None:
        """Add a plan that counts as ``share`` of one towards the limit. At 0 it stays for ever."""
        room = limit()
        with _lock:
            self._kept[key] = plan
            if share:
                _shares[weakref.ref(self), key] = share
                _make_room(room)
        if hash(key) in self._dropped:
            self._dropped.clear()
            warn_once(
                "compiled again",
                f"A shape was compiled again, as a process keeps only its last {room} plans. Use "
                f"fewer shapes, or raise the environment variable {_VARIABLE}.",
            )

    def _drop(self, key: Hashable) -> None:
        del self._kept[key]
        self._dropped.add(hash(key))


def _make_room(room: int) -> None:
    for entry in [entry for entry in _shares if entry[0]() is None]:
        del _shares[entry]
    while sum(_shares.values()) > room:
        (owner, key), _ = _shares.popitem(last=False)
        if plans := owner():
            plans._drop(key)
        forget_traced_shapes()


_lock = threading.RLock()
#: All plans that may be dropped, the least recently used first.
_shares: OrderedDict[tuple[weakref.ref[PlanCache[Any]], Hashable], float] = OrderedDict()
