"""Chooses what each rank holds of a result that stays sharded for a later graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fxvae.geometry.indices import Indices, RankRegions, along
from fxvae.geometry.layout import DimSharding, Layout, ShardSpec
from fxvae.ir.program import Program
from fxvae.partition.input_layouts import InputSharding
from fxvae.partition.value import Filled, Joined, Reindexed, Squeezed, Value

#: A region that exceeds a shard by more indices than this along a dim is no halo.
_WIDEST_HALOS = 8


def shard_spec_for(
    program: Program, index: int, value: Value, input_sharding: InputSharding
) -> ShardSpec | None:
    """Return how the output at ``index`` stays sharded. None if every rank gets all of it."""
    layout = _layout(program, index, value, input_sharding)
    if layout.is_replicated or value.owner is not None:
        is_mutated = index < len(program.mutated)
        return ShardSpec(layout, layout.shards) if is_mutated else None
    return ShardSpec(layout, _with_halo(value) if layout == value.layout else layout.shards)


def _layout(program: Program, index: int, value: Value, input_sharding: InputSharding) -> Layout:
    """Choose an output's layout. State keeps its cuts, so that the next call has the same plan."""
    if index < len(program.mutated):
        return program.sharded_inputs[program.mutated[index]].layout
    if isinstance(value.lazy, Filled) and value.ndim >= 4 and input_sharding.activations:
        return input_sharding.layout(value.type)  # A workspace, or a cache that starts as zeros.
    layouts = (spec.layout for spec in program.sharded_inputs.values())
    alike = [layout for layout in layouts if layout.shape == value.shape]
    is_free = not alike or value.layout in alike or value.layout.is_replicated
    return value.layout if is_free else alike[0]


def _with_halo(value: Value) -> RankRegions:
    """Return the shards with the halo that the ranks already have, as of a frame in a cache."""
    for source in _sources(value):
        if list(map(_cuts, source.layout.shardings)) == list(map(_cuts, value.layout.shardings)):
            for regions, _ in reversed(source.materialized | source.views):
                if wider := _widened(value.layout, source.layout, regions):
                    return wider
    return value.layout.shards


def _cuts(sharding: DimSharding | None) -> DimSharding | None:
    return sharding and replace(sharding, dim=0)


def _sources(value: Value) -> Iterator[Value]:
    """Yield a value, and those that it is lazily made of."""
    yield value
    match value.lazy:
        case Reindexed(source) | Squeezed(source):
            yield from _sources(source)
        case Joined(parts):
            yield from _sources(parts[-1])


def _widened(layout: Layout, theirs: Layout, fetched: RankRegions) -> RankRegions | None:
    """Give the shards of ``layout`` the halos that ``fetched`` has around those of ``theirs``."""
    regions = list(layout.shards)
    for own, other in zip(layout.shardings, theirs.shardings, strict=True):
        if not (own and other):
            continue
        if not layout.is_plain(own.dim):
            return None
        for rank, region in enumerate(regions):
            shard = region[own.dim]
            wide = fetched[rank][other.dim] & Indices.span(0, layout.shape[own.dim])
            if shard - wide or len(wide) > len(shard) + _WIDEST_HALOS or len(wide.runs) > 1:
                return None
            regions[rank] = along(region, own.dim, wide)
    is_wider = len(set(regions)) == len(set(layout.shards)) and tuple(regions) != layout.shards
    return tuple(regions) if is_wider else None
