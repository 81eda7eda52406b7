"""A plan in the making."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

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


class PlanBuilder:
    """Collects the instructions that rules ask for."""

    def __init__(self, grid: Grid, options: Options, may_overlap: OverlapPolicy) -> None:
        self.grid = grid
        #: The first rows of the grid. The ranks in any others get empty tiles.
        self.working = grid.first(options.working_ranks(grid.size))
        self.options = options
        self.may_overlap = may_overlap
        #: What the latest collective carried.
        self.last_payload = Payload.SHARDS
        self._instructions: list[Instruction] = []
        self._earlier: dict[tuple[int, int], DimSharding] = {}

    def take_instructions(self) -> tuple[Instruction, ...]:
        taken, self._instructions = tuple(self._instructions), []
        return taken

    def remember(self, layout: Layout) -> None:
        for axis, sharding in enumerate(layout.shardings):
            if sharding:
                self._earlier[axis, layout.shape[sharding.dim]] = sharding

    def earlier_sharding(self, axis: int, dim: int, size: int) -> DimSharding | None:
        """Cut ``dim`` as the last dim of its size was cut, so that skip connections line up."""
        earlier = self._earlier.get((axis, size))
        return earlier and DimSharding(dim, earlier.cuts, earlier.phase)

    def even_sharding(self, axis: int, dim: int, size: int) -> DimSharding | None:
        """None if there is nothing to cut."""
        if size <= 1 or self.grid[axis] == 1:
            return None
        return DimSharding(dim, even_cuts(size, self.grid[axis], self.working[axis]))

    def call(self, function: Callable[..., Any], *args: Any, returns: Any, **kwargs: Any) -> Any:
        """Have each rank call ``function``. Returns ``returns``: the buffers of its results."""
        self.append(function, args, kwargs, returns)
        return returns

    def append(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], returns: Any
    ) -> None:
        self._instructions.append(Call.of(function, args, kwargs, returns))

    def fetch(self, *requests: RegionRequest) -> list[Buffer]:
        """Serve each need from own data, other ranks and padding, in one collective per dtype."""
        order = FetchBatch(self.fetch)
        buffers = list(map(order.serve, requests))
        self.exchange(order.transfers)
        self._instructions += order.calls
        order.close()
        return buffers

    def move(self, buffers: Sequence[Buffer], have: RankRegions, want: RankRegions) -> list[Buffer]:
        """Like :meth:`fetch`, for intermediate results that no layout describes."""
        way = route(have, want)
        transfers = [Transfer(each, Buffer.holding(want, each), way, None) for each in buffers]
        self.exchange(transfers)
        return [transfer.result for transfer in transfers]

    def exchange(self, transfers: Sequence[Transfer]) -> None:
        self._instructions += (Fetch((t,), None) for t in transfers if t.route.is_local)
        remote = [t for t in transfers if not t.route.is_local]
        for dtype in dict.fromkeys(transfer.source.dtype for transfer in remote):
            together = tuple(t for t in remote if t.source.dtype == dtype)
            routes = tuple(transfer.route for transfer in together)
            collective = build_collective(routes, dtype, self.options.exchange == "all_gather")
            self._instructions.append(Fetch(together, collective))
