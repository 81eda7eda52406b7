"""Gives all ranks one verdict on each question, so that they take the same steps."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.consistency import Facts, sync_call
from fxvae.support.group_info import GroupInfo


class Jury:
    """All peers must ask it the same, in the same order. A controller decides alone."""

    def __init__(self, group: GroupInfo, timeout: float) -> None:
        self.group, self._timeout = group, timeout

    def require_same(self, facts: Facts) -> None:
        with sync_call(self.group, self._timeout) as sync:
            sync.agree(facts, "Every rank must call tune, with the same arguments.")

    def poll(self, work: Callable[[], Any]) -> list[Any]:
        """Return each rank's result, which JSON must be able to hold. If one raises, all do."""
        with sync_call(self.group, self._timeout) as sync:
            with heartbeat.compiling():
                own = work()
            return sync.share(own)

    def verdict(self, work: Callable[[], Any]) -> Any:
        """Have all ranks work, and return the first one's result."""
        return self.poll(work)[0]

    def on_first(self, work: Callable[[], Any]) -> Any:
        """Have only the first rank work, and return its result."""
        return self.verdict(lambda: None if self.group.rank else work())

    def is_before(self, deadline: float) -> bool:
        return bool(self.on_first(lambda: time.monotonic() < deadline))
