"""Rules for pads, slices, flips and rolls: ops that only pick other indices along each dim.

Their results are lazy. A region of one is fetched straight from the source, with reflected,
replicated and wrapped indices resolved before their owner is looked up.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import starmap

from fxvae.geometry.indices import Indices, everything
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.ir.ops import aten
from fxvae.ir.plan import Rewrite
from fxvae.partition.context import RuleContext, Unsplittable
from fxvae.partition.registry import rule
from fxvae.partition.rules.shape import squeezed
from fxvae.partition.strategies.aligned import keep_shards, keep_shards_except
from fxvae.partition.value import Filled, Reindexed, RuleResult, Value


def reindexed(
    x: Value, indices: Mapping[int, Indices], offsets: Mapping[int, int], fill: float | None = None
) -> Value:
    """Return a lazy ``x`` at other ``indices`` along some dims, whose cuts move by ``offsets``."""
    region = tuple(indices.get(dim, all_) for dim, all_ in enumerate(everything(x.shape)))
    shape = tuple(map(len, region))

    def shifted(sharding: DimSharding) -> DimSharding | None:
        dim = sharding.dim
        return sharding.shifted(offsets.get(dim, 0), x.shape[dim], shape[dim])

    layout = x.layout.mapped(shape, shifted)
    return Value(replace(x.type, shape=shape), layout, Reindexed(x, region, fill))


#: For each padding mode, the index that is read in place of an index ``i`` outside ``[0, n)``.
_BORDERS: Mapping[str, Callable[[int, int], int]] = {
    "constant": lambda i, n: i,
    "replicate": lambda i, n: min(max(i, 0), n - 1),
    "reflect": lambda i, n: -i if i < 0 else 2 * (n - 1) - i,
    "circular": lambda i, n: i % n,
}


def _padded(size: int, low: int, high: int, mode: str) -> Indices:
    """Return the index that each position of a padded dim reads. A negative amount crops."""
    if mode == "circular" and min(low, high) < 0:  # This mode alone crops first, and then pads.
        start, stop = max(-low, 0), size - max(-high, 0)
        return _padded(stop - start, max(low, 0), max(high, 0), mode).shifted(start)
    wanted = range(-low, size + high)
    before, after = range(wanted.start, min(wanted.stop, 0)), range(max(-low, size), wanted.stop)
    head, tail = (Indices.of(_BORDERS[mode](i, size) for i in side) for side in (before, after))
    return Indices.join((*head.runs, range(max(-low, 0), min(size, wanted.stop)), *tail.runs))


@rule(aten.pad.default)
def pad(op: RuleContext) -> Value:
    """Ranks at an edge of the grid own the padding there."""
    x, mode, amounts = op.input, op["mode"], op["pad"]
    sides = {x.ndim - 1 - i // 2: amounts[i : i + 2] for i in range(0, len(amounts), 2)}
    indices = {dim: _padded(x.shape[dim], low, high, mode) for dim, (low, high) in sides.items()}
    op.note(Rewrite.PAD, f"{mode} padding at the outer edges only, made by the next fetch")
    fill = (op["value"] or 0) if mode == "constant" else None
    return reindexed(x, indices, {dim: low for dim, (low, _) in sides.items()}, fill)


@rule(aten.slice.Tensor, always=True)
def slice_(op: RuleContext) -> RuleResult:
    x, dim, start, step = op.input, op["dim"], op["start"], op["step"]
    kept = range(start, op["end"], step)
    if step == 1 and (x.lazy or not x.layout.is_replicated):
        return reindexed(x, {dim: Indices.join([kept])}, {dim: -start})
    if isinstance(x.lazy, Filled):
        return Value(op.type, Layout(op.shape, op.builder.grid), x.lazy)
    if dim not in x.layout.sharded_dims:
        return keep_shards_except(op, [dim])

    def thinned(axis: int, sharding: DimSharding | None) -> DimSharding | None:
        if not sharding or sharding.dim != dim:
            return sharding
        found = sharding.thinned(kept, x.shape[dim])
        is_alone = sum(each.dim == dim for each in x.layout.shardings if each) == 1
        return op.builder.even_sharding(axis, dim, len(kept)) if is_alone and not found else found

    shardings = tuple(starmap(thinned, enumerate(x.layout.shardings)))
    layout = Layout(op.shape, op.builder.grid, shardings)
    return replace(reindexed(x, {dim: Indices.of(kept)}, {}), layout=layout)


@rule(aten.select.int)
def select(op: RuleContext) -> RuleResult:
    x, dim, index = op.input, op["dim"], op["index"]
    dims = [None if own == dim else own - (own > dim) for own in range(x.ndim)]
    if dim not in x.layout.sharded_dims and not x.lazy:
        return keep_shards(op, lambda *_: dims)
    if dim in x.layout.sharded_dims and (x.gathered or _is_walked(op)):
        reason = "a loop indexes a sharded dim, so one gather serves all iterations"
        op.note(Rewrite.RESHARD, reason)
        return op.run()
    row = reindexed(x, {dim: Indices.span(index, index + 1)}, {})
    if dim in x.layout.sharded_dims:  # Replicate the row now, so that its source can be freed.
        row = Value.of(row.layout, op.fetch(row))
    return squeezed(op, row)


def _is_walked(op: RuleContext) -> bool:
    """Whether the program reads or writes the source row by row, as a blend of two tiles does."""
    siblings = op.node.all_input_nodes[0].users
    reads = sum(n.target is aten.select.int and n.args[1] == op["dim"] for n in siblings)
    writes = any(n.target is aten.select_scatter.default for n in siblings)
    return writes or reads > 4


@rule(aten.clone.default)
def clone(op: RuleContext) -> RuleResult:
    """Leave a lazy value lazy.

    A model clones a slice to free the rest of its source. ``optimize/early_copies.py`` does that.
    """
    return op.input if op.input.lazy else keep_shards_except(op, ())


@rule(aten.flip.default)
def flip(op: RuleContext) -> RuleResult:
    x = op.input
    dims = [dim % x.ndim for dim in op["dims"]]
    if not x.layout.shards_any(dims):
        return keep_shards_except(op, dims)
    return reindexed(x, {dim: Indices.of(reversed(range(x.shape[dim]))) for dim in dims}, {})


@rule(aten.roll.default)
def roll(op: RuleContext) -> Value:
    x = op.input
    if not op["dims"]:
        raise Unsplittable("it rolls the flattened tensor")
    for shift, dim in zip(op["shifts"], op["dims"], strict=True):
        size = x.shape[dim]
        first = -shift % size
        x = reindexed(x, {dim % x.ndim: Indices.join([range(first, size), range(first)])}, {})
    return x
