"""A least-recently-used table for what is worked out about the calls of one method."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from fxvae.runtime import plan_cache

T = TypeVar("T")

#: A size of clip takes a few entries: for its recordings, and for each length.
_ENTRIES_OF_A_PLAN = 3


class Memo:
    """Keeps entries for about as many sizes as the process keeps plans."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key in self._known:
                self._known[key] = self._known.pop(key)
            return self._known.get(key)

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._known[key] = value
            for oldest in list(self._known)[: -_ENTRIES_OF_A_PLAN * plan_cache.limit()]:
                del self._known[oldest]
        return value

    def made(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the entry under ``key``, and make it if there is none."""
        found: T | None = self.get(key)
        return self.put(key, make()) if found is None else found

    def clear(self) -> None:
        with self._lock:
            self._known.clear()
