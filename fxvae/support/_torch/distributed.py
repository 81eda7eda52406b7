"""Process groups and their backends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

functional_collectives = torch.ops._c10d_functional
#: How often the HCCL communicator of each group has been aborted, by the group's name.
ABORTS = Counter[str]()


def backend_of(group: Any, device: torch.device) -> Any:
    """Return what carries a group's collectives on ``device``, if anything does."""
    has_one = device.type in (each.type for each in group._device_types)
    return group._get_backend(device) if has_one else None


def backend_name(group: Any, device: torch.device) -> str | None:
    """Such as ``"nccl"``. A backend's own ``name()`` may be only ``"custom"``."""
    pairs = torch.distributed.get_backend_config(group).split(",")
    return dict(pair.split(":") for pair in pairs).get(device.type)


def group_named(name: Any) -> Any:
    """Return the group that a functional collective refers to."""
    c10d: Any = torch._C._distributed_c10d
    return c10d._resolve_process_group(name)


def group_tagged(tag: str, ranks: Sequence[int]) -> Any:
    """Return the group that has this tag and these ranks. It needs no default group."""
    return torch.distributed.distributed_c10d._find_pg_by_ranks_and_tag(tag, list(ranks))


def collectives_started(backend: Any) -> int:
    return int(backend._get_sequence_number_for_group())


def open_communicator(backend: Any, device: torch.device) -> None:
    """Open NCCL's communicator without launching a kernel. It returns once all ranks have come."""
    backend.eager_connect_single_device(device)


def open_hccl(backend: Any, name: str = "") -> str:
    """Open HCCL's communicator unless it is open, and return its name, which is in GE's graphs."""
    if name:
        backend._set_hccl_comm_name(name)
    # HCCL only compares this number with the current device, to warn.
    device = torch.get_device_module("npu").current_device()
    return str(backend.get_hccl_comm_name(device, init_comm=True))


def forget_hccl_address(backend: Any) -> None:
    """Delete from the store where a communicator was opened, so that a new one can be."""
    backend._delete_tcpstore_key()


def abort(group: Any, device: torch.device) -> None:
    """End the collectives that a device waits in. HCCL ignores the group's own ``abort``."""
    group.abort()
    if backend_name(group, device) == "hccl":
        backend_of(group, device).abort_hccl_comm("fxvae has given up the call")
        ABORTS[group.group_name] += 1


def timeout_of(backend: Any) -> Any:
    return backend.options._timeout


def set_timeout(backend: Any, timeout: Any) -> None:
    """Set the timeout of the collectives that start from now on."""
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)


@contextmanager
def stand_in_group(name: Any, rank: int, size: int) -> Iterator[None]:
    """Let ``name`` resolve to a group that knows its rank and size, and cannot communicate."""
    c10d: Any = torch._C._distributed_c10d
    c10d._register_process_group(name, group := c10d.ProcessGroup(rank, size))
    try:
        yield
    finally:
        c10d._unregister_process_group(name)
        del group  # The registry's reference is weak.


@contextmanager
def as_only_rank(rank: int, size: int) -> Iterator[str]:
    """Be one rank of a default group whose other ranks do not exist. Yields the group's name."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist = torch.distributed
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield dist.distributed_c10d._get_default_group().group_name
    finally:
        dist.destroy_process_group()


def standalone_group(
    backends: str,
    store: Any,
    ranks: Sequence[int],
    rank: int,
    name: Any,
    timeout: timedelta,
    is_of_job: bool = False,
) -> Any:
    """Join a group of ``ranks``. Unlike ``new_group``, it needs no other rank or default group.

    If they are the ranks of a job, HCCL is told so, or it would take this for the job's own group.
    """
    named = list(ranks) if is_of_job and "hccl" in backends else []
    c10d: Any = torch.distributed.distributed_c10d
    world = c10d._world.default_pg
    bound = world and world.bound_device_id
    if bound:  # Or NCCL would split the default group's communicator, for which all ranks call.
        world.bound_device_id = None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks), ranks.index(rank), named, backends, store, name, timeout=timeout
        )
    finally:
        if bound:
            world.bound_device_id = bound
    set_default_backend(group, backends)
    c10d._world.pg_group_ranks[group] = {each: place for place, each in enumerate(ranks)}
    return group


def set_default_backend(group: Any, backends: str) -> None:
    """Make the last of a group's backends, which is its accelerator's, the default one.

    Once any plugin is registered, torch gives a group such as "cpu:gloo" none, and complains of
    that as the group ends.
    """
    name = backends.rpartition(":")[2]
    group._set_default_backend(torch.distributed.Backend.backend_type_map[name])


def before_groups_end(callback: Callable[[Any], None]) -> None:
    """Call a function with each process group that is about to be destroyed or aborted.

    Torch has no hook for that, but both of its ways pass through a method of the group.
    """

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        def end(group: Any, *args: Any, **kwargs: Any) -> Any:
            callback(group)
            return method(group, *args, **kwargs)

        return end

    kind = torch.distributed.ProcessGroup
    for name in ("shutdown", "abort"):
        setattr(kind, name, wrapped(getattr(kind, name)))


def existing_groups() -> list[Any]:
    """Return the process groups that this rank is in, oldest first."""
    return list(torch.distributed.distributed_c10d._world.pg_map)
