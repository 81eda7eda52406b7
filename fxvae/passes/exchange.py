"""One rank's side of a fetch: pack, one collective, unpack, and assemble."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from fxvae._torch import functional_collectives
from fxvae.geometry.indices import Indices, Region, extents, locate, volume
from fxvae.passes.writer import Writer
from fxvae.plan.collective import TOKEN, Collective, Content, Parcel, length
from fxvae.plan.steps import Buffer, Fetch

aten = torch.ops.aten

#: With more segments than this, one gather by index beats a concatenation of slices.
_MOST_SEGMENTS = 16

#: A tensor, and the region of the global tensor that it holds.
Block = tuple[fx.Proxy, Region]


class Exchanger:
    """Writes the fetches of one rank, in order."""

    def __init__(self, writer: Writer, rank: int, group_name: str) -> None:
        self._writer = writer
        self._rank = rank
        self._group_name = group_name
        #: Part of the last collective's result, for the next one to send.
        self.token: fx.Proxy | None = None

    def fetch(self, fetch: Fetch, sources: Sequence[fx.Proxy]) -> list[fx.Proxy]:
        """The result of each transfer, from the tile of each."""
        rank = self._rank
        tiles = [(x, t.route.have[rank]) for x, t in zip(sources, fetch.transfers, strict=True)]
        received = {}
        if fetch.collective:
            received = self._communicate(fetch.collective, tiles, fetch.transfers[0].source)
        results = []
        for operand, (transfer, tile) in enumerate(zip(fetch.transfers, tiles, strict=True)):
            blocks = [
                (self._take(tile, region, transfer.source), region)
                if source == rank
                else (received[Parcel(operand, source, region)], region)
                for source, _, region in transfer.route.arriving(rank)
            ]
            wanted = transfer.route.want[rank]
            results.append(self._assemble(blocks, wanted, transfer.result, transfer.fill))
        return results

    def full(self, shape: Sequence[int], fill: float | None, like: Buffer) -> fx.Proxy:
        where = {"dtype": like.dtype, "device": like.device}
        return self._writer.call(aten.full.default, list(shape), fill or 0, **where)

    def _communicate(
        self, collective: Collective, tiles: Sequence[Block], like: Buffer
    ) -> dict[Content, fx.Proxy]:
        rank = self._rank
        token = self.full([TOKEN], 0, like) if self.token is None else self.token

        def flat(content: Content) -> Any:
            if content is None:
                return aten.to.dtype(token, collective.dtype)
            part = self._take(tiles[content.operand], content.region, like)
            return aten.reshape.default(part, [length(content)])

        contents = collective.sent(rank)
        parts = list(map(flat, contents))
        sends, receives = collective.send_counts(rank), collective.receive_counts(rank)
        if collective.kind == "all_to_all":
            start, how = functional_collectives.all_to_all_single, (receives, sends)
        else:
            start, how = functional_collectives.all_gather_into_tensor, (len(sends),)  # type: ignore[assignment]
            if missing := sends[0] - sum(map(length, contents)):
                parts.append(self.full([missing], 0, like))
        started = start.default(aten.cat.default(parts), *how, self._group_name)
        buffer = functional_collectives.wait_tensor.default(started)

        received = {}
        for content, offset in collective.received(rank):
            part = aten.slice.Tensor(buffer, 0, offset, offset + length(content))
            received[content] = content and aten.reshape.default(part, extents(content.region))
            if content is None:
                self.token = aten.clone.default(part)  # A view would keep the buffer alive.
        return received

    def _take(self, block: Block, wanted: Region, like: Buffer) -> fx.Proxy:
        return self._assemble([block], wanted, like, None)

    def _assemble(
        self, blocks: Sequence[Block], wanted: Region, like: Buffer, fill: float | None
    ) -> fx.Proxy:
        """Build ``wanted`` from blocks that form a grid, one dim at a time."""
        if not blocks or not volume(wanted):
            return self.full(extents(wanted), fill, like)
        for dim in reversed(range(len(wanted))):
            rows: dict[Region, list[Block]] = {}
            for block in blocks:
                rows.setdefault(block[1][:dim], []).append(block)
            blocks = [
                (self._weave(row, dim, wanted[dim], like, fill), (*outer, *wanted[dim:]))
                for outer, row in rows.items()
            ]
        return blocks[0][0]

    def _weave(
        self, row: Sequence[Block], dim: int, wanted: Indices, like: Buffer, fill: float | None
    ) -> fx.Proxy:
        """Build ``wanted`` along ``dim`` from blocks that differ only there."""
        tensors, held = [x for x, _ in row], [region[dim] for _, region in row]
        if held == [wanted]:
            return tensors[0]
        shape = extents(row[0][1])

        def padding(count: int) -> fx.Proxy:
            return self.full((*shape[:dim], count, *shape[dim + 1 :]), fill, like)

        def join(parts: list[Any]) -> Any:
            return parts[0] if len(parts) == 1 else aten.cat.default(parts, dim)

        segments = locate(wanted, held)
        if len(segments) <= max(_MOST_SEGMENTS, len(row) + 2):
            parts = [
                padding(len(at))
                if block is None
                else tensors[block]
                if len(at) == len(held[block])
                else aten.slice.Tensor(tensors[block], dim, at.start, at.stop)
                for block, at in segments
            ]
            return join(parts)  # type: ignore[no-any-return]

        starts = list(accumulate(map(len, held), initial=0))
        index = torch.cat(
            [
                torch.full([len(at)], starts[-1], device="cpu")
                if block is None
                else torch.arange(starts[block] + at.start, starts[block] + at.stop, device="cpu")
                for block, at in segments
            ]
        )
        if any(block is None for block, _ in segments):
            tensors.append(padding(1))
        return aten.index_select.default(join(tensors), dim, index)  # type: ignore[no-any-return]
