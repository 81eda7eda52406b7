"""Writes one rank's side of a fetch: pack, run one collective, unpack, and assemble."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxvae.geometry.indices import Indices, along, converges, extents, volume
from fxvae.ir.builder import GraphBuilder, as_dtype, proxy_type
from fxvae.ir.collective import TOKEN, Collective, Content, Fragment, length
from fxvae.ir.instructions import Buffer, Fetch, Transfer
from fxvae.ir.metadata import annotate
from fxvae.ir.ops import aten
from fxvae.lower.assembly import Assembler, Block
from fxvae.support._torch.distributed import functional_collectives


class Exchanger:
    """Writes the fetches of one rank, in order.

    If ``device`` is an accelerator, tensors on the CPU travel through it. So all collectives are of
    one backend, and a group needs none for the CPU.
    """

    def __init__(
        self, builder: GraphBuilder, rank: int, group_name: str, device: torch.device
    ) -> None:
        self._builder = builder
        self._accelerator = None if device.type in ("cpu", "meta") else device
        self._rank = rank
        self._group_name = group_name
        #: Part of the last collective's result, for the next one to send.
        self.token: fx.Proxy | None = None

    def fetch(self, fetch: Fetch, lookup: Callable[[Buffer], fx.Proxy]) -> list[fx.Proxy]:
        """Write one fetch, and return the result of each of its transfers."""
        rank, transfers = self._rank, fetch.transfers
        shards = [Block(lookup(t.source), t.route.have[rank]) for t in transfers]
        inbox = fetch.collective and self._communicate(fetch, fetch.collective, shards)
        results = []
        for operand, transfer in enumerate(transfers):
            assembler = Assembler(self._builder, transfer.result, transfer.fill)
            # Kernels add up in the order of memory. So that ranks with the same region get the same
            # bits from it, a rank's own piece must then lie as it does on the others.
            is_shared = converges(transfer.route.have, transfer.route.want)
            stacked, home = inbox and inbox.stacked(operand, transfer), transfer.result.device
            blocks = [stacked._replace(tensor=_move(stacked.tensor, home))] if stacked else []
            for source, _, region in () if stacked else transfer.route.arriving(rank):
                chunk = Fragment(operand, source, region)
                if inbox and (source != rank or (is_shared and inbox.holds(chunk))):
                    received = _move(inbox.chunk(chunk, transfer), home)
                    blocks.append(Block(as_dtype(received, transfer.result.dtype), region))
                elif source == rank:
                    own = assembler.build([shards[operand]], region)
                    blocks.append(Block(_as_received(own) if is_shared else own, region))
            for buffer, regions in transfer.prefetched:
                if volume(regions[rank]):
                    blocks.append(Block(lookup(buffer), regions[rank]))
            built = assembler.build(blocks, transfer.route.want[rank])
            # A tensor may travel in the wider dtype of those that it goes with.
            results.append(as_dtype(built, transfer.result.dtype))
        return results

    def _communicate(self, fetch: Fetch, collective: Collective, shards: Sequence[Block]) -> _Inbox:
        rank, like = self._rank, fetch.transfers[0].source
        assembler = Assembler(self._builder, like)
        like = replace(like, device=self._accelerator or like.device)
        if (token := self.token) is None:
            token = self._builder.full([TOKEN], 0, replace(like, dtype=torch.float32))
            annotate(token.node, is_first_token=True)

        def flat(content: Content) -> Any:
            if content is None:
                return as_dtype(token, collective.dtype)
            part = assembler.build([shards[content.operand]], content.region)
            if fetch.transfers[content.operand].is_channels_last:
                part = aten.permute.default(part, [0, *range(2, len(content.region)), 1])
            part = _move(part, like.device)
            return aten.reshape.default(as_dtype(part, collective.dtype), [length(content)])

        contents = collective.sent(rank)
        parts = list(map(flat, contents))
        sends, receives = collective.send_counts(rank), collective.receive_counts(rank)
        if collective.kind == "all_to_all":
            started = functional_collectives.all_to_all_single.default(
                aten.cat.default(parts), receives, sends, self._group_name
            )
        else:
            if missing := sends[0] - sum(map(length, contents)):
                parts.append(self._builder.full([missing], 0, like))
            started = functional_collectives.all_gather_into_tensor.default(
                aten.cat.default(parts), len(sends), self._group_name
            )
        inbox = _Inbox(collective, rank, functional_collectives.wait_tensor.default(started))
        self.token = aten.clone.default(inbox.flat(None))  # A view would keep the buffer alive.
        if collective.dtype.is_complex:
            self.token = aten.select.int(aten.view_as_real.default(self.token), 1, 0)
        elif not collective.dtype.is_floating_point:  # Gradients must pass along the chain too.
            self.token = aten.add.Tensor(token, aten.ne.Scalar(self.token, 0))
        return inbox


def _move(x: Any, device: torch.device) -> Any:
    """Copy to ``device`` only if needed."""
    return x if proxy_type(x).device == device else aten._to_copy.default(x, device=device)


def _as_received(x: Any) -> Any:
    """``x`` with the strides that it would have after a collective."""
    flat = aten.contiguous.default(aten.reshape.default(x, [proxy_type(x).numel]))
    return aten.reshape.default(flat, proxy_type(x).shape)


class _Inbox:
    """The receive buffer of a collective."""

    def __init__(self, collective: Collective, rank: int, buffer: fx.Proxy) -> None:
        self._collective = collective
        self._buffer = buffer
        self._offsets = dict(collective.received(rank))

    def holds(self, chunk: Fragment) -> bool:
        return chunk in self._offsets

    def flat(self, content: Content) -> Any:
        start = self._offsets[content]
        return aten.slice.Tensor(self._buffer, 0, start, start + length(content))

    def chunk(self, chunk: Fragment, transfer: Transfer) -> Any:
        if not transfer.is_channels_last:
            return aten.reshape.default(self.flat(chunk), extents(chunk.region))
        batch, channels, *pixels = extents(chunk.region)
        x = aten.reshape.default(self.flat(chunk), (batch, *pixels, channels))
        return aten.permute.default(x, [0, len(pixels) + 1, *range(1, len(pixels) + 1)])

    def stacked(self, operand: int, transfer: Transfer) -> Block | None:
        """View all gathered shards as one block, if they are equal slabs in order.

        That takes the same few nodes on any number of ranks.
        """
        shards, width = transfer.route.have, self._collective.counts[0][0]
        offsets = [self._offsets.get(Fragment(operand, *each)) for each in enumerate(shards)]
        start, shape = offsets[0], extents(shards[0])
        if self._collective.kind != "all_gather" or start is None or transfer.is_channels_last:
            return None
        dims = [dim for dim in range(len(shape)) if len({shard[dim] for shard in shards}) > 1]
        regular = offsets == [start + rank * width for rank in range(len(shards))]
        if not regular or len(dims) != 1 or any(extents(shard) != shape for shard in shards):
            return None
        (dim,) = dims
        joined = Indices.join(run for shard in shards for run in shard[dim].runs)
        if joined != joined.distinct:
            return None
        rows = aten.reshape.default(self._buffer, [len(shards), width])
        rows = aten.slice.Tensor(rows, 1, start, start + length(Fragment(operand, 0, shards[0])))
        slabs = aten.reshape.default(rows, [len(shards), *shape])
        order = [*range(1, dim + 1), 0, *range(dim + 1, len(shape) + 1)]
        region = along(shards[0], dim, joined)
        whole = aten.reshape.default(aten.permute.default(slabs, order), extents(region))
        return Block(whole, region)
