"""Nodes that one rank runs alone, as they belong to a tile that was shared out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import fx

from fxvae.geometry.layout import Layout
from fxvae.ir.plan import Buffer, Rewrite, leaves, map_leaves
from fxvae.ir.program import TensorType
from fxvae.partition.context import Op
from fxvae.partition.value import Need, Value


def run_on_owner(op: Op, owner: int) -> Any:
    def blank(type_: TensorType | None) -> Value | None:
        if type_ is None:
            return None
        value = Value(type_, Layout(type_.shape, op.draft.grid), owner=owner)
        value.held[value.placement, None] = Buffer.holding(value.placement, type_)
        return value

    def buffer(x: Any) -> Any:
        if not isinstance(x, Value):
            return x
        return x.tiles if x.owner == owner else op.fetch(x, x.layout.whole())

    results = map_leaves(blank, op.node.meta["type"])
    args, kwargs = map_leaves(buffer, op.given)
    op.draft.append(op.target, args, kwargs, map_leaves(buffer, results))
    op.note(Rewrite.SHARED_OUT, f"it belongs to a tile that rank {owner} computes alone")
    return results


def gather_tiles(op: Op, values: Mapping[fx.Node, Any]) -> None:
    """Give every rank what the owners have made for the rest of the program, in one fetch."""
    ends = (n for n in values if "owner" in n.meta and any("owner" not in u.meta for u in n.users))
    tiles: list[Value] = leaves([values[node] for node in ends], Value)
    op.draft.fetch(*(Need(tile, tile.layout.tiles) for tile in tiles))
    for tile in tiles:
        tile.owner = None
    op.note(Rewrite.SHARED_OUT, "the tiles come together here")
