"""Plans the nodes of a tile, which its owner runs alone, and the gather of the finished tiles."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Rewrite
from fxvae.partition.context import RuleContext
from fxvae.partition.value import RegionRequest, RuleResult, Value, map_values
from fxvae.support.trees import leaves


def run_on_owner(op: RuleContext, owner: int) -> RuleResult:
    """Run the op on one rank. On all others its results are empty, so they skip the call."""

    def buffer(x: Value) -> Buffer | None:
        return x.shards if x.owner == owner else op.fetch(x, x.layout.replicated())

    results = op.new_results(owner=owner)
    op.builder.append(op.target, *map_values(buffer, (*op.given, results)))
    op.note(Rewrite.TILE_PARALLEL, f"it belongs to a tile that rank {owner} computes alone")
    return results


def gather_tiles(op: RuleContext, values: Mapping[fx.Node, RuleResult]) -> None:
    """Replicate all results of tiles that the rest of the program reads, in one fetch."""
    ends = (node for node in values if _is_owned(node) and not all(map(_is_owned, node.users)))
    tiles: list[Value] = leaves([values[node] for node in ends], Value)
    op.builder.fetch(*(RegionRequest(tile, tile.layout.shards) for tile in tiles))
    for tile in tiles:
        tile.owner = None
    op.note(Rewrite.TILE_PARALLEL, "the tiles are gathered here")


def _is_owned(node: fx.Node) -> bool:
    return info_of(node).owner is not None
