"""Checks a plan statically, with no process group, so a wrong rule fails before it can hang."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property, lru_cache, partial
from typing import Any

from torch import Tensor

from fxvae.errors import PlanError
from fxvae.geometry.indices import extents, overlap, volume
from fxvae.geometry.layout import Layout
from fxvae.geometry.routing import Route
from fxvae.ir.collective import Collective, Fragment, length
from fxvae.ir.instructions import Buffer, Call, Fetch
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Plan, Rewrite, Step
from fxvae.ir.provenance import describe
from fxvae.ir.type_inference import result_type
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import FakeTensorMode, HigherOrderOperator, OpOverload
from fxvae.support.trees import leaves, map_leaves


class _Fault(Exception):
    """Says what is wrong with one step."""


class Verifier:
    """Checks plans. It remembers what it has checked, so a second check is quick."""

    def __init__(self) -> None:
        self._checked: set[Hashable] = set()
        self._fakes: dict[TensorType, Tensor] = {}

    def __call__(self, plan: Plan) -> Plan:
        """Raise :class:`PlanError`, naming the node, unless every rank can run its part."""
        defined = set(plan.given.values())
        for step in plan.steps:
            try:
                self._check_step(step, defined, plan.grid.size)
            except _Fault as fault:
                raise PlanError(
                    f"The plan for {describe(step.node)} on a {plan.grid} grid is wrong: {fault}. "
                    "This is a fault in the rule for that op."
                ) from fault.__cause__
        return plan

    def _check_step(self, step: Step, defined: set[Buffer], ranks: int) -> None:
        """Check the layouts and instructions of a step, and add its buffers to ``defined``."""
        _check_layouts(step)
        for instruction in step.instructions:
            _require(defined.issuperset(instruction.operands), "it reads a buffer too early")
            defined.update(instruction.results)
            if instruction in self._checked:
                continue
            if isinstance(instruction, Fetch):
                _check_fetch(instruction)
            elif step.rewrite not in (Rewrite.REPLICATED, Rewrite.FALLBACK):
                self._check_call(instruction, ranks)
            self._checked.add(instruction)

    def _check_call(self, call: Call, ranks: int) -> None:
        """Run a call on fake shards of the planned shapes, and check the types of its results."""
        if isinstance(call.function, HigherOrderOperator) or not call.operands:
            return
        for rank in filter(call.runs_on, range(ranks)):
            arguments = call.arguments(rank, partial(Buffer.on, rank=rank))
            expected = [str(result.on(rank)) for result in call.results]
            key = call.function, repr((arguments, expected))
            if key in self._checked:
                continue
            self._checked.add(key)
            if _holds_on_meta(call, arguments, expected):
                continue
            args, kwargs = map_leaves(self._fake, arguments, TensorType)
            try:
                returned = call.function(*args, **kwargs)
            except Exception as error:
                raise _Fault(f"rank {rank} would fail with: {error}") from error
            actual = _result_types(call, returned)
            _require(actual == expected, f"rank {rank} would make {actual}, not {expected}")

    def _fake(self, type_: TensorType) -> Tensor:
        """Return a fake tensor of a type. Those are slow to make, so each is made once."""
        if type_ not in self._fakes:
            with self._fake_mode:
                self._fakes[type_] = type_.on("cpu").empty()
        return self._fakes[type_]

    @cached_property
    def _fake_mode(self) -> FakeTensorMode:
        return FakeTensorMode(allow_non_fake_inputs=True)


def _holds_on_meta(call: Call, arguments: Any, expected: list[str]) -> bool:
    """Whether an op gives the planned types on meta tensors, which are far quicker than fake ones.

    Some ops run only on fake tensors, so only those can show that a call is wrong.
    """
    if not isinstance(call.function, OpOverload):
        return False
    try:
        return _result_types(call, result_type(call.function, *arguments)) == expected
    except Exception:
        return False


def _result_types(call: Call, returned: object) -> list[str]:
    pairs = zip(leaves(call.returns, object), leaves(returned, object), strict=False)
    made = (x for buffer, x in pairs if isinstance(buffer, Buffer))
    return [str(TensorType.of(x) if isinstance(x, Tensor) else x) for x in made]


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _Fault(otherwise)


def _check_layouts(step: Step) -> None:
    for layout in step.layouts:
        _check_cover(layout)
    if isinstance(type_ := info_of(step.node).type, TensorType):
        shapes = [layout.shape for layout in step.layouts]
        _require(shapes == [type_.shape], f"its result is {shapes}, not {type_}")


@lru_cache(maxsize=1024)
def _check_cover(layout: Layout) -> None:
    """Check that the shards cover the tensor exactly once."""
    for sharding, parts in zip(layout.shardings, layout.grid, strict=True):
        if sharding:
            is_sorted = sharding.cuts[0] == 0 and list(sharding.cuts) == sorted(sharding.cuts)
            is_valid = is_sorted and len(sharding.cuts) == parts + 1
            _require(is_valid, f"{sharding} are not valid cuts for {parts} shards")
    covered = sum(map(volume, set(layout.shards)))
    _require(covered == volume(layout.replicated().shards[0]), f"the shards ({layout}) leave gaps")


def _check_fetch(fetch: Fetch) -> None:
    """Check that each rank gets all that it wants: locally, by the collective, or as padding."""
    for transfer in fetch.transfers:
        route = transfer.route
        fits = transfer.source.shapes == tuple(map(extents, route.have))
        _require(fits, "a buffer does not hold the regions that its route assumes")
        _require(transfer.fill is not None or not _has_gaps(route), "it reads outside a tensor")
        for rank, want in enumerate(route.want if transfer.prefetched else ()):
            held = route.have[rank], *(regions[rank] for _, regions in transfer.prefetched)
            found = sum(volume(overlap(want, region)) for region in held)
            wanted = sum(volume(piece.region) for piece in route.arriving(rank))
            _require(found == wanted, f"rank {rank} counts on a halo that has not arrived")
    if routes := tuple(t.route for t in fetch.transfers if not t.prefetched):
        _check_delivery(routes, fetch.collective)


@lru_cache(maxsize=1024)
def _has_gaps(route: Route) -> bool:
    """Whether some rank wants an index that no rank has."""
    return any(
        sum(volume(piece.region) for piece in route.arriving(rank)) != volume(overlap(want, want))
        for rank, want in enumerate(route.want)
    )


@lru_cache(maxsize=1024)
def _check_delivery(routes: tuple[Route, ...], collective: Collective | None) -> None:
    """Check that all that a rank expects is sent to it, and that both ends agree on the counts."""
    for rank in range(len(routes[0].have)):
        expected = {
            Fragment(operand, piece.source, piece.region)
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
