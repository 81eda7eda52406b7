"""Packs all that a fetch sends between ranks into one collective.

The buffers are flat, and all counts are known when planning.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import torch

from fxvae.geometry.indices import Region, volume
from fxvae.geometry.routing import Route

#: Elements that each rank sends to itself, taken from the collective before. They chain the
#: collectives by data flow, so no compiler can drop or reorder one on a rank that has no use for
#: its result. They also keep every send buffer from being empty, which Ascend miscompiles.
#: Eight of them leave what follows aligned to 16 bytes.
TOKEN = 8


class Fragment(NamedTuple):
    """A region of the ``operand``-th tensor of a fetch, from the shard of rank ``source``."""

    operand: int
    source: int
    region: Region


#: The content of part of a flat buffer. None stands for the token.
Content = Fragment | None


def length(content: Content) -> int:
    return volume(content.region) if content else TOKEN


@dataclass(frozen=True, eq=False)
class Collective:
    """One collective of a plan. ``messages[s][t]`` is what rank ``t`` receives from rank ``s``."""

    kind: Literal["all_to_all", "all_gather"]
    dtype: torch.dtype
    messages: tuple[tuple[tuple[Content, ...], ...], ...]

    @cached_property
    def counts(self) -> tuple[tuple[int, ...], ...]:
        """``counts[s][t]`` elements go from ``s`` to ``t``. A gather pads all to the longest."""
        exact = tuple(tuple(sum(map(length, m)) for m in row) for row in self.messages)
        if self.kind == "all_to_all":
            return exact
        return ((max(row[0] for row in exact),) * len(exact),) * len(exact)

    def send_counts(self, rank: int) -> list[int]:
        return list(self.counts[rank])

    def receive_counts(self, rank: int) -> list[int]:
        return [row[rank] for row in self.counts]

    def sent(self, rank: int) -> list[Content]:
        """The content of the send buffer of ``rank``, in order, less any padding."""
        messages = self.messages[rank]
        return [c for m in (messages if self.kind == "all_to_all" else messages[:1]) for c in m]

    def received(self, rank: int) -> Iterator[tuple[Content, int]]:
        """The content of the receive buffer of ``rank``, each with its offset."""
        start = 0
        for row, count in zip(self.messages, self.receive_counts(rank), strict=True):
            offset = start
            for content in row[rank]:
                yield content, offset
                offset += length(content)
            start += count

    def bytes_by_sender(self, rank: int) -> tuple[int, ...]:
        """The bytes that ``rank`` receives from each rank, and 0 for itself."""
        counts = enumerate(self.receive_counts(rank))
        return tuple(count * self.dtype.itemsize * (sender != rank) for sender, count in counts)

    def bytes_received(self, rank: int) -> int:
        """The bytes that ``rank`` receives from other ranks."""
        return (sum(self.receive_counts(rank)) - self.counts[rank][rank]) * self.dtype.itemsize


@lru_cache(maxsize=1024)
def build_collective(
    routes: tuple[Route, ...], dtype: torch.dtype, gather_only: bool
) -> Collective | None:
    """The collective that carries the pieces of ``routes`` between ranks. None if all are local."""
    ranks = range(len(routes[0].have))
    chunks: list[list[list[Content]]] = [[[] for _ in ranks] for _ in ranks]
    for operand, route in enumerate(routes):
        for source, target, region in route.pieces:
            if source != target:
                chunks[source][target].append(Fragment(operand, source, region))
    if not any(message for row in chunks for message in row):
        return None

    outboxes = [tuple(dict.fromkeys(p for message in row for p in message)) for row in chunks]
    if gather_only or _is_a_gather(routes, chunks, outboxes):
        messages = tuple(((None, *outbox),) * len(ranks) for outbox in outboxes)
        return Collective("all_gather", dtype, messages)
    for rank in ranks:
        chunks[rank][rank].append(None)
    return Collective("all_to_all", dtype, tuple(tuple(map(tuple, row)) for row in chunks))


def _is_a_gather(
    routes: tuple[Route, ...],
    chunks: list[list[list[Content]]],
    outboxes: list[tuple[Content, ...]],
) -> bool:
    """Whether all ranks want the same, and padding each message to the longest wastes little."""
    if any(len(set(route.want)) > 1 for route in routes):
        return False
    sizes = [sum(map(length, outbox)) for outbox in outboxes]
    needed = sum(length(chunk) for row in chunks for message in row for chunk in message)
    return max(sizes) * len(sizes) * (len(sizes) - 1) <= 1.5 * needed
