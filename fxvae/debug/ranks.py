"""Plans each graph and chunk of a call under each set of options, and may run and compare it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.trace import DynamoGraph
from fxvae.debug.definitions import check_definitions, check_replayed_definitions
from fxvae.debug.findings import Run, Variant
from fxvae.debug.numeric import Verdict, compare
from fxvae.debug.origins import Origins
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.errors import InputError
from fxvae.frontend.chunk_size import room_for_chunk
from fxvae.frontend.offline import OfflineRanks
from fxvae.frontend.replay import Replay, obstacle_in
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.runtime.state import shards_of
from fxvae.support.group_info import GroupInfo
from fxvae.support.progress import announce
from fxvae.support.trees import tensors_in


class ComparedRanks(OfflineRanks):
    """Adds the runs of one call to ``variants``, which are some or all of those ``compared``."""

    def __init__(
        self,
        variants: Sequence[Variant],
        compared: Sequence[Variant],
        numeric: bool,
        tolerance: float | None,
    ) -> None:
        # Tiles need a trace whose sizes can change, which serves any other variant too.
        traced = max(variants, key=lambda variant: variant.options.strategy == "overlap")
        super().__init__(variants[0].world_size, traced.options)
        self.state(self.options).ranks = self  # Another call's shards may be for other options.
        self._variants, self._compared = variants, compared
        self._numeric, self._tolerance = numeric, tolerance
        self._origins: dict[int, Origins] = {}
        for variant in variants:
            variant.remarks = self.remarks

    def obstacle(self) -> str | None:
        """Nodes can be compared only if both plans are replays, or neither is."""
        found = [obstacle_in(variant.options) for variant in self._compared]
        if any(found) and not all(found):
            return f"for one of the two plans {next(filter(None, found))}"
        return None

    def room_for_chunk(self, options: Options, device: torch.device) -> int:
        """Nor unless both have the same chunks."""
        groups = ((v.options, GroupInfo(size=v.world_size)) for v in self._compared)
        return min(room_for_chunk(own, device, group) for own, group in groups)

    def run(self, graph: DynamoGraph, values: Sequence[Any], options: Options) -> list[Any]:
        """``options`` are the call's, as they apply to this graph."""
        plans = [
            self.plan(
                graph, values, v.world_size, options if v.options is self.options else v.options
            )
            for v in self._variants
        ]
        self.plans.append(plans[0])
        inputs = self._checked(graph.tensors(values))
        if not self._numeric:
            self._note([self._runs(plans)])
            return self.skip(plans[0], graph, values)
        definitions = check_definitions(graph, values, self._origins_of(plans[0]), self._tolerance)
        runs, outputs = self._compare(self._runs(plans), shards_of(inputs), definitions)
        self._note([runs])
        return self.finish(plans[0], inputs, outputs)

    def replay(self, replay: Replay, options: Options) -> Any:
        inputs = self._checked(replay.inputs)
        result = super().replay(replay, options)
        others = (replay.plan_for(v.world_size, v.options) for v in self._variants[1:])
        steps = list(map(self._runs, zip(self.plans, *others, strict=True)))

        def run(step: int, given: Sequence[Tensor]) -> Sequence[Tensor]:
            known = definitions[steps[step][0].origins]
            steps[step], outputs = self._compare(steps[step], given, known)
            return outputs

        if self._numeric:
            distinct = dict.fromkeys(map(self._origins_of, self.plans))
            definitions = check_replayed_definitions(replay, list(distinct), self._tolerance)
            replay.step_through(run, inputs)
        self._note(steps)
        for variant in self._variants:
            variant.clip = list(map(TensorType.of, replay.call.tensors))
            variant.clip_results = list(map(TensorType.of, tensors_in(result)))
        return result

    def _runs(self, plans: Sequence[PartitionedProgram]) -> list[Run]:
        return [Run(self._origins_of(planned)) for planned in plans]

    def _note(self, steps: Sequence[Sequence[Run]]) -> None:
        """Add some steps of the call, each of which has one run for each variant."""
        for variant, runs in zip(self._variants, zip(*steps, strict=True), strict=True):
            variant.runs += runs

    def _compare(
        self, runs: Sequence[Run], inputs: Sequence[Tensor], definitions: Verdict
    ) -> tuple[list[Run], Sequence[Tensor]]:
        """Return the runs with their verdicts, and the outputs of one device."""
        announce("comparing")
        judged = []
        for origins, _ in runs:
            verdict, outputs = compare(origins, inputs, self._tolerance)
            judged.append(Run(origins, definitions.merged(verdict)))
        return judged, outputs

    def _origins_of(self, planned: PartitionedProgram) -> Origins:
        if id(planned) not in self._origins:
            self._origins[id(planned)] = Origins(planned)
        return self._origins[id(planned)]

    def _checked(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._numeric and any(x.is_meta for x in inputs):
            raise InputError(
                "numeric=True compares values, and tensors on the meta device have none. Pass a "
                "real model and input; a small size will do."
            )
        return inputs
