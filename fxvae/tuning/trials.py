"""Makes a whole call under some choices, and compares two such trials."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxvae.driver.compile import predict_seconds
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.ir.digest import plan_digest
from fxvae.ir.instructions import Call
from fxvae.options.choices import Choices
from fxvae.report.explanation import running_plans
from fxvae.runtime.choosing import Source, choosing_from
from fxvae.runtime.graphs.recorder import RECORDERS
from fxvae.runtime.observation import Observation, observing, plans_of
from fxvae.runtime.rng import keeping_random_state
from fxvae.support.trees import map_tensors
from fxvae.tuning.jury import Jury
from fxvae.tuning.timing import seconds_of

#: A winner needs at most this share of its rival's time, and is faster in this share of rounds.
_MARGIN, _MAJORITY = 0.985, 2 / 3
#: A match has the fewest rounds, and more while it has taken less than so many seconds.
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 25, 4.0
#: It ends early after two rounds that one side has won by this factor, or once the challenger is
#: behind after so many rounds.
_ROUT, _PATIENCE = 1.25, 8


class Subject(NamedTuple):
    """A call that is to be tuned."""

    #: Takes the example, and runs to its end.
    method: Callable[[Any], Any]
    example: Any
    device: torch.device
    dtype: torch.dtype


class Trial:
    """The subject under some choices. What is compiled for it lasts as long as this object."""

    def __init__(self, subject: Subject, choices: Choices) -> None:
        self.choices, self.source, self._subject = choices, Source(choices), subject
        #: The plan of each graph and chunk in the last call of :meth:`result`.
        self.partitions: Sequence[PartitionedProgram] = ()

    def result(self, example: Any) -> Any:
        """Make a call, which compiles if it is the first. All draw the same random numbers."""
        method, _, device, _ = self._subject
        with (
            choosing_from(self.source),
            keeping_random_state(device),
            observing(Observation()) as seen,
        ):
            result = method(map_tensors(Tensor.clone, example))
        self.partitions = plans_of(seen)
        return result

    def seconds(self) -> float:
        method, example, device, _ = self._subject
        example = map_tensors(Tensor.clone, example)  # The method may write to it.
        with choosing_from(self.source), keeping_random_state(device):
            return seconds_of(lambda: method(example), device)

    @property
    def plans(self) -> list[tuple[PartitionedProgram, int]]:
        """Each plan that runs, and how often."""
        return running_plans(self.partitions)

    @cached_property
    def signature(self) -> Hashable:
        """Equal for two trials that do the same, so that timing them would only measure noise."""
        plans = [(_signature(planned), count) for planned, count in self.plans]
        if self._subject.device.type in RECORDERS:  # With no choice, the figures decide on graphs.
            return *plans, self.choices.device_graphs, bool(self.choices.figures)
        return tuple(plans)

    def taking(self, choices: Choices) -> list[PartitionedProgram]:
        """Return its plans, as if they had been made under other choices that make the same."""
        return [_under(planned, choices=choices) for planned, _ in self.plans]

    def predicted_seconds(self, choices: Choices) -> float:
        """Predict the time of its plans by the figures and rates of other choices."""
        plans = ((_under(x, choices=choices, hardware="auto"), count) for x, count in self.plans)
        return sum(predict_seconds(planned) * count for planned, count in plans)


class Match(NamedTuple):
    """The times of two trials, round by round, on the first rank."""

    holder: list[float]
    challenger: list[float]

    @staticmethod
    def between(holder: Trial, challenger: Trial, jury: Jury, deadline: float) -> Match:
        """Have two warm trials take turns. Past the deadline there are only two rounds."""
        match = Match([], [])
        turns = [(holder, match.holder), (challenger, match.challenger)]
        while not jury.on_first(lambda: match._is_over(deadline)):
            for trial, times in turns:
                times.append(trial.seconds())
            turns.reverse()
        return Match(*jury.on_first(lambda: match))

    @property
    def ratios(self) -> list[float]:
        return [new / old for old, new in zip(self.holder, self.challenger, strict=True)]

    @property
    def is_won(self) -> bool:
        """Whether the challenger is faster by more than noise."""
        wins = statistics.mean(ratio < 1 for ratio in self.ratios)
        return statistics.median(self.ratios) <= _MARGIN and wins >= _MAJORITY

    @property
    def is_lost(self) -> bool:
        return Match(self.challenger, self.holder).is_won

    def _is_over(self, deadline: float) -> bool:
        if (rounds := len(ratios := self.ratios)) < 2:
            return False
        return (
            min(ratios) > _ROUT
            or max(ratios) < 1 / _ROUT
            or (rounds >= _PATIENCE and statistics.median(ratios) > 1)
            or (rounds >= _FEWEST_ROUNDS and sum([*self.holder, *self.challenger]) > _SECONDS)
            or rounds >= _MOST_ROUNDS
            or time.monotonic() > deadline
        )


def _under(planned: PartitionedProgram, **options: Any) -> PartitionedProgram:
    return replace(planned, options=replace(planned.options, **options))


def _signature(planned: PartitionedProgram) -> Hashable:
    plan, decisions = planned.plan, planned.decisions
    # A partial has no name, and is another object in each plan.
    calls = (getattr(x.function, "__name__", "") for x in plan.instructions if isinstance(x, Call))
    forms = ((node.name, layer.form) for node, layer in decisions.winograd_layers.items())
    return plan_digest(plan), decisions.target.name, *calls, *forms
