"""A tensor of the program while it is planned.

A deferred value is not computed until some region of it is fetched. So a pad and the halo exchange
after it become one fetch from the unpadded tensor, and the halo of ``cat(cache, x)`` is that of
``x`` beside what an earlier frame has fetched.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from fxvae.geometry.indices import RankRegions, Region, Shape
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer
from fxvae.ir.types import TensorType


@dataclass(frozen=True)
class Reindexed:
    """Only other indices into ``source``: a pad, a slice, a flip."""

    source: Value
    indices: Region
    fill: float | None = None


@dataclass(frozen=True)
class Filled:
    """One value everywhere."""

    fill: float


@dataclass(frozen=True)
class Joined:
    """``parts``, one after another along ``dim``."""

    parts: tuple[Value, ...]
    dim: int


@dataclass(frozen=True)
class Squeezed:
    """``source`` with more or fewer dims of size 1."""

    source: Value


@dataclass(eq=False)
class Value:
    type: TensorType
    layout: Layout
    lazy: Reindexed | Filled | Joined | Squeezed | None = None
    #: The buffers that hold regions of it so far, by placement and fill.
    materialized: dict[tuple[RankRegions, float | None], Buffer] = field(default_factory=dict)
    #: Like ``held``, for buffers that are slices of larger ones.
    views: dict[tuple[RankRegions, float | None], Buffer] = field(default_factory=dict)
    #: The one rank that computes it, if it belongs to a tile that was shared out.
    owner: int | None = None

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
        """The buffer with each rank's own tile, if there is one."""
        return self.materialized.get((self.regions, None))

    @property
    def gathered(self) -> Buffer | None:
        """The buffer that holds all of it on every rank, if there is one."""
        return self.materialized.get((self.layout.replicated().shards, None))


class RegionRequest(NamedTuple):
    """The region of ``value`` that each rank needs, with ``fill`` outside the tensor."""

    value: Value
    regions: RankRegions
    fill: float | None = None
