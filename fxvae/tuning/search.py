"""Searches the whole plans of one call, one choice at a time.

A candidate must give the untuned result, and then beat the best so far in a match. In the end the
best must beat the untuned call too.
"""

from __future__ import annotations

import statistics
from dataclasses import replace
from typing import NamedTuple

from fxvae.errors import GroupError, InputError, RankFailedError
from fxvae.options import Options
from fxvae.options.choices import Choices
from fxvae.runtime.graphs.policy import calls_to_warm_up
from fxvae.tuning.candidates import Candidate
from fxvae.tuning.jury import Jury
from fxvae.tuning.outcome import headline
from fxvae.tuning.rounding import TOO_FAR, Reference, nudged
from fxvae.tuning.trials import Match, Subject, Trial


class Winner(NamedTuple):
    choices: Choices
    #: A trial that has the plans which those choices make.
    trial: Trial
    seconds: float
    untuned_seconds: float


class Search:
    """Begins with the untuned call, which it compiles. All ranks must take the same steps."""

    def __init__(self, subject: Subject, options: Options, jury: Jury, deadline: float) -> None:
        self._subject, self._options, self._jury, self._deadline = subject, options, jury, deadline
        self._best = self.untuned = Trial(subject, Choices())
        reference = Reference.of(self.untuned.result(subject.example))
        self._reference = reference.widened(self.untuned.result(nudged(subject.example)))
        if not self.untuned.partitions:
            raise InputError("There is nothing to tune, as torch.compile found no graph.")
        #: The most choices that have been seen to make the untuned plans.
        self._as_untuned = Choices()
        #: The key of each program that the call has run, under any choices.
        self.programs = set(self.untuned.source.programs)
        self.rejected: dict[str, str] = {}

    def consider(self, candidate: Candidate) -> None:
        choices = replace(self._best.choices, **candidate.changes)
        if choices == self._best.choices:
            return
        trial = Trial(self._subject, choices)
        if fault := self._fault_of(trial):
            self.rejected[candidate.title] = fault
            return
        self.programs |= trial.source.programs
        if self._are_alike(trial, self.untuned):
            self._as_untuned = choices
        if not self._are_alike(trial, self._best):
            match = self._match(self._best, trial)
            if match.is_lost if candidate.wins_ties else not match.is_won:
                return
        self._best = trial

    def winner(self) -> Winner:
        """Time the best against the untuned call, as it may have come so far by noise."""
        best, untuned = self._best, self.untuned
        match = self._match(untuned, best)
        if self._are_alike(best, untuned):
            seconds = statistics.median([*match.holder, *match.challenger])
            return Winner(best.choices, best, seconds, seconds)
        before, ratio = statistics.median(match.holder), statistics.median(match.ratios)
        if ratio < 1:
            return Winner(best.choices, best, before * ratio, before)
        return Winner(self._as_untuned, untuned, before, before)

    def _fault_of(self, trial: Trial) -> str:
        """Compile and warm up a trial, and return why any rank rejects it."""
        try:
            for _ in range(calls_to_warm_up(self._options, self._subject.device) - 1):
                trial.result(self._subject.example)
            is_right = self._reference.allows(trial.result(self._subject.example))
            fault = "" if is_right else TOO_FAR
        except Exception as error:  # The untuned call works, so this candidate alone is at fault.
            if isinstance(error, GroupError) and not isinstance(error, RankFailedError):
                raise
            fault = headline(error)
        return next(filter(None, self._jury.poll(lambda: fault)), "")

    def _are_alike(self, first: Trial, second: Trial) -> bool:
        return all(self._jury.poll(lambda: first.signature == second.signature))

    def _match(self, holder: Trial, challenger: Trial) -> Match:
        return Match.between(holder, challenger, self._jury, self._deadline)
