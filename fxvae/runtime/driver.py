"""What Dynamo calls in place of its graph: one compiled program for each shape."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxvae._torch import spare_a_recompile, without_autocast
from fxvae.capture.trace import Source
from fxvae.errors import FxvaeWarning, OptionError
from fxvae.options import Options
from fxvae.pipeline import Partition, partition
from fxvae.plan.steps import Rewrite
from fxvae.program import op_name
from fxvae.runtime.groups import Team, find_team
from fxvae.targets import Runner


class Driver:
    """Specialising here, not through Dynamo's guards, lets one symbolic graph serve all sizes."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._programs: dict[Hashable, tuple[Partition, Runner]] = {}
        self._warned: set[str] = set()

    def __call__(self, *args: Any) -> list[Any]:
        team = find_team(self._options.group)
        key = team, self._source.signature(args)
        if key not in self._programs:
            self._programs[key] = self._prepare(args, team)
        planned, run = self._programs[key]
        inputs = self._source.tensors(args)
        with torch.no_grad(), without_autocast():
            returned: Sequence[Tensor] = run(*inputs)
        return planned.finish(inputs, returned)

    def _prepare(self, args: Sequence[Any], team: Team) -> tuple[Partition, Runner]:
        spare_a_recompile()
        check_unbroken(self._source, self._options)
        planned = partition(self._source, args, team.size, self._options)
        warn_of_gathers(planned, self._source, self._warned)
        module = planned.emit(team.rank, team.name)
        return planned, planned.compile(module, self._source.tensors(args))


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
    for subject in messages.keys() - warned:
        warned.add(subject)
        warnings.warn(messages[subject], FxvaeWarning, stacklevel=2)
