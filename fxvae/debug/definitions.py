"""Checks the user's rules that define an op by other ops.

Capture has already replaced the op by its definition, so the ranks would agree with the captured
program even if the definition were wrong. So this runs Dynamo's graph, and computes each such op
both ways.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.decompositions import OVERRIDES, decomposition
from fxvae.capture.trace import DynamoGraph
from fxvae.debug import measure
from fxvae.debug.divergence import locate
from fxvae.debug.numeric import Verdict
from fxvae.debug.origins import Origins
from fxvae.debug.plane import Plane
from fxvae.geometry.layout import Layout
from fxvae.ir.local import Local
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import is_random
from fxvae.runtime.rng import keeping_random_state
from fxvae.runtime.state import shards_of
from fxvae.support._torch.dispatch import OpOverload, TorchDispatchMode, schema_of, tree_leaves

#: A definition rounds in each of its ops, so it may err this many times as much as one op.
_SLACK = 4


def check_definitions(
    source: DynamoGraph, values: Sequence[Any], origins: Origins, tolerance: float | None
) -> Verdict:
    """Compare each defined op with its definition. Inputs and random state do not change."""
    checker = _Checker(source.module, origins, tolerance)
    if OVERRIDES:
        program, inputs = origins.planned.captured, shards_of(source.tensors(values))
        copies = [x.clone() if i in program.mutated else x for i, x in enumerate(inputs)]
        with keeping_random_state(program.device), torch.inference_mode(), _BothWays(checker):
            checker.run(*source.with_tensors(values, copies))
    return checker.verdict


class _BothWays(TorchDispatchMode):
    """Runs each op that has a definition as itself and as that, and has the checker compare."""

    supports_higher_order_operators = True

    def __init__(self, checker: _Checker) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._checker = checker

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_pure = isinstance(op, OpOverload) and not schema_of(op).is_mutable
        definition = decomposition(op, True) if is_pure else None
        defined = definition(*args, **kwargs) if definition else NotImplemented
        result = op(*args, **kwargs)
        if defined is not NotImplemented and not isinstance(defined, Local):
            for actual, expected in zip(tree_leaves(defined), tree_leaves(result), strict=False):
                if isinstance(expected, Tensor) and expected.numel():
                    self._checker.compare(actual, expected)
        return result


class _Checker(fx.Interpreter):
    """Runs Dynamo's graph, and blames each difference on the node that is running."""

    def __init__(self, module: fx.GraphModule, origins: Origins, tolerance: float | None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.verdict = Verdict({}, frozenset(), None)
        self._origins, self._tolerance = origins, tolerance

    def run_node(self, n: fx.Node) -> Any:
        self._running = n
        return super().run_node(n)

    def compare(self, actual: Tensor, expected: Tensor) -> None:
        """Record the error under the last captured node with the same source as the running one."""
        place = info_of(self._running).source
        made = [node for node in self._origins.captured if info_of(node).source == place]
        if any(map(is_random, made)):
            return
        name = made[-1].name if made else self._running.name
        errors = torch.full(expected.shape, torch.inf)
        if actual.shape == expected.shape:
            errors = measure.differences(actual, expected) / (measure.peak(expected) or 1.0)
        limit = _SLACK * measure.rounding(expected) if self._tolerance is None else self._tolerance
        found, worst = None, float(errors.max())
        if worst > limit:
            layout = Layout(tuple(errors.shape), self._origins.planned.plan.grid)
            plane = Plane.of(layout)
            flat = measure.over_plane(errors, layout.shards[0], plane)
            on_all_ranks = dict.fromkeys(range(layout.grid.size), flat)
            cause = "The op's registered rule computes something else, even on one device."
            found = locate(self._running, plane, on_all_ranks, limit, cause)
        wrong = frozenset([name] if found else [])
        self.verdict = self.verdict.merged(Verdict({name: worst}, wrong, found))
