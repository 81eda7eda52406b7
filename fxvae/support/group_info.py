"""A rank's place in its process group."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class GroupInfo:
    """The ranks that share a call, as one of them sees it."""

    #: None for a process that runs alone.
    process_group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @property
    def name(self) -> str:
        """How functional collectives refer to the group."""
        return self.process_group.group_name if self.process_group else ""


class GroupSource(ABC):
    """Stands in the option ``group`` for ranks that may be replaced between two calls."""

    @abstractmethod
    def current(self) -> GroupInfo: ...
