"""Has contenders take turns at one task, and judges their results.

Only one computes at a time. As each round calls every contender once, a machine that is busy or hot
for a while slows all alike.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from fxvae.cli.console import Stage
from fxvae.cli.contest.contender import Contender, Memory, Runner, Task
from fxvae.cli.launch.comparison import distance, least_limit, psnr
from fxvae.cli.launch.launcher import ProcessError, Processes, launched
from fxvae.workers.group import LONGEST_START

Verdict = Literal["reference", "exact", "approximate", "unjudged", "WRONG", "FAILED"]

#: Past the fewest, no round begins once the rounds have taken this many seconds.
_FEWEST_ROUNDS, _ENOUGH_SECONDS = 2, 30


@dataclass(eq=False)
class Row:
    """What was measured of one contender. One that has failed has only the reason."""

    contender: Contender
    failure: ProcessError | None = None
    first_seconds: float = 0
    #: Of each warm call.
    seconds: list[float] = field(default_factory=list)
    memory: Memory = field(default=Memory(0, 0))
    #: The largest difference from the reference, relative to its largest value.
    error: float = 0
    #: The error that counts as rounding. None if it could not be measured.
    limit: float | None = None
    #: In dB, for a contender that is not exact.
    psnr: float | None = None
    is_reference: bool = False
    #: What tuning has found, in words.
    tuning: str = ""

    @property
    def warm_seconds(self) -> float:
        """The median. Of two calls it is the faster, as the first may still have compiled."""
        return statistics.median_low(self.seconds)

    @property
    def first_wait(self) -> float:
        """What the first call takes beyond a warm one."""
        return max(self.first_seconds - self.warm_seconds, 0)

    @property
    def verdict(self) -> Verdict:
        if self.failure:
            return "FAILED"
        if self.is_reference:
            return "reference"
        if not self.contender.is_exact:
            return "approximate"
        if self.limit is None:
            return "unjudged"
        return "exact" if self.error <= self.limit else "WRONG"


class Contest:
    """The first exact contender that finishes is the reference, also for those of a later run."""

    def __init__(self, task: Task, timeout: float, stage: Stage, most_rounds: int = 15) -> None:
        self._task, self._timeout, self._stage, self._rounds = task, timeout, stage, most_rounds
        self._reference: tuple[Contender, Tensor] | None = None

    def run(self, contenders: Sequence[Contender]) -> list[Row]:
        """Measure contenders in turns. One that lacks memory beside the others then runs alone."""
        results = self._measure(contenders)
        rows = list(results)
        for place, row in enumerate(rows):
            if len(rows) > 1 and row.failure and row.failure.lacks_memory:
                results |= (alone := self._measure([row.contender]))
                (rows[place],) = alone
        # An approximate result may come before the one that becomes the reference.
        for row in sorted(rows, key=lambda row: not row.contender.is_exact):
            if not row.failure and (result := results[row]) is not None:
                self._judge(row, result)
        return rows

    def _measure(self, contenders: Sequence[Contender]) -> dict[Row, Tensor | None]:
        """Return each contender's row, with the result of a warm call."""
        results: dict[Row, Tensor | None] = {Row(each): None for each in contenders}
        with ExitStack() as running:
            self._stage("loading the model")
            live = {row: self._start(row.contender, running) for row in results}
            for row in results:
                self._answer(row, live, max(self._timeout, LONGEST_START))
            for row in list(live):
                self._stage(f"{row.contender.name}: first call")
                if answer := self._call(row, live, "first_call"):
                    row.first_seconds, row.tuning = answer
            start, rounds = time.monotonic(), 0
            while live and rounds < self._rounds:
                spent = (time.monotonic() - start) / _ENOUGH_SECONDS
                if rounds >= _FEWEST_ROUNDS and spent >= 1:
                    break
                self._stage("timing", min(max(spent, rounds / self._rounds), 1))
                for row in list(live):
                    if answer := self._call(row, live, "turn", not rounds):
                        row.seconds.append(answer[0])
                        results[row] = results[row] if rounds else answer[1]
                rounds += 1
            for row in list(live):
                row.memory = self._call(row, live, "finish") or row.memory
        return results

    def _start(self, contender: Contender, running: ExitStack) -> Processes:
        runner = Runner(self._task, contender)
        processes = running.enter_context(launched(runner, contender.callers, self._timeout))
        processes.ask("load")
        return processes

    def _call(self, row: Row, live: dict[Row, Processes], method: str, *args: Any) -> Any:
        live[row].ask(method, *args)
        return self._answer(row, live, self._timeout)

    def _answer(self, row: Row, live: dict[Row, Processes], patience: float) -> Any:
        """Return None if the contender fails. It is then no longer live."""
        try:
            name = row.contender.name
            return live[row].answer(patience, lambda stage: self._stage(f"{name}: {stage}"))
        except ProcessError as failure:
            row.failure = failure
            del live[row]
            return None

    def _judge(self, row: Row, result: Tensor) -> None:
        if self._reference is None:
            if row.contender.is_exact:
                self._reference, row.is_reference = (row.contender, result), True
            else:
                row.error = float("nan")
            return
        expected, least = self._reference[1], least_limit(self._task.dtype)
        row.error = distance(result, expected)
        if row.contender.is_exact:
            row.limit = least if row.error <= least else self._rounding_limit
        else:
            row.psnr = psnr(result, expected)

    @cached_property
    def _rounding_limit(self) -> float | None:
        assert self._reference
        reference, expected = self._reference
        if reference.kind == "eager":
            self._stage("measuring the model's own rounding")
            with suppress(ProcessError), ExitStack() as running:
                processes = self._start(reference, running)
                processes.answer(max(self._timeout, LONGEST_START))
                processes.ask("rounding_limit", expected)
                limit: float = processes.answer(self._timeout)
                return limit
        return None
