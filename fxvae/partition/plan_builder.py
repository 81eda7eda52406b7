"""Collects the instructions of a plan as rules ask for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import fx

from fxvae.geometry.grid import Grid, even_cuts
from fxvae.geometry.indices import RankRegions
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.geometry.routing import route
from fxvae.ir.collective import build_collective
from fxvae.ir.instructions import Buffer, Call, Fetch, Instruction, Transfer
from fxvae.ir.plan import Payload
from fxvae.options import Options
from fxvae.partition.redistribute import FetchBatch
from fxvae.partition.value import RegionRequest

#: Whether a node may overlap its halo exchange, given what the collective before it carried.
OverlapPolicy = Callable[[fx.Node, Payload], bool]
#: The results of a call: a buffer, or a tuple with a buffer or None for each.
Buffers = TypeVar("Buffers", bound=Buffer | tuple[Buffer | None, ...])


class PlanBuilder:
    """Holds the instructions of the current step, and the state that is kept between steps."""

    def __init__(self, grid: Grid, options: Options, may_overlap: OverlapPolicy) -> None:
        self.grid = grid
        #: The top rows of the grid, which do the work. Ranks in other rows get empty shards.
        self.working = grid.first(options.working_ranks(grid.size))
        self.options = options
        self.may_overlap = may_overlap
        #: What the latest collective carried.
        self.last_payload = Payload.SHARDS
        self._instructions: list[Instruction] = []
        self._earlier: dict[tuple[int, int], DimSharding] = {}

    def take_instructions(self) -> tuple[Instruction, ...]:
        """Return the instructions added since the last call, and start a new step."""
        taken, self._instructions = tuple(self._instructions), []
        return taken

    def remember(self, layout: Layout) -> None:
        """Record the shardings of a result for :meth:`earlier_sharding`."""
        for axis, sharding in enumerate(layout.shardings):
            if sharding:
                self._earlier[axis, layout.shape[sharding.dim]] = sharding

    def earlier_sharding(self, axis: int, dim: int, size: int) -> DimSharding | None:
        """Shard ``dim`` like the latest dim of this size, so that skip connections line up."""
        earlier = self._earlier.get((axis, size))
        return DimSharding(dim, earlier.cuts, earlier.phase) if earlier else None

    def even_sharding(self, axis: int, dim: int, size: int) -> DimSharding | None:
        """Shard ``dim`` evenly along a grid axis. Return None if either has length 1."""
        if size <= 1 or self.grid[axis] == 1:
            return None
        return DimSharding(dim, even_cuts(size, self.grid[axis], self.working[axis]))

    def call(self, function: Any, *args: object, returns: Buffers, **kwargs: object) -> Buffers:
        """Have each rank call ``function``. The buffers of its results are handed back."""
        return self.append(function, args, kwargs, returns)

    def append(self, function: Any, args: Any, kwargs: dict[str, Any], returns: Buffers) -> Buffers:
        """Like :meth:`call`, for an op whose keywords may have any name."""
        self._instructions.append(Call.of(function, args, kwargs, returns))
        return returns

    def fetch(self, *requests: RegionRequest) -> list[Buffer]:
        """Serve requests from local data, other ranks and padding, in one collective per dtype."""
        batch = FetchBatch(self.fetch)
        buffers = list(map(batch.serve, requests))
        self._exchange(batch.transfers)
        self._instructions += batch.calls
        batch.commit()
        return buffers

    def move(self, buffers: Sequence[Buffer], have: RankRegions, want: RankRegions) -> list[Buffer]:
        """Like :meth:`fetch`, for intermediate results that no layout describes."""
        transfers = [Transfer(x, Buffer.holding(want, x), route(have, want), None) for x in buffers]
        self._exchange(transfers)
        return [transfer.result for transfer in transfers]

    def _exchange(self, transfers: Sequence[Transfer]) -> None:
        self._instructions += (Fetch((t,), None) for t in transfers if t.route.is_local)
        remote = [t for t in transfers if not t.route.is_local]
        for dtype in dict.fromkeys(transfer.source.dtype for transfer in remote):
            together = tuple(t for t in remote if t.source.dtype == dtype)
            routes = tuple(transfer.route for transfer in together)
            collective = build_collective(routes, dtype, self.options.exchange == "all_gather")
            self._instructions.append(Fetch(together, collective))
