"""Writes a result that is made frame by frame into one preallocated output buffer.

Joining the frames, gathering the shards and putting them in order would each copy the clip, and on
a long one those copies outgrow the activations. Instead each rank writes its shard of each frame
into the output, with zeros around it. One all-reduce then completes the output in place, which no
gather can do, as the shards interleave in memory. Adding zeros changes no value.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from fxvae.cost.memory import memory_over_time
from fxvae.cost.work import is_heavy
from fxvae.geometry.indices import Indices, RankRegions, Shape, along, everything
from fxvae.geometry.routing import Route, route, route_in_place
from fxvae.ir.collective import summing
from fxvae.ir.instructions import Buffer, Call, Fetch, Instruction, OutputBuffer, PerRank, Transfer
from fxvae.ir.ops import aliasing
from fxvae.ir.plan import Plan
from fxvae.optimize.code_motion import hoisted, pruned
from fxvae.optimize.sink_concat import Parts, find_parts
from fxvae.options import Options

aten = torch.ops.aten

#: How many parts must come from different layers. Fewer mean two branches, or a short clip.
_FEWEST_PARTS = 3


def write_output_in_place(plan: Plan, options: Options) -> Plan:
    """Write each part of a joined result into the output as soon as it is ready.

    Under a memory limit the writes wait for the last layer instead, if that lowers the peak.
    """
    for index in range(len(plan.outputs)):
        if not (found := _with_output_buffer(plan, index, options)):
            continue
        late, movable = found
        early = hoisted(late, movable)
        if _stretches_with_writes(early, movable) < _FEWEST_PARTS:
            continue
        plan = min(late, early, key=_peak) if options.memory_limit else early
    return plan


def _peak(plan: Plan) -> int:
    return max(memory_over_time(plan, 0))


def _stretches_with_writes(plan: Plan, among: set[Instruction]) -> int:
    """Count the gaps between layers in which some part is written."""
    layers = accumulate(is_heavy(step.node) for step in plan.steps)
    writes = {each for each in among if isinstance(each, Call) and each.function is write}
    return len({n for n, s in zip(layers, plan.steps, strict=True) if writes & {*s.instructions}})


def _with_output_buffer(
    plan: Plan, index: int, options: Options
) -> tuple[Plan, set[Instruction]] | None:
    """Return a plan whose last step writes a result's parts, and what of that can move earlier."""
    result, makers = plan.outputs[index], {x: i for i in plan.instructions for x in i.results}
    last = makers.get(result)
    fetch = last if isinstance(last, Fetch) and last.collective else None
    if fetch and len(fetch.transfers) > 1:  # Results that travel together keep their one gather.
        return None
    gather = fetch.transfers[0] if fetch else None
    parts = find_parts(gather.source if gather else result, makers)
    if parts is None or any(result in each.operands for each in plan.instructions):
        return None
    if gather and not _may_sum(gather, parts.dim, options):
        return None

    order = plan.program.dim_orders[index]
    writes = list(_writes(parts, result, order, gather.route if gather else None))
    added = [*writes, *_ending(writes[-1].results[0], order, is_shared=gather is not None)]
    steps = [[each for each in step.instructions if each is not fetch] for step in plan.steps]
    serving = next(step[: step.index(parts.join)] for step in steps if parts.join in step)
    steps[-1] += added
    outputs = tuple(added[-1].results[0] if each is result else each for each in plan.outputs)
    return pruned(replace(plan.rewritten(steps), outputs=outputs), parts.join), {*serving, *writes}


def _may_sum(gather: Transfer, dim: int, options: Options) -> bool:
    """Whether an all-reduce of parts that are joined along ``dim`` can replace ``gather``."""
    result, have = gather.result, gather.route.have
    whole = everything(result.shapes[0])
    is_plain = set(gather.route.want) == {whole} and all(shard[dim] == whole[dim] for shard in have)
    is_refused = result.dtype == torch.float64 and result.device.type == "npu"
    is_allowed = options.exchange != "all_gather" and not is_refused
    return is_plain and is_allowed and result.dtype.is_floating_point


def _writes(
    parts: Parts, result: Buffer, order: Sequence[int], gather: Route | None
) -> Iterator[Instruction]:
    """Finish each part and write it. The output buffer has its dims in memory ``order``."""
    output = OutputBuffer(_permuted(result.shapes, order), result.dtype, result.device)
    dim, start = parts.dim, 0
    for part, calls in zip(parts.buffers, parts.calls, strict=True):
        yield from calls
        length = part.shapes[0][dim]
        if gather:
            way = route_in_place(*(_first(length, dim, x) for x in (gather.have, gather.want)))
            yield Fetch((Transfer(part, part := Buffer.holding(way.want, part), way, 0),), None)
        if list(order) != sorted(order):
            yield (turning := _permute(part, order))
            part = turning.returns
        if not start:
            yield Call.of(aten.new_empty.default, (part, PerRank(output.shapes)), {}, output)
        where = order.index(dim), start, (start := start + length)
        yield Call.of(write, (output, part, *where), {}, output := replace(output))


def _ending(output: Buffer, order: Sequence[int], is_shared: bool) -> Iterator[Instruction]:
    """Sum the output buffer across the ranks, and give it back the result's order of dims."""
    if is_shared:
        whole = tuple(map(everything, output.shapes))
        transfer = Transfer(output, output := replace(output), route(whole, whole), None)
        yield Fetch((transfer,), summing(whole, output.dtype))
    if list(order) != sorted(order):
        yield _permute(output, [order.index(dim) for dim in range(len(order))])


@aliasing
def write(output: Any, part: Any, dim: int, start: int, stop: int) -> Any:
    return aten.slice_scatter.default(output, part, dim, start, stop)


def _first(length: int, dim: int, regions: RankRegions) -> RankRegions:
    return tuple(along(region, dim, Indices.span(0, length)) for region in regions)


def _permuted(shapes: Sequence[Shape], order: Sequence[int]) -> tuple[Shape, ...]:
    return tuple(tuple(shape[dim] for dim in order) for shape in shapes)


def _permute(x: Buffer, order: Sequence[int]) -> Call:
    result = Buffer(_permuted(x.shapes, order), x.dtype, x.device)
    return Call.of(aten.permute.default, (x, list(order)), {}, result)
