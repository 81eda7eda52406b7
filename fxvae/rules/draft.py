"""A plan in the making: the program's tensors as values, and the fetch that serves any region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxvae.geometry.grid import Grid
from fxvae.geometry.indices import Placement, Region, Shape
from fxvae.geometry.layout import Layout, Split
from fxvae.geometry.routing import route
from fxvae.options import Options
from fxvae.plan.collective import carry
from fxvae.plan.steps import Buffer, Call, Fetch, Instruction, PerRank, Transfer, leaves
from fxvae.program import TensorType


@dataclass(frozen=True)
class Reindexed:
    """A tensor that is only other indices into ``source``: a pad, a slice, a flip."""

    source: Value
    indices: Region
    fill: float | None = None


@dataclass(frozen=True)
class Filled:
    """A tensor with one value everywhere."""

    fill: float


@dataclass(eq=False)
class Value:
    """A tensor of the program.

    A deferred value is not computed until some region of it is fetched. So a pad and the halo
    exchange after it become one fetch from the unpadded tensor.
    """

    type: TensorType
    layout: Layout
    deferred: Reindexed | Filled | None = None
    #: The buffers that hold regions of it so far, by placement and fill.
    held: dict[tuple[Placement, float | None], Buffer] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def gathered(self) -> Buffer | None:
        """The buffer that holds all of it on every rank, if there is one."""
        return self.held.get((self.layout.whole().tiles, None))


class Need(NamedTuple):
    """The region of ``value`` that each rank needs, with ``fill`` outside the tensor."""

    value: Value
    regions: Placement
    fill: float | None = None


class Draft:
    """Collects the instructions that rules ask for."""

    def __init__(self, grid: Grid, options: Options) -> None:
        self.grid = grid
        self.options = options
        self._instructions: list[Instruction] = []
        self._earlier: dict[tuple[int, int], Split] = {}

    def take_instructions(self) -> tuple[Instruction, ...]:
        taken, self._instructions = tuple(self._instructions), []
        return taken

    def remember(self, layout: Layout) -> None:
        for axis, split in enumerate(layout.splits):
            if split:
                self._earlier[axis, layout.shape[split.dim]] = split

    def earlier_split(self, axis: int, dim: int, size: int) -> Split | None:
        """Cut ``dim`` as the last dim of its size was cut, so that skip connections line up."""
        earlier = self._earlier.get((axis, size))
        return earlier and Split(dim, earlier.cuts, earlier.phase)

    def call(self, function: Callable[..., Any], *args: Any, returns: Any, **kwargs: Any) -> Any:
        """Have each rank call ``function``. Returns ``returns``: the buffers of its results."""
        self.append(function, args, kwargs, returns)
        return returns

    def append(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], returns: Any
    ) -> None:
        operands, results = leaves((args, kwargs), Buffer), leaves(returns, Buffer)
        self._instructions.append(Call(function, args, kwargs, returns, (*operands,), (*results,)))

    def fetch(self, *needs: Need) -> list[Buffer]:
        """Serve each need from own data, other ranks and padding, in one collective per dtype."""
        pending: dict[Need, Transfer] = {}
        buffers = [self._serve(need, pending) for need in needs]
        self._exchange(list(pending.values()))
        for (value, regions, fill), transfer in pending.items():
            value.held[regions, fill] = transfer.result
        return buffers

    def move(self, buffers: Sequence[Buffer], have: Placement, want: Placement) -> list[Buffer]:
        """Like :meth:`fetch`, for intermediate results that no layout describes."""
        way = route(have, want)
        transfers = [Transfer(each, Buffer.holding(want, each), way, None) for each in buffers]
        self._exchange(transfers)
        return [transfer.result for transfer in transfers]

    def _serve(self, need: Need, pending: dict[Need, Transfer]) -> Buffer:
        value, regions, fill = need
        if fill is not None and all(_is_inside(region, value.shape) for region in regions):
            fill = None
        if (regions, fill) in value.held:
            return value.held[regions, fill]

        deferred = value.deferred
        if deferred and (fill is None or deferred.fill in (None, fill)):
            if isinstance(deferred, Reindexed):
                fill = deferred.fill if fill is None else fill
                sources = tuple(_through(deferred.indices, region) for region in regions)
                return self._serve(Need(deferred.source, sources, fill), pending)
            result = Buffer.holding(regions, value.type)
            shapes = PerRank(map(list, result.shapes))
            where = {"dtype": result.dtype, "device": result.device}
            self.append(torch.ops.aten.full.default, (shapes, deferred.fill), where, result)
            return result

        need = Need(value, regions, fill)
        if need not in pending:
            have = (value.layout.whole() if value.gathered else value.layout).tiles
            (source,) = self.fetch(Need(value, have))
            result = Buffer.holding(regions, value.type)
            pending[need] = Transfer(source, result, route(have, regions), fill)
        return pending[need].result

    def _exchange(self, transfers: list[Transfer]) -> None:
        for dtype in dict.fromkeys(transfer.source.dtype for transfer in transfers):
            together = tuple(t for t in transfers if t.source.dtype == dtype)
            routes = tuple(transfer.route for transfer in together)
            collective = carry(routes, dtype, self.options.exchange == "all_gather")
            self._instructions.append(Fetch(together, collective))


def _is_inside(region: Region, shape: Shape) -> bool:
    return all(indices.within(size) for indices, size in zip(region, shape, strict=True))


def _through(indices: Region, region: Region) -> Region:
    return tuple(mapping.at(wanted) for mapping, wanted in zip(indices, region, strict=True))
