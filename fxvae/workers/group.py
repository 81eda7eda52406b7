"""The process groups over which a controller and its workers move tensors.

They are theirs alone. So a denoiser's collectives and a second VAE's may run at the same time, and
after a lost connection new ones can be made.
"""

from __future__ import annotations

import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import count
from typing import NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor

from fxvae.errors import MissingRankError
from fxvae.ir.digest import digest
from fxvae.ir.types import TensorType
from fxvae.runtime.executable import Executable
from fxvae.runtime.sync import recovery
from fxvae.support._torch.distributed import (
    abort,
    backend_name,
    backend_of,
    existing_groups,
    open_communicator,
    open_hccl,
    set_timeout,
    standalone_group,
)
from fxvae.support.group_info import GroupInfo
from fxvae.support.local_mesh import connect_mesh
from fxvae.support.loopback import loopback_interface
from fxvae.workers.link import TICK

#: The seconds that a worker gets at least to start and to connect, however short ``timeout`` is.
LONGEST_START = 120.0
#: The controller's watchdog ends a collective that waits too long, so that of NCCL or HCCL must
#: never come first. It would end the process.
_NEVER = timedelta(days=30)
#: What torch reads as it makes an NCCL group. With these it neither ends the process after an error
#: in the group, nor holds up the group's end for a minute to write a trace.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
}
#: Unless this is set, HCCL listens on one port for each NPU, which only one process can have.
_HCCL_PORTS = "HCCL_HOST_SOCKET_PORT_RANGE"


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
    #: Whether the controller has started the others, so that the groups can keep to loopback.
    is_local: bool = False

    @property
    def computing(self) -> Sequence[int]:
        return self.ranks if self.controller_computes else self.ranks[1:]


class Names(NamedTuple):
    """What the controller calls its groups."""

    #: Never used before, as their keys in the store stay.
    unique: str
    #: For HCCL's communicators, which GE's graphs name. It is the same after a restart, so that
    #: those are found in the cache.
    lasting: str

    @staticmethod
    def unused(ranks: Sequence[int]) -> Names:
        taken = {groups.names.lasting for groups in _joined}
        lasting = (f"fxvae-{digest(ranks)}-{number}" for number in count())
        return Names(f"fxvae-{secrets.token_hex(8)}", next(x for x in lasting if x not in taken))


class Groups:
    """One process's groups. Every process makes them at the same time, under the same ``names``.

    Making them raises as soon as ``is_given_up`` says that another process will not come.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        names: Names,
        device: torch.device,
        is_given_up: Callable[[], bool],
    ) -> None:
        self.names, self.device, self._rendezvous = names, device, rendezvous
        _joined.add(self)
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
                    self._join(purpose, some, is_given_up)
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
        groups = list(self._groups.values())
        return sum(recovery.collectives_begun(group, self.device) for group in groups)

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
        group, schedule = self.computing.process_group, executable.collectives()
        assert group
        before = self.collectives
        try:
            with recovery.guarded(group, self.device, schedule, self._rendezvous.timeout):
                yield
        except Exception as error:
            is_in_step = self.collectives - before == len(schedule)
            self.is_lost |= not is_in_step or recovery.is_lost_connection(error)
            raise

    @contextmanager
    def completing(self) -> Iterator[None]:
        """Wrap launches on this thread's stream, and wait for them even if the block raises."""
        try:
            yield
        finally:
            if not self.is_lost:  # Or they may never end, until the groups are aborted.
                self.wait_for_device()

    def wait_for_device(self) -> None:
        """Wait until the work of this thread's stream is done, or has been aborted."""
        if self.device.type != "cpu":
            torch.accelerator.current_stream(self.device.index).synchronize()

    def abort(self) -> None:
        """End the collectives that a device waits in. Any thread may call this."""
        self.is_lost = True
        if self.device.type == "cpu":  # Gloo notices a closed connection by itself.
            return
        # An abort frees memory, which waits for the other groups' kernels. So all begin at once.
        aborts = []
        for group in list(self._groups.values()):
            try:
                aborts.append(_in_thread(partial(abort, group, self.device), "fxvae-abort"))
            except RuntimeError:  # No thread starts while Python exits.
                with suppress(RuntimeError):
                    abort(group, self.device)
        wait(aborts, self._rendezvous.timeout)

    def leave(self) -> None:
        """Destroy the groups, and so close their sockets and end their threads."""
        self.abort()
        while self._groups:
            with suppress(RuntimeError, ValueError, KeyError):  # It is broken or gone already.
                dist.destroy_process_group(self._groups.popitem()[1])
        _joined.discard(self)

    def _join(self, purpose: str, ranks: Sequence[int], is_given_up: Callable[[], bool]) -> None:
        """Make a group, and wait until its communicator is open.

        That waits for all ranks, and no abort reaches it. So it happens before any graph, and on a
        thread that can be left behind.
        """
        environment = dict(_NCCL_SETTINGS)
        if self._rendezvous.is_local:
            # NCCL reads its interface once in a process, and a job may need another.
            libraries = ["GLOO"] if dist.is_initialized() else ["GLOO", "NCCL", "HCCL"]
            environment |= {f"{each}_SOCKET_IFNAME": loopback_interface() for each in libraries}
        if self.device.type == "npu" and _HCCL_PORTS not in os.environ:
            environment[_HCCL_PORTS] = "auto"
        patience = max(self._rendezvous.timeout, LONGEST_START)
        deadline = time.monotonic() + patience
        with patch_environment(**environment):
            opening = _in_thread(partial(self._open, purpose, ranks, patience), "fxvae-join")
            while not wait([opening], TICK).done:
                if is_given_up() or time.monotonic() > deadline:
                    raise MissingRankError("Not all ranks have joined the process group.")
        opening.result()

    def _open(self, purpose: str, ranks: Sequence[int], patience: float) -> None:
        at, timeout = self._rendezvous, timedelta(seconds=patience)
        torch.get_device_module(self.device).set_device(self.device)
        name = f"{self.names.unique}-{purpose}"
        group = standalone_group(
            at.backends, at.store, ranks, at.rank, name, timeout, not at.is_local
        )
        try:
            self._groups[purpose] = group
            backend = backend_of(self._group(purpose), self.device)
            if (library := backend_name(group, self.device)) in ("nccl", "hccl"):
                set_timeout(backend, _NEVER)
            if library == "nccl":
                open_communicator(backend, self.device)
            elif library == "hccl":
                open_hccl(backend, f"{self.names.lasting}-{purpose}")
            self._broadcast(purpose, torch.zeros(1, device=self.device))
            self.wait_for_device()
            if self.device.type == "cpu":
                if ranks == at.computing and len(ranks) > 1:
                    connect_mesh(group, partial(_share, group))
                set_timeout(backend, timedelta(seconds=at.timeout))
        finally:
            if self.is_lost:  # This thread was left behind, so no other one ends what it has made.
                self._groups[purpose] = group
                self.leave()

    def _broadcast(self, purpose: str, flat: Tensor) -> None:
        if flat.numel():  # A single element may have any stride.
            data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
            self._group(purpose).broadcast(data, 0).wait()

    def _group(self, purpose: str) -> dist.ProcessGroup:
        if self.is_lost:
            raise MissingRankError("The ranks have lost their process group.")
        return self._groups[purpose]


_joined = WeakSet[Groups]()


def _share(group: dist.ProcessGroup, value: object) -> list[object]:
    """All-gather a short value that JSON can hold."""
    own = torch.tensor(list(json.dumps(value).ljust(128).encode()), dtype=torch.uint8, device="cpu")
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    group.allgather([everyone], [own]).wait()
    return [json.loads(bytes(each.tolist())) for each in everyone]


def _in_thread(work: Callable[[], object], name: str) -> Future[object]:
    """Start work that may never end, on a thread that does not keep the process alive."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
