"""Handles an op that no rule can shard: gather its operands, run it, and shard the results."""

from __future__ import annotations

from fxvae.errors import UnsupportedOpError
from fxvae.geometry.layout import Layout
from fxvae.ir.plan import Rewrite
from fxvae.ir.provenance import describe
from fxvae.partition.context import RuleContext
from fxvae.partition.value import RuleResult, Value
from fxvae.support.trees import leaves
from fxvae.support.units import in_bytes


def gather_and_run(op: RuleContext, why: str) -> RuleResult:
    """Run the op replicated on every rank, and shard its results as its operands were."""
    sharded = [value for value in op.operands if not value.layout.is_replicated]
    cost = in_bytes(sum(value.type.nbytes for value in sharded))
    problem = f"Cannot split {describe(op.node)}: {why}. Gathering costs {cost} per rank."
    if op.builder.options.on_unsupported == "error":
        raise UnsupportedOpError(
            f'{problem} Pass on_unsupported="gather", or add a rule with fxvae.register_rule.'
        )
    op.note(Rewrite.FALLBACK, problem)
    results = op.run()
    for result in leaves(results, Value):
        layouts = (_like(value.layout, result) for value in sharded)
        result.layout = min(layouts, key=lambda layout: layout.largest_shard, default=result.layout)
    return results


def _like(layout: Layout, result: Value) -> Layout:
    """Shard the dims of ``result`` that match a sharded dim of ``layout`` in size and position.

    Positions are compared from the last dim first, and then from the first.
    """
    dims: dict[int, int] = {}
    for dim in layout.sharded_dims:
        for place in (dim + result.ndim - len(layout.shape), dim):
            if 0 <= place < result.ndim and result.shape[place] == layout.shape[dim]:
                dims.setdefault(dim, place)
    return layout.carried(result.shape, dims)
