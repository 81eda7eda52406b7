"""The plan and its two instructions: a local call, and a fetch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import fx

from fxvae.geometry.grid import Grid
from fxvae.geometry.indices import RankRegions, Shape, extents
from fxvae.geometry.layout import Layout
from fxvae.geometry.routing import Route
from fxvae.ir.collective import Collective
from fxvae.ir.program import Program, TensorType

#: From this many elements on, kernels that index with 32 bits go silently wrong.
SAFE_ELEMENTS = 2**31


class Rewrite(StrEnum):
    """What became of a node."""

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


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor that exists on every rank, with a shape of its own on each. It may be empty."""

    shapes: tuple[Shape, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def holding(regions: RankRegions, type_: TensorType | Buffer) -> Buffer:
        return Buffer(tuple(map(extents, regions)), type_.dtype, type_.device)

    def on(self, rank: int) -> TensorType:
        return TensorType(self.shapes[rank], self.dtype, self.device)

    def is_broadcast_along(self, dim: int) -> bool:
        """``dim`` counts from the end."""
        return all(len(shape) < -dim or shape[dim] == 1 for shape in self.shapes)


class OutputBuffer(Buffer):
    """A result in the making. No compiler gets what changes it, so that is done in place."""


def updates_output_buffer(node: fx.Node) -> bool:
    """Whether a node of a rank's graph makes or changes a canvas."""
    return any(isinstance(buffer, OutputBuffer) for buffer in node.meta.get("buffers", ()))


class PerRank:
    """An argument that differs between ranks."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = tuple(values)


@dataclass(frozen=True, eq=False)
class Call:
    """Each rank calls ``function``: an op, or a Python function made of ops.

    A rank whose results are all empty skips the call.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: A buffer, or a tuple with a buffer or None for each thing that the function returns.
    returns: Any
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]

    @staticmethod
    def of(
        function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], returns: Any
    ) -> Call:
        operands, results = leaves((args, kwargs), Buffer), leaves(returns, Buffer)
        return Call(function, args, kwargs, returns, tuple(operands), tuple(results))

    @property
    def viewed(self) -> Buffer | None:
        """The operand whose memory the result shares, if it does."""
        is_view = getattr(self.function, "is_view", False)
        return (
            self.operands[0] if is_view and self.operands[0].dtype == self.returns.dtype else None
        )

    def on(self, buffers: Mapping[Buffer, Buffer]) -> Call:
        """The same call, with others in place of some operands and results."""

        def swapped(argument: Any) -> Any:
            return buffers.get(argument, argument) if isinstance(argument, Buffer) else argument

        return Call.of(self.function, *map_leaves(swapped, (self.args, self.kwargs, self.returns)))

    def runs_on(self, rank: int) -> bool:
        return not self.results or any(0 not in result.shapes[rank] for result in self.results)

    def arguments(
        self, rank: int, lookup: Callable[[Buffer], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments on one rank, with ``lookup`` of each buffer."""

        def resolve(argument: Any) -> Any:
            if isinstance(argument, PerRank):
                return argument.values[rank]
            return lookup(argument) if isinstance(argument, Buffer) else argument

        return map_leaves(resolve, self.args), map_leaves(resolve, self.kwargs)


def trim(x: Any, bounds: Sequence[tuple[int, int, int]]) -> Any:
    """Slice each ``(dim, start, stop)``."""
    for dim, start, stop in bounds:
        x = torch.ops.aten.slice.Tensor(x, dim, start, stop)
    return x


trim.is_view = True  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class Transfer:
    """``result`` is ``route.want`` of the tensor that ``source`` holds as ``route.have``."""

    source: Buffer
    result: Buffer
    route: Route
    #: The value of indices outside the tensor.
    fill: float | None
    #: Buffers that already hold all that would come from other ranks, each with its regions.
    prefetched: tuple[tuple[Buffer, RankRegions], ...] = ()


@dataclass(frozen=True, eq=False)
class Fetch:
    """Transfers that share one collective, or need none."""

    transfers: tuple[Transfer, ...]
    collective: Collective | None
    #: For each rank, the bytes that another fetch's collective has brought for this one. That fetch
    #: has them with a minus.
    attributed_bytes: tuple[int, ...] = ()

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return tuple(b for t in self.transfers for b in (t.source, *(b for b, _ in t.prefetched)))

    @property
    def results(self) -> tuple[Buffer, ...]:
        return tuple(transfer.result for transfer in self.transfers)


Instruction = Call | Fetch


@dataclass(frozen=True)
class Step:
    """What replaces one node of the program, and why."""

    node: fx.Node
    #: One for each tensor that the node gives.
    layouts: tuple[Layout, ...]
    #: For each layout, the buffer with its tiles. None if the node did not make them itself.
    shards: tuple[Buffer | None, ...]
    rewrite: Rewrite
    reason: str
    instructions: tuple[Instruction, ...]

    @property
    def collectives(self) -> list[Collective]:
        return [i.collective for i in self.instructions if isinstance(i, Fetch) and i.collective]


@dataclass(frozen=True)
class Plan:
    """The work of all ranks. Every rank derives the same plan, and emits its own part of it."""

    program: Program
    grid: Grid
    #: The buffers of the program's inputs and constants, which every rank holds whole.
    given: dict[fx.Node, Buffer]
    steps: tuple[Step, ...]
    outputs: tuple[Buffer, ...]
    #: For each output, the region of it that each rank returns.
    destinations: tuple[RankRegions, ...]

    @property
    def instructions(self) -> Iterator[Instruction]:
        return (instruction for step in self.steps for instruction in step.instructions)

    @property
    def collectives(self) -> list[Collective]:
        return [collective for step in self.steps for collective in step.collectives]

    def rewritten(self, instructions: Iterable[Iterable[Instruction]]) -> Plan:
        """This plan with other instructions for each step."""
        pairs = zip(self.steps, instructions, strict=True)
        return replace(self, steps=tuple(replace(s, instructions=tuple(i)) for s, i in pairs))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply ``function`` inside plain lists, tuples and dicts; named tuples are leaves."""
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if type(tree) is tuple:
        return tuple(map_leaves(function, item) for item in tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any, kind: type[Any]) -> list[Any]:
    """The leaves of ``tree`` of one kind, in order."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return [leaf for leaf in found if isinstance(leaf, kind)]
