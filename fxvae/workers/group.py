"""The process groups over which a controller and its workers move tensors.

They are theirs alone. So a denoiser's collectives and a second VAE's may run at the same time, and
after a lost connection new ones can be made.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor

from fxvae.errors import MissingRankError
from fxvae.ir.types import TensorType
from fxvae.runtime.executable import Executable
from fxvae.runtime.sync import recovery
from fxvae.support._torch.distributed import (
    backend_of,
    collectives_started,
    existing_groups,
    set_timeout,
    standalone_group,
)
from fxvae.support.group_info import GroupInfo
from fxvae.support.loopback import loopback_interface

#: The seconds that a worker gets at least to start and to connect, however short ``timeout`` is.
LONGEST_START = 120.0


@dataclass(frozen=True)
class Dense:
    """The type of a tensor that travels, and its dims from outermost to innermost in memory."""

    type: TensorType
    order: tuple[int, ...]

    @staticmethod
    def of(x: Tensor) -> Dense:
        return Dense(TensorType.of(x), tuple(range(x.ndim)) if x.is_contiguous() else x.dim_order())

    def empty(self, device: str | None = None) -> Tensor:
        shape, dtype = self.type.shape, self.type.dtype
        return torch.empty_permuted(
            shape, self.order, dtype=dtype, device=device or self.type.device
        )


@dataclass(frozen=True)
class Rendezvous:
    """What one process needs to join the others. Ranks are numbered as messages name them."""

    store: dist.Store
    #: Such as ``"cpu:gloo,cuda:nccl"``.
    backends: str
    #: All processes, the controller first. This one is ``rank``.
    ranks: Sequence[int]
    rank: int
    controller_computes: bool
    timeout: float
    #: Whether all are on this machine, so that the groups can keep to loopback.
    is_local: bool = False

    @property
    def computing(self) -> Sequence[int]:
        return self.ranks if self.controller_computes else self.ranks[1:]


class Groups:
    """One process's groups. Every process makes them at the same time, under the same ``name``."""

    def __init__(self, rendezvous: Rendezvous, name: str, device: torch.device) -> None:
        self.device, self._rendezvous = device, rendezvous
        #: Whether the processes may be out of step, so that the groups can no longer be used.
        self.is_lost = False
        ranks, computing = rendezvous.ranks, rendezvous.computing
        self._groups: dict[str, dist.ProcessGroup] = {}
        # A transfer is a broadcast from its group's first rank.
        members = {"inputs": ranks}
        if not rendezvous.controller_computes:
            members |= {"graphs": computing, "results": [computing[0], ranks[0]]}
        try:
            for purpose, some in members.items():
                if rendezvous.rank in some:
                    self._join(purpose, some, f"{name}-{purpose}")
        except BaseException:
            self.leave()
            raise

    @property
    def computing(self) -> GroupInfo:
        """This process's place among those that run graphs."""
        group = self._group("inputs" if self._rendezvous.controller_computes else "graphs")
        return GroupInfo(group, group.rank(), group.size())

    @property
    def exist(self) -> bool:
        """Destroying the default group destroys all others too."""
        return set(self._groups.values()) <= set(existing_groups())

    @property
    def collectives(self) -> int:
        """How many collectives this process has begun, as far as its backends count them."""
        backends = (recovery.counting_backend(g, self.device) for g in list(self._groups.values()))
        return sum(map(collectives_started, filter(None, backends)))

    def send(self, purpose: str, x: Tensor, form: Dense) -> None:
        with self.in_step():
            flat = x.permute(form.order).resolve_conj().resolve_neg().contiguous().view(-1)
            self._broadcast(purpose, flat.to(self.device))

    def receive(self, purpose: str, form: Dense, into: Tensor | None = None) -> Tensor:
        with self.in_step():
            x = form.empty() if into is None else into
            flat = x.permute(form.order).view(-1)
            self._broadcast(purpose, staged := flat.to(self.device))
            if staged is not flat:
                flat.copy_(staged)
            return x

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Wrap a block that all processes must finish, or else the groups are lost."""
        try:
            yield
        except Exception:
            self.is_lost = True
            raise

    @contextmanager
    def running(self, executable: Executable) -> Iterator[None]:
        """Wrap the run of a graph. After an error this joins its other collectives, if it can."""
        group, schedule = self.computing.process_group, executable.schedule
        assert group
        before = self.collectives
        try:
            with recovery.guarded(group, self.device, schedule, self._rendezvous.timeout):
                yield
        except Exception as error:
            is_in_step = self.collectives - before == len(schedule)
            self.is_lost |= not is_in_step or recovery.is_lost_connection(error)
            raise

    def wait_for_device(self) -> None:
        """Wait until the work of this thread's stream is done, or has been aborted."""
        if self.device.type != "cpu":
            torch.accelerator.current_stream(self.device.index).synchronize()

    def abort(self) -> None:
        """End the collectives that a device waits in. Any thread may call this."""
        self.is_lost = True
        if self.device.type != "cpu":  # Gloo notices a closed connection by itself.
            for group in list(self._groups.values()):
                with suppress(RuntimeError):
                    group.abort()

    def leave(self) -> None:
        """Destroy the groups, and so close their sockets and end their threads."""
        self.abort()
        while self._groups:
            with suppress(RuntimeError, ValueError):  # It is broken or gone already.
                dist.destroy_process_group(self._groups.popitem()[1])

    def _join(self, purpose: str, ranks: Sequence[int], name: str) -> None:
        """Make a group and open its communicator, which no abort would reach inside a graph."""
        at = self._rendezvous
        # NCCL's watchdog would answer a timeout by ending the process.
        environment = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
        if at.is_local:
            # NCCL reads its interface once in a process, and a job may need another.
            libraries = ["GLOO"] if dist.is_initialized() else ["GLOO", "NCCL", "HCCL"]
            environment |= {f"{each}_SOCKET_IFNAME": loopback_interface() for each in libraries}
        patience = timedelta(seconds=max(at.timeout, LONGEST_START))
        with patch_environment(**environment):
            group = standalone_group(at.backends, at.store, ranks, at.rank, name, patience)
            self._groups[purpose] = group
            self._broadcast(purpose, torch.zeros(1, device=self.device))
        if self.device.type == "cpu":
            set_timeout(backend_of(group, self.device), timedelta(seconds=at.timeout))

    def _broadcast(self, purpose: str, flat: Tensor) -> None:
        if flat.numel():  # A single element may have any stride.
            data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
            self._group(purpose).broadcast(data, 0).wait()

    def _group(self, purpose: str) -> dist.ProcessGroup:
        if self.is_lost:
            raise MissingRankError("The ranks have lost their process group.")
        return self._groups[purpose]
