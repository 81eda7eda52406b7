"""Handles an op that no rule can shard: gather its operands, run it, and shard the results."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

from fxvae.errors import UnsupportedOpError
from fxvae.geometry.layout import Layout
from fxvae.ir.caller_op import on_caller
from fxvae.ir.gradients import has_custom_backward
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import aten
from fxvae.ir.plan import Rewrite
from fxvae.ir.provenance import describe
from fxvae.partition.context import RuleContext
from fxvae.partition.value import RuleResult, Value, map_values
from fxvae.support.trees import leaves
from fxvae.support.units import in_bytes


def note_gather(op: RuleContext, why: str) -> None:
    """Report that the op's operands are gathered, or raise if the options forbid that."""
    sharded = (value for value in op.operands if not value.layout.is_replicated)
    cost = in_bytes(sum(value.type.nbytes for value in sharded))
    problem = f"Cannot split {describe(op.node)}: {why}. Gathering costs {cost} per rank."
    if op.builder.options.on_unsupported == "error":
        raise UnsupportedOpError(
            f'{problem} Pass on_unsupported="gather", or add a rule with fxvae.register_rule.'
        )
    op.note(Rewrite.FALLBACK, problem)


def gather_and_run(op: RuleContext, why: str) -> RuleResult:
    """Run the op replicated on every rank, and shard its results as its operands were."""
    note_gather(op, why)
    sharded = [value for value in op.operands if not value.layout.is_replicated]
    results = run_replicated(op)
    for result in leaves(results, Value):
        layouts = (_like(value.layout, result) for value in sharded)
        result.layout = min(layouts, key=lambda layout: layout.largest_shard, default=result.layout)
    return results


def run_replicated(op: RuleContext) -> RuleResult:
    """Run the op on replicated operands, so that every rank has all of its results.

    In backward each rank has only a part of their gradient. ATen's derivatives are linear in it,
    but a custom backward may clip or normalise it. So then all ranks take the first one's results.
    The reverse of that exchange adds up the parts there, and no other rank runs that backward.
    """
    if op.target is on_caller:
        return _run_on_first_rank(op)
    results = op.run()
    if not has_custom_backward(op.node) or op.builder.grid.size == 1:
        return results
    return cast(RuleResult, map_values(partial(_from_first_rank, op), results))


def _run_on_first_rank(op: RuleContext) -> RuleResult:
    """Have one rank ask the controller to run an op, and pass the results on to all others."""
    types = info_of(op.node).type
    layouts = [Layout(type_.shape, op.builder.grid) for type_ in types]
    made = op.call(
        tuple(Buffer.holding(x.only_on(0), t) for x, t in zip(layouts, types, strict=True))
    )
    return tuple(
        Value.of(layout, *op.builder.move([buffer], layout.only_on(0), layout.shards))
        for layout, buffer in zip(layouts, made, strict=True)
    )


def _from_first_rank(op: RuleContext, x: Value) -> Value:
    stacked = Layout((1, *x.shape), x.layout.grid)  # A scalar has no dim to be empty along.
    have, own = stacked.only_on(0), op.fetch(x)
    sent = op.builder.call(aten.unsqueeze.default, own, 0, returns=Buffer.holding(have, own))
    (received,) = op.builder.move([sent], have, stacked.shards)
    return Value.of(
        x.layout, op.builder.call(aten.select.int, received, 0, 0, returns=replace(own))
    )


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
