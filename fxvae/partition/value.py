"""The planner's record of one tensor: its layout, and the buffers that hold parts of it.

A value may be *lazy*: it is not computed until some region of it is fetched. So a pad and the halo
exchange after it become one fetch from the unpadded tensor. Likewise, the halo of ``cat(cache, x)``
is the halo of ``x`` next to what an earlier frame has already fetched.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fxvae.geometry.indices import RankRegions, Region, Shape
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer
from fxvae.ir.types import TensorType
from fxvae.support.trees import map_leaves


@dataclass(frozen=True)
class Reindexed:
    """A lazy value that is ``source`` at other indices, such as a pad, a slice or a flip."""

    source: Value
    indices: Region
    fill: float | None = None


@dataclass(frozen=True)
class Filled:
    """A lazy value that has the same number everywhere."""

    fill: float


@dataclass(frozen=True)
class Joined:
    """A lazy value that concatenates ``parts`` along ``dim``."""

    parts: tuple[Value, ...]
    dim: int


@dataclass(frozen=True)
class Squeezed:
    """A lazy value that is ``source`` with dims of size 1 added or removed."""

    source: Value


@dataclass(eq=False)
class Value:
    """A tensor of the program while it is being planned. Rules take and return these."""

    type: TensorType
    layout: Layout
    lazy: Reindexed | Filled | Joined | Squeezed | None = None
    #: The buffers that hold parts of it so far, keyed by each rank's region and the padding value.
    materialized: dict[tuple[RankRegions, float | None], Buffer] = field(default_factory=dict)
    #: Like ``materialized``, for buffers that are slices of larger ones.
    views: dict[tuple[RankRegions, float | None], Buffer] = field(default_factory=dict)
    #: Under tile parallelism, the one rank that computes it.
    owner: int | None = None
    #: For an input that arrives sharded, the regions of the buffer that it comes in.
    arrival: RankRegions | None = None

    @staticmethod
    def of(layout: Layout, shards: Buffer) -> Value:
        """Return the value whose shards under ``layout`` are already in a buffer."""
        type_ = TensorType(layout.shape, shards.dtype, shards.device)
        return Value(type_, layout, materialized={(layout.shards, None): shards})

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def regions(self) -> RankRegions:
        """The region that each rank computes."""
        return self.layout.shards if self.owner is None else self.layout.only_on(self.owner)

    @property
    def shards(self) -> Buffer | None:
        """The buffer that holds each rank's own shard, if there is one yet."""
        return self.materialized.get((self.regions, None))

    @property
    def gathered(self) -> Buffer | None:
        """The buffer that holds the entire tensor on every rank, if there is one yet."""
        return self.materialized.get((self.layout.replicated().shards, None))


#: What a rule returns: a value for each result of its op. A result that nothing reads may be None.
RuleResult = Value | tuple[Value | None, ...]


def map_values(function: Callable[[Value], object], tree: Any) -> Any:
    """Apply ``function`` to each value inside nested arguments, and leave the rest as it is."""
    return map_leaves(function, tree, Value)


class RegionRequest(NamedTuple):
    """Asks for one region of ``value`` on each rank, with ``fill`` outside the tensor."""

    value: Value
    regions: RankRegions
    fill: float | None = None
