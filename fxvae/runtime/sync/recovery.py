"""Keeps a process group usable when a rank fails between two collectives of a call."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import fx

from fxvae.ir.metadata import type_of
from fxvae.ir.ops import is_collective
from fxvae.ir.plan import Plan
from fxvae.support import local_mesh
from fxvae.support._torch.distributed import (
    backend_of,
    collectives_started,
    functional_collectives,
    set_timeout,
    timeout_of,
)


class Exchange(NamedTuple):
    """One rank's side of a collective, in elements to and from each rank."""

    kind: str
    dtype: torch.dtype
    sends: Sequence[int]
    receives: Sequence[int]


class LocalExchange(Exchange):
    """One that its graph would leave to a mesh between the ranks of one machine."""


#: An exchange, or a function that launches it and those after it, as a device graph does.
Collective = Exchange | Callable[[], None]


def schedule_of(plan: Plan, rank: int, may_be_local: bool = False) -> tuple[Exchange, ...]:
    exchange = LocalExchange if may_be_local else Exchange
    return tuple(
        exchange(each.kind, each.dtype, each.send_counts(rank), each.receive_counts(rank))
        for each in plan.collectives
    )


def exchanges_in(graph: fx.Graph) -> list[Exchange]:
    """Return the collectives of a typed graph, in order."""
    found = []
    for node in filter(is_collective, graph.nodes):
        sent = type_of(node.all_input_nodes[0])
        if node.target is functional_collectives.all_to_all_single.default:
            found.append(Exchange("all_to_all", sent.dtype, node.args[2], node.args[1]))
        elif node.target is functional_collectives.all_gather_into_tensor.default:
            found.append(Exchange("all_gather", sent.dtype, *[[sent.numel] * node.args[1]] * 2))
        elif node.target is functional_collectives.all_reduce.default:
            found.append(Exchange("all_reduce", sent.dtype, [sent.numel], []))
    return found


def is_lost_connection(error: BaseException) -> bool:
    """Return whether the transport raised. Gloo's errors have no class of their own."""
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def counting_backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return a device's backend, unless a compiler may start collectives that it does not count."""
    backend = backend_of(group, device)
    return backend if backend and backend.name() in ("gloo", "nccl") else None


def collectives_begun(group: dist.ProcessGroup, device: torch.device) -> int:
    """Return how many collectives this rank has begun in a group, as far as they are counted."""
    backend, mesh = counting_backend(group, device), local_mesh.mesh_of(group)
    return (collectives_started(backend) if backend else 0) + (mesh.started if mesh else 0)


@contextmanager
def guarded(
    group: dist.ProcessGroup,
    device: torch.device,
    schedule: Sequence[Collective],
    timeout: float,
    others_go_on: Callable[[BaseException], bool] = lambda _: True,
) -> Iterator[None]:
    """Run collectives so that an error on this rank leaves no other rank waiting in one.

    A rank that raises, or is interrupted, goes through the rest of ``schedule`` with zeros. The
    others thus reach the end of their graphs, learn there that their results are void, and keep a
    working group. Before that, ``others_go_on`` gets the error, and says whether that is needed.
    """
    if (backend := counting_backend(group, device)) is None:
        yield
        return
    before = collectives_begun(group, device)
    with ExitStack() as stack:
        if backend.name() == "gloo":  # NCCL keeps its own timeout: it ends the process at one.
            stack.enter_context(_waiting_at_most(timeout, backend))
            if (mesh := local_mesh.mesh_of(group)) and _is_local(schedule):
                stack.enter_context(mesh.carrying(timeout_of(backend).total_seconds()))
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            if not is_lost_connection(error) and others_go_on(error):
                with suppress(RuntimeError):  # The first error is the one to report.
                    for number, each in enumerate(schedule):
                        if number >= collectives_begun(group, device) - before:
                            _join_with_zeros(each, group, device)
                    local_mesh.finish()
            raise


def _is_local(schedule: Sequence[Collective]) -> bool:
    """Whether all collectives of the graphs can go over a mesh. No graph has a broadcast."""
    own = [each for each in schedule if getattr(each, "kind", None) != "broadcast"]
    return bool(own) and all(isinstance(each, LocalExchange) for each in own)


@contextmanager
def _waiting_at_most(seconds: float, backend: object) -> Iterator[None]:
    own = timeout_of(backend)
    set_timeout(backend, timedelta(seconds=min(own.total_seconds(), seconds)))
    try:
        yield
    finally:
        set_timeout(backend, own)


def _join_with_zeros(exchange: Collective, group: dist.ProcessGroup, device: torch.device) -> None:
    if callable(exchange):
        exchange()
        return
    kind, dtype, sends, receives = exchange
    size = sum(sends) if kind == "all_to_all" else sends[0]
    buffer = torch.zeros(size, dtype=dtype, device=device)
    if kind == "broadcast":
        dist.broadcast(buffer, group=group, group_src=0)
        return
    ops, name = functional_collectives, group.group_name
    if kind == "all_to_all":
        ops.wait_tensor(local_mesh.all_to_all(buffer, receives, sends, name))
    elif kind == "all_reduce":
        ops.wait_tensor(ops.all_reduce(buffer, "sum", name))
    else:
        ops.wait_tensor(local_mesh.all_gather(buffer, len(sends), name))
