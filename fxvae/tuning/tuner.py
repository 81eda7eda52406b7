"""Takes each call through the stages of tuning, within a budget of time, and keeps its winners."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.options.choices import Choices
from fxvae.report.measured import measured_choices
from fxvae.runtime.choosing import note_new_records
from fxvae.runtime.devices import on_threads, threads_each
from fxvae.runtime.loading import ControlledGroup
from fxvae.runtime.records import TunedCall, add_record, prepare_folder
from fxvae.runtime.rng import keeping_random_state
from fxvae.runtime.sync.groups import find_group
from fxvae.support.messages import counted
from fxvae.support.trees import tensors_in
from fxvae.tuning.bar import OnProgress
from fxvae.tuning.candidates import Candidate, candidates
from fxvae.tuning.figures import device_figures, link_figures
from fxvae.tuning.jury import Jury
from fxvae.tuning.layers import Kind, kinds_of, measure_rates
from fxvae.tuning.outcome import Tuning
from fxvae.tuning.search import Search, Winner
from fxvae.tuning.trials import Subject

#: How far a call's tuning has come as each stage begins.
_FIGURES, _LAYERS, _PLANS, _LAST_MATCH = 0.15, 0.2, 0.5, 0.95
#: The share of a call's remaining time that its layers may take.
_FOR_LAYERS = 0.4


class Tuner:
    """Tunes ``count`` calls of the method ``name``, which share ``budget`` seconds.

    A step that has begun is finished, and each call is at least compiled and timed as it is.
    """

    def __init__(
        self, name: str, options: Options, count: int, budget: float, on_progress: OnProgress
    ) -> None:
        self._name, self._options, self._on_progress = name, options, on_progress
        self._count, self._done, self._end = count, 0, time.monotonic() + budget
        self._jury = jury = Jury(find_group(options.group), options.timeout)
        self._figures: dict[str, float] = {}
        jury.require_same({"the kind of call": f"tuning {counted(count, 'call')} of {name}"})
        jury.on_first(lambda: str(prepare_folder()))

    def tune(self, subject: Subject) -> Tuning:
        now, options, jury = time.monotonic(), self._options, self._jury
        deadline, skipped = now + (self._end - now) / (self._count - self._done), list[str]()

        def begin(stage: str, fraction: float) -> bool:
            jury.poll(partial(self._show, stage, fraction))
            if not (has_time := jury.is_before(deadline)):
                skipped.append(stage)
            return has_time

        jury.poll(partial(self._show, "the untuned call", 0))
        search = Search(subject, options, jury, deadline)
        if not self._figures and begin("the device's figures", _FIGURES):
            self._figures = self._measure_figures(subject)

        every_kind = kinds_of(search.untuned.plans)
        rates = jury.verdict(partial(self._measure_layers, every_kind, subject, deadline))
        kinds = [kind for kind in every_kind if kind.name_in(kind.candidates[0]) in rates]
        rejected = jury.on_first(lambda: {k: why for x in kinds for k, why in x.rejections.items()})
        if untimed := len(every_kind) - len(kinds):
            skipped.append(f"{counted(untimed, 'kind')} of layer")

        found = Choices(figures=self._figures, rates=rates)
        own = candidates(options, search.untuned.partitions, kinds, found)
        listed = jury.on_first(lambda: list(own))
        for number, (title, changes, wins_ties) in enumerate(listed):
            if begin(title, _PLANS + number / len(listed) * (_LAST_MATCH - _PLANS)):
                search.consider(Candidate(title, Choices.parse_fields(changes), wins_ties))

        jury.poll(partial(self._show, "the best plan", _LAST_MATCH))
        winner = search.winner()
        choices, file = self._keep(winner, rates, kinds, search.programs, subject.device)
        self._done += 1
        jury.poll(partial(self._show, "done", 0))
        arguments = ", ".join(str(TensorType.of(x)) for x in tensors_in(subject.example))
        return Tuning(
            f"{self._name}({arguments})",
            winner.untuned_seconds,
            winner.seconds,
            measured_choices(winner.trial.taking(choices)),
            rejected | search.rejected,
            skipped,
            file,
        )

    def _show(self, stage: str, fraction: float) -> None:
        self._on_progress(f"tuning: {stage}", (self._done + fraction) / self._count)

    def _measure_figures(self, subject: Subject) -> dict[str, float]:
        _, _, device, dtype = subject
        links = link_figures(self._options, dtype, device, self._jury.group)

        def measure() -> dict[str, float]:
            with self._probing(device):
                return device_figures(self._options, dtype, device) | links

        return dict(self._jury.verdict(measure))

    def _measure_layers(
        self, kinds: Sequence[Kind], subject: Subject, deadline: float
    ) -> dict[str, float]:
        """Peers all measure, so that they load a shared machine as they do in a call."""
        now, rates = time.monotonic(), dict[str, float]()
        options = replace(self._options, hardware="auto", choices=Choices(figures=self._figures))
        usual_rate = options.hardware_for(subject.device.type).multiply_adds_per_second
        for number, kind in enumerate(kinds):
            if time.monotonic() > now + _FOR_LAYERS * (deadline - now):
                break
            fraction = _LAYERS + number / len(kinds) * (_PLANS - _LAYERS)
            self._show(f"layer {number + 1} of {len(kinds)}", fraction)
            with self._probing(subject.device):
                rates |= measure_rates(kind, self._options, usual_rate)
        return rates

    def _keep(
        self,
        winner: Winner,
        rates: dict[str, float],
        kinds: Sequence[Kind],
        programs: set[str],
        device: torch.device,
    ) -> tuple[Choices, Path]:
        """Write the winner to the first rank's disk, and have all ranks plan anew from there."""
        group, choices = self._jury.group, replace(winner.choices, rates=rates)
        predicted = winner.trial.predicted_seconds(choices)
        choices = replace(choices, correction=winner.seconds / predicted)
        call = TunedCall(frozenset(programs), choices)
        is_banded = any(each.script for each in winner.trial.partitions)
        typical = [kind.name for kind in kinds if kind.is_typical and not is_banded]

        file = self._jury.on_first(lambda: str(add_record(device, group.size, call, typical)))
        note_new_records(group)
        return choices, Path(file)

    @contextmanager
    def _probing(self, device: torch.device) -> Iterator[None]:
        """Run probes as a rank would, and leave the random numbers that all trials must draw."""
        group = self._jury.group
        threads = threads_each(group.size) if isinstance(group, ControlledGroup) else None
        with on_threads(threads), keeping_random_state(device):
            yield
