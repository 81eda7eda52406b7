"""The rule for local attention: queries stay on their rank, and the keys they see are a halo."""

from __future__ import annotations

from functools import reduce

from fxvae.geometry.indices import Region, everything, volume
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import PerRank
from fxvae.ir.local_attention import LOCAL_ATTENTION, reach_by_dim
from fxvae.ir.plan import Rewrite
from fxvae.partition.context import RuleContext, require_unsharded
from fxvae.partition.registry import rule
from fxvae.partition.strategies.aligned import Operand
from fxvae.partition.value import RegionRequest, RuleResult, Value


@rule(LOCAL_ATTENTION)
def local_attention(op: RuleContext) -> RuleResult:
    query, key, value = op["query"], op["key"], op["value"]
    reach, heads, channels = reach_by_dim(op["reach"]), query.ndim - 2, query.ndim - 1
    require_unsharded(query, [channels], "sums")
    if key.shape[heads] != query.shape[heads]:
        require_unsharded(query, [heads], "shares keys")
    dims = [*range(heads), heads if key.shape[heads] == query.shape[heads] else None, None]
    layout = reduce(Layout.filled_from, (Operand(x, dims).layout_in(op.shape) for x in op.operands))

    def seen(x: Value, shard: Region) -> Region:
        return tuple(
            reach[dim].sources(own) if dim in reach else all_ if dims[dim] is None else own
            for dim, (own, all_) in enumerate(zip(shard, everything(x.shape), strict=True))
        )

    halos = (RegionRequest(x, tuple(seen(x, own) for own in layout.shards)) for x in (key, value))
    queries, keys, values = op.builder.fetch(Operand(query, dims).under(layout), *halos)
    parts = PerRank(
        [str(each.part(shard[dim])) for dim, each in reach.items()] if volume(shard) else []
        for shard in layout.shards
    )
    if sharded := [dim for dim in layout.sharded_dims if dim in reach]:
        if all(reach[dim].sees_all(key.shape[dim]) for dim in sharded):
            op.note(Rewrite.GATHER_KV, "each query reads the keys and values of all ranks")
        else:
            widths = (max(map(len, reach[dim].blocks.values())) for dim in sharded)
            op.note(Rewrite.HALO, f"each query sees up to {'×'.join(map(str, widths))} keys")
    return op.run(layout, query=queries, key=keys, value=values, reach=parts)
