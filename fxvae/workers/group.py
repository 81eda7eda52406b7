"""The process group on which the ranks run a leader's calls.

It is theirs alone. So a denoiser's collectives and a second VAE's may run at the same time, and
after a lost connection a new one can be made.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from accelerate.utils import patch_environment

from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.groups import private_groups
from fxvae.runtime.sync.store_exchange import StoreAllGather
from fxvae.support._torch.distributed import existing_groups, standalone_group
from fxvae.support.loopback import loopback_interface

#: The seconds that a rank gets at least to start and to connect, however short ``timeout`` is.
LONGEST_START = 120.0


@dataclass(frozen=True)
class Seat:
    """What one rank needs to join the others."""

    store: dist.Store
    #: Such as ``"cpu:gloo,cuda:nccl"``.
    backends: str
    #: The ranks that compute, as messages name them. This process is ``rank``.
    ranks: Sequence[int]
    rank: int
    timeout: float
    #: Whether to keep gloo on loopback.
    is_local: bool = False

    def join(self, name: str, gone: Callable[[], Set[int]]) -> dist.ProcessGroup:
        """``gone`` returns the ranks that have left the present call."""
        timeout = timedelta(seconds=max(self.timeout, LONGEST_START))
        local = {"GLOO_SOCKET_IFNAME": loopback_interface()} if self.is_local else {}
        with patch_environment(**local):
            group: dist.ProcessGroup = standalone_group(
                self.backends, self.store, self.ranks, self.rank, name, timeout
            )
        private_groups.append(group)
        StoreAllGather.of(group).gone = gone
        heartbeat.start()
        return group


def is_usable(group: dist.ProcessGroup) -> bool:
    """Destroying the default group destroys all others too."""
    return group in existing_groups()


def leave(group: dist.ProcessGroup) -> None:
    with suppress(RuntimeError, ValueError):  # It is broken or gone already.
        private_groups.remove(group)
        dist.destroy_process_group(group)
