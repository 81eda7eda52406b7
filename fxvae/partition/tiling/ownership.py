"""Nodes that one rank runs alone, as they belong to a tile that was shared out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import fx

from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Rewrite
from fxvae.ir.types import TensorType
from fxvae.partition.context import RuleContext
from fxvae.partition.value import RegionRequest, Value
from fxvae.support.trees import leaves, map_leaves


def run_on_owner(op: RuleContext, owner: int) -> Any:
    def blank(type_: TensorType | None) -> Value | None:
        if type_ is None:
            return None
        value = Value(type_, Layout(type_.shape, op.builder.grid), owner=owner)
        value.materialized[value.regions, None] = Buffer.holding(value.regions, type_)
        return value

    def buffer(x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        return x.shards if x.owner == owner else op.fetch(x, x.layout.replicated())

    results = map_leaves(blank, info_of(op.node).type)
    args, kwargs = map_leaves(buffer, op.given)
    op.builder.append(op.target, args, kwargs, map_leaves(buffer, results))
    op.note(Rewrite.TILE_PARALLEL, f"it belongs to a tile that rank {owner} computes alone")
    return results


def gather_tiles(op: RuleContext, values: Mapping[fx.Node, Any]) -> None:
    """Give every rank what the owners have made for the rest of the program, in one fetch."""
    ends = (node for node in values if _is_owned(node) and not all(map(_is_owned, node.users)))
    tiles: list[Value] = leaves([values[node] for node in ends], Value)
    op.builder.fetch(*(RegionRequest(tile, tile.layout.shards) for tile in tiles))
    for tile in tiles:
        tile.owner = None
    op.note(Rewrite.TILE_PARALLEL, "the tiles come together here")


def _is_owned(node: fx.Node) -> bool:
    return info_of(node).owner is not None
