"""Takes a compiled graph from running op by op to replaying, on all ranks or on none.

Before a call, each rank proposes a :class:`Step`, and all take the lowest. The second call with the
same weights is a *sample*. After it the ranks record, replay the recording on that call's inputs,
and compare. Only if all find the same bits do later calls replay.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.errors import GroupError
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import is_collective
from fxvae.options import Options
from fxvae.runtime.graphs.capture import Capture, Signature
from fxvae.runtime.graphs.policy import leave_out, terms_for
from fxvae.runtime.graphs.pool import Pool
from fxvae.runtime.graphs.recorder import RECORDERS
from fxvae.runtime.switches import switches
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.group_info import GroupInfo
from fxvae.support.once import warn_once
from fxvae.targets.bound_weights import current_reading
from fxvae.targets.donation import peek
from fxvae.targets.target import Runner, Target

#: What the ranks do after a sample, each only if all have had no doubt about the one before.
STAGES = ("sampled", "record", "compare")


class Step(IntEnum):
    RUN = 0
    SAMPLE = 1
    REPLAY = 2


@dataclass(eq=False)
class _Site:
    """The weights at fixed addresses, under fixed switches. A capture holds for one site."""

    key: object
    #: Each ends the site when the memory of a weight, or a prepared weight, is freed.
    watches: list[weakref.ref[Any]] = field(default_factory=list)
    calls: int = 0
    capture: Capture | None = None


class DeviceGraph:
    """Stands in for a compiled graph, which :meth:`around` takes. ``graph`` is its typed FX."""

    def __init__(
        self, graph: fx.Graph, options: Options, pool: Pool, signature: Signature, fuses: bool
    ) -> None:
        self.pool, self.signature = pool, signature
        self.terms = terms_for(graph, options, pool, fuses)
        self.run: Runner = tuple
        self._site: _Site | None = None
        #: The calls at one site before a sample. It doubles, so that few captures are in vain.
        self._patience = 1

    @staticmethod
    def of(
        graph: fx.Graph,
        options: Options,
        group: GroupInfo,
        device: torch.device,
        weights: Sequence[int],
        outputs: int,
        target: Target,
    ) -> DeviceGraph | None:
        """Return None if it can have or needs none. ``outputs`` counts those that anybody reads."""
        if target.launches_whole:
            return None
        if device.type not in RECORDERS:
            leave_out(options, f"the model runs on {device.type}")
            return None
        inputs = graph.find_nodes(op="placeholder")
        donated = {place for place, node in enumerate(inputs) if info_of(node).is_donated}
        has_collectives = any(map(is_collective, graph.nodes))
        signature = Signature(weights, len(inputs), donated, outputs, has_collectives)
        return DeviceGraph(graph, options, Pool.of(group, device), signature, target.fuses)

    def around(self, run: Runner) -> Runner:
        self.run = run
        return self

    @property
    def readiness(self) -> Step:
        """The furthest step that it could take, in a call like the last."""
        site, (activations, _, allowance) = self._site, self.terms
        if site and site.capture:
            return Step.REPLAY
        is_due = site and site.calls >= self._patience
        return Step.SAMPLE if is_due and self.pool.nbytes(activations) <= allowance else Step.RUN

    def propose(self) -> Turn:
        """Return what this rank could do in the present call."""
        site = self._site
        if site is None or site.key != self._key() or self.pool.recorder.is_recording():
            return Turn(self, Step.RUN)
        if capture := site.capture:
            return Turn(self, Step.REPLAY, capture)
        return Turn(self, min(self.readiness, Step.SAMPLE))

    def launches(self) -> list[Callable[[], None]]:
        """In a call that replays: an entry for each collective that is counted, for recovery."""
        turn = _turns.get().get(self)
        capture = turn.capture if turn and turn.step is Step.REPLAY else None
        return [capture.launch] * capture.collectives if capture else []

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        turn = _turns.get().get(self)
        if turn and turn.capture and turn.step is Step.REPLAY:
            return turn.capture.replay(inputs)
        self._make_way(inputs)
        try:
            if not self.terms.allowance:
                return self.run(*inputs)
            site = self._visit(inputs)
            if turn and turn.step is Step.SAMPLE and not turn.site:
                return turn.sample(site, inputs)
            return self.run(*inputs)
        except torch.OutOfMemoryError:
            self.pool.release()  # The caller may try again.
            raise

    def keep(self, site: _Site, capture: Capture) -> None:
        site.capture, self._patience = capture, 2 * self._patience

    def give_up(self) -> None:
        self._site, self.terms = None, self.terms._replace(allowance=0)

    def _key(self) -> object:
        reading = current_reading()
        weights = (reading.bound.places, reading.bound.addresses) if reading else object()
        return weights, switches(self.pool.device)

    def _make_way(self, inputs: Sequence[Any]) -> None:
        """Before a run that is not captured, leave it the memory and the state that it needs."""
        if self.signature.donated:
            state = [peek(inputs[place]) for place in self.signature.donated]
            with self.pool.lock:
                for tenant in self.pool.tenants:
                    tenant.take_back(state)
        if self.pool.nbytes() > self.terms.room:
            self.pool.release()

    def _visit(self, inputs: Sequence[Any]) -> _Site:
        site, key = self._site, self._key()
        if site is None or site.key != key:
            site = self._site = _Site(key)
            weights = [inputs[place].untyped_storage() for place in self.signature.weights]
            watched = *weights, *inputs[self.signature.first_prepared :]
            site.watches = [weakref.ref(x, self.ending(site)) for x in watched]
        site.calls += 1
        return site

    def ending(self, site: _Site) -> Callable[..., None]:
        """Return a function that ends a site, and keeps nothing alive."""
        return partial(DeviceGraph._end, weakref.ref(self), weakref.ref(site))

    @staticmethod
    def _end(graph: weakref.ref[DeviceGraph], site: weakref.ref[_Site], *_: object) -> None:
        if (own := graph()) and own._site is site():
            own._site = None


@dataclass
class Turn:
    """What one call does with one device graph. It keeps the capture alive for that long."""

    graph: DeviceGraph
    step: Step
    capture: Capture | None = None
    #: Of a sample that has run.
    site: _Site | None = None

    def agreeing_on(self, step: int) -> Turn:
        """Return the turn for a step that the ranks have agreed on."""
        if step != Step.REPLAY:
            return Turn(self.graph, Step(step))
        if self.step is not Step.REPLAY:
            raise GroupError("This rank has lost a device graph that the others are replaying.")
        return self

    def sample(self, site: _Site, inputs: Sequence[Any]) -> Sequence[Tensor]:
        graph, self.site = self.graph, site
        try:
            self.capture = Capture(graph.pool, graph.signature, inputs, graph.ending(site))
        except torch.OutOfMemoryError:
            return graph.run(*inputs)
        outputs = graph.run(*inputs)
        self.capture.expect(outputs)
        return outputs

    def doubt_after(self, stage: str) -> str:
        """Go through one of the ``STAGES``. Return why there should be no graph, if so."""
        if self.capture is None:
            return "there is no memory for its buffers"
        try:
            with torch.no_grad(), without_autocast():
                if stage == "record":
                    self.capture.record(self.graph.run, self.graph.terms.activations)
                elif stage == "compare" and not self.capture.is_right():
                    return "its first replay differs from the call without it"
        except Exception as error:
            return f"{type(error).__name__}: {error}".partition("\n")[0]
        return ""

    def conclude(self, doubt: str) -> None:
        if doubt or not (self.site and self.capture):
            self.graph.give_up()
        else:
            self.graph.keep(self.site, self.capture)


class Turns:
    """Inside its ``with`` block, each of some device graphs takes its turn."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self._turns = {turn.graph: turn for turn in turns}

    def __enter__(self) -> None:
        self._token = _turns.set(self._turns)

    def __exit__(self, *_: object) -> None:
        _turns.reset(self._token)

    def capture_samples(self, share: Callable[[str], Iterable[str]]) -> None:
        """After the call, capture what was sampled. ``share`` all-gathers each rank's doubt."""
        for turn in self._turns.values():
            if turn.step is Step.SAMPLE:
                doubt = first_doubt(lambda stage: share(turn.doubt_after(stage)))  # noqa: B023
                turn.conclude(doubt)
                warn_of(doubt)


_turns: ContextVar[Mapping[DeviceGraph, Turn]] = ContextVar("turns", default=MappingProxyType({}))


def first_doubt(doubts_after: Callable[[str], Iterable[str]]) -> str:
    """Have all ranks go through the ``STAGES``, until one of them has a doubt."""
    return next((doubt for stage in STAGES for doubt in doubts_after(stage) if doubt), "")


def warn_of(doubt: str) -> None:
    if doubt:
        warn_once(
            "device graph",
            f"A call goes on without a device graph, and so spends more time in Python: {doubt}. "
            "With device_graphs=False none is tried.",
        )
