"""The static check of a plan. It needs no process group, so a wrong rule fails before any hang."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fxvae.errors import PlanError
from fxvae.geometry.indices import extents, overlap, volume
from fxvae.geometry.layout import Layout
from fxvae.geometry.routing import Route
from fxvae.ir.collective import Chunk, Collective, length
from fxvae.ir.instructions import Buffer, Call, Fetch
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Plan, Rewrite, Step
from fxvae.ir.provenance import describe
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import FakeTensorMode, HigherOrderOperator
from fxvae.support.trees import leaves, map_leaves


class _Fault(Exception):
    """What is wrong with one step."""


class Verifier:
    """Checks plans, and remembers the calls that it has seen, so that a second check is quick."""

    def __init__(self) -> None:
        self._checked: set[Hashable] = set()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def __call__(self, plan: Plan) -> Plan:
        """Raise :class:`PlanError`, naming the node, unless every rank can run its part."""
        defined = set(plan.given.values())
        for step in plan.steps:
            try:
                _check_layouts(step)
                for instruction in step.instructions:
                    _require(
                        defined.issuperset(instruction.operands), "it reads a buffer too early"
                    )
                    defined.update(instruction.results)
                    if instruction in self._checked:
                        continue
                    if isinstance(instruction, Fetch):
                        _check_fetch(instruction)
                    elif step.rewrite not in (Rewrite.REPLICATED, Rewrite.FALLBACK):
                        _check_call(instruction, plan.grid.size, self._checked, self._fake_mode)
                    self._checked.add(instruction)
            except _Fault as fault:
                raise PlanError(
                    f"The plan for {describe(step.node)} on a {plan.grid} grid is wrong: {fault}. "
                    "This is a fault in the rule for that op."
                ) from fault.__cause__
        return plan


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _Fault(otherwise)


def _check_layouts(step: Step) -> None:
    for layout in step.layouts:
        _check_cover(layout)
    if isinstance(type_ := info_of(step.node).type, TensorType):
        shapes = [layout.shape for layout in step.layouts]
        _require(shapes == [type_.shape], f"its result is {shapes}, not {type_}")


@lru_cache(maxsize=4096)
def _check_cover(layout: Layout) -> None:
    """Tiles cover the tensor once."""
    for sharding, parts in zip(layout.shardings, layout.grid, strict=True):
        if sharding:
            is_sorted = sharding.cuts[0] == 0 and list(sharding.cuts) == sorted(sharding.cuts)
            _require(
                is_sorted and len(sharding.cuts) == parts + 1, f"{sharding} are no cuts for {parts}"
            )
    covered = sum(map(volume, set(layout.shards)))
    _require(covered == volume(layout.replicated().shards[0]), f"the tiles ({layout}) leave gaps")


def _check_fetch(fetch: Fetch) -> None:
    for transfer in fetch.transfers:
        route = transfer.route
        fits = transfer.source.shapes == tuple(map(extents, route.have))
        _require(fits, "a buffer does not hold the tiles that it is said to")
        _require(transfer.fill is not None or not _has_gaps(route), "it reads outside a tensor")
        for rank, want in enumerate(route.want if transfer.prefetched else ()):
            held = route.have[rank], *(regions[rank] for _, regions in transfer.prefetched)
            found = sum(volume(overlap(want, region)) for region in held)
            wanted = sum(volume(piece.region) for piece in route.arriving(rank))
            _require(found == wanted, f"rank {rank} counts on a halo that has not arrived")
    if routes := tuple(t.route for t in fetch.transfers if not t.prefetched):
        _check_delivery(routes, fetch.collective)


@lru_cache(maxsize=4096)
def _has_gaps(route: Route) -> bool:
    return any(
        sum(volume(piece.region) for piece in route.arriving(rank)) != volume(overlap(want, want))
        for rank, want in enumerate(route.want)
    )


@lru_cache(maxsize=4096)
def _check_delivery(routes: tuple[Route, ...], collective: Collective | None) -> None:
    """All that a rank expects is sent to it, and the counts of the two ends agree."""
    for rank in range(len(routes[0].have)):
        expected = {
            Chunk(operand, piece.source, piece.region)
            for operand, route in enumerate(routes)
            for piece in route.arriving(rank)
            if piece.source != rank
        }
        arriving = {content for content, _ in collective.received(rank)} if collective else set()
        _require(expected <= arriving, f"rank {rank} waits for data that no rank sends")
        if collective:
            packed, counts = sum(map(length, collective.sent(rank))), collective.send_counts(rank)
            fits = packed == sum(counts) if collective.kind == "all_to_all" else packed <= counts[0]
            _require(packed > 0 and fits, f"rank {rank} does not send what the others receive")


def _check_call(call: Call, ranks: int, checked: set[Hashable], fake_mode: FakeTensorMode) -> None:
    """On tiles of the planned shapes, the call gives tiles of the planned shapes."""
    if isinstance(call.function, HigherOrderOperator) or not call.operands:
        return
    for rank in filter(call.runs_on, range(ranks)):
        args, kwargs = call.arguments(rank, lambda buffer, rank=rank: buffer.on(rank))  # type: ignore[misc]
        planned = [result.on(rank) for result in call.results]
        key = call.function, repr((args, kwargs, planned))
        if key in checked:
            continue
        checked.add(key)
        with fake_mode:
            args, kwargs = map_leaves(_fake, (args, kwargs))
        try:
            returned = call.function(*args, **kwargs)
        except Exception as error:
            raise _Fault(f"rank {rank} would fail with: {error}") from error
        pairs = zip(leaves(call.returns, object), leaves(returned, object), strict=False)
        actual = [_brief(x) for buffer, x in pairs if isinstance(buffer, Buffer)]
        expected = list(map(str, planned))
        _require(actual == expected, f"rank {rank} would make {actual}, not {expected}")


def _fake(argument: Any) -> Any:
    if not isinstance(argument, TensorType):
        return argument
    return torch.empty(argument.shape, dtype=argument.dtype, device="cpu")


def _brief(x: Any) -> str:
    return str(TensorType.of(x) if isinstance(x, Tensor) else x)
