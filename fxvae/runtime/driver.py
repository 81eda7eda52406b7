"""What Dynamo calls in place of its graph: one compiled program for each shape."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae._torch import spare_a_recompile
from fxvae.capture.trace import Source
from fxvae.errors import OptionError
from fxvae.options import Options
from fxvae.pipeline import Partition, partition
from fxvae.plan.digest import digest, plan_digest, program_digest
from fxvae.plan.steps import Rewrite
from fxvae.program import op_name
from fxvae.runtime.agreement import Facts
from fxvae.runtime.caller import Caller, Executable
from fxvae.runtime.fingerprint import fingerprints
from fxvae.runtime.gradients import Gradients
from fxvae.runtime.groups import Team, find_team
from fxvae.runtime.observation import record
from fxvae.runtime.randomness import Generators
from fxvae.runtime.warning import WARNED, warn_once
from fxvae.runtime.wire import schedule_of
from fxvae.targets.cache import compile_once


@dataclass(frozen=True)
class _Planned(Executable):
    partition: Partition


class Driver:
    """Specialising here, not through Dynamo's guards, lets one symbolic graph serve all sizes.

    ``hints`` are warnings by subject, to give if several ranks run the graph.
    """

    def __init__(
        self, source: Source, options: Options, gradients: Gradients, hints: Mapping[str, str]
    ) -> None:
        self._gradients = gradients
        self._hints = hints
        self._source = source
        self._options = options
        self._caller = Caller[_Planned](options, source.weights, is_part=bool(source.graph_break))

    def __call__(self, *args: Any) -> list[Any]:
        team = find_team(self._options.group)
        key, inputs = self._source.signature(args), self._source.tensors(args)
        built, used, returned = self._caller(team, key, inputs, partial(self._build, args, team))
        record(built.partition.plan)
        if self._gradients.are_needed:
            return self._gradients.finish(built.partition, args, used, returned)
        return built.partition.finish(inputs, returned)

    def _build(self, args: Sequence[Any], team: Team, inputs: Sequence[Tensor]) -> _Planned:
        spare_a_recompile()
        check_unbroken(self._source, self._options)
        planned = partition(self._source, args, team.size, self._options)
        warn_of_gathers(planned, self._source, WARNED)
        for subject, hint in self._hints.items() if team.size > 1 else ():
            warn_once(subject, hint)
        if team.rank == 0 and (folder := os.environ.get("FXVAE_DEBUG_DIR")):
            from fxvae.debug.live import write_report

            write_report(folder, planned)
        plan, program = planned.plan, planned.plan.program
        held = [c for c in program.constants.values() if isinstance(c, torch.Generator)]
        generators = Generators(program.device, held) if program.is_random else None
        module = planned.emit(team.rank, team.name)
        run = compile_once(module, inputs, self._options, planned.compile)
        return _Planned(
            run=self._gradients.remembering(run, generators),
            device=program.device,
            facts=_facts(planned) if team.size > 1 else {},
            schedule=schedule_of(plan, team.rank),
            generators=generators,
            partition=planned,
        )


def _facts(planned: Partition) -> Facts:
    program = planned.captured
    constants = fingerprints([c for c in program.constants.values() if isinstance(c, Tensor)])
    return {
        "the traced ops and their arguments": digest([program_digest(program), constants]),
        "the plan": plan_digest(planned.plan),
    }


def check_unbroken(source: Source, options: Options) -> None:
    """Code between two graphs expects whole tensors."""
    if source.graph_break and options.output != "all":
        raise OptionError(
            f'output="{options.output}" needs an unbroken graph, but torch.compile broke it: '
            f'{source.graph_break}. Remove the break, or use output="all".'
        )


def warn_of_gathers(planned: Partition, source: Source, warned: set[str]) -> None:
    """Warn once of each op that makes all ranks repeat work, and of a graph break."""
    steps = planned.plan.steps
    messages = {op_name(s.node): s.reason for s in reversed(steps) if s.rewrite is Rewrite.FALLBACK}
    if source.graph_break and steps[-1].collectives:
        messages["graph break"] = (
            f"A graph break costs an extra gather of whole tensors on every rank: "
            f"{source.graph_break}. TORCH_LOGS=graph_breaks shows where it is."
        )
    for subject, message in messages.items():
        warn_once(subject, message, warned)
