"""The plan: for each node of a program, what all ranks compute and exchange."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from functools import cached_property

from torch import fx

from fxvae.geometry.grid import Grid
from fxvae.geometry.indices import RankRegions
from fxvae.geometry.layout import Layout, ShardSpec
from fxvae.ir.collective import Collective
from fxvae.ir.instructions import Buffer, Instruction
from fxvae.ir.program import Program

#: From this many elements on, kernels that index with 32 bits go silently wrong.
SAFE_ELEMENTS = 2**31


class Rewrite(StrEnum):
    """How a node was partitioned. The values appear in reports, and must not change."""

    REPLICATED = "whole"
    SHARDED = "tiled"
    HALO = "halo exchange"
    PAD = "boundary pad"
    SLICE_AND_TRIM = "slice-and-trim"
    GATHER_KV = "all-gather KV"
    CHANNEL_SPLIT = "channel-split all-to-all"
    STATISTICS = "statistics"
    RESHARD = "recut"
    TILE_PARALLEL = "shared-out tile"
    FALLBACK = "fallback"
    OUTPUT = "output"


class Payload(Enum):
    """What the collectives of a step carry. Passes read this, and reports read the rewrite."""

    #: A few rows from the edges of neighbouring shards.
    HALO = auto()
    #: Partial sums or moments.
    STATISTICS = auto()
    #: Any amount of data, up to whole shards.
    SHARDS = auto()


@dataclass(frozen=True)
class Step:
    """The instructions that replace one node of the program, and the reason for them."""

    node: fx.Node
    #: The layout of each of the node's results.
    layouts: tuple[Layout, ...]
    #: For each layout, the buffer with its shards. None if they are only made when read.
    shards: tuple[Buffer | None, ...]
    rewrite: Rewrite
    reason: str
    instructions: tuple[Instruction, ...]
    payload: Payload = Payload.SHARDS

    @property
    def collectives(self) -> list[Collective]:
        return [i.collective for i in self.instructions if i.collective]


@dataclass(frozen=True)
class Plan:
    """The work of all ranks. Every rank derives the same plan, and emits its own part of it."""

    program: Program
    grid: Grid
    #: The buffers of the program's inputs and constants.
    given: dict[fx.Node, Buffer]
    steps: tuple[Step, ...]
    outputs: tuple[Buffer, ...]
    #: For each output, the region of it that each rank returns.
    destinations: tuple[RankRegions, ...]
    #: The outputs that stay sharded, by position.
    shard_specs: Mapping[int, ShardSpec]

    @property
    def instructions(self) -> Iterator[Instruction]:
        return (instruction for step in self.steps for instruction in step.instructions)

    @property
    def collectives(self) -> list[Collective]:
        return [collective for step in self.steps for collective in step.collectives]

    @cached_property
    def sharded_nodes(self) -> frozenset[fx.Node]:
        """The nodes whose results stay sharded after the graph."""
        outputs = self.program.outputs
        return frozenset(outputs[place] for place in self.shard_specs)

    def rewritten(self, instructions: Iterable[Iterable[Instruction]]) -> Plan:
        """A copy of this plan, given the new instructions of each step."""
        pairs = zip(self.steps, instructions, strict=True)
        return replace(self, steps=tuple(replace(s, instructions=tuple(i)) for s, i in pairs))
