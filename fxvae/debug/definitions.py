"""Checks the rules that define an op by other ops.

Capture has already put such a definition in the op's place, so the ranks would agree with the
captured program even if it were wrong. Here Dynamo's graph runs, and each of these ops runs twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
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
from fxvae.geometry.indices import everything
from fxvae.geometry.layout import Layout
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import is_random
from fxvae.runtime.rng import keeping_random_state
from fxvae.support._torch.dispatch import OpOverload, TorchDispatchMode, schema_of, tree_leaves

#: A definition rounds in each of its ops.
_SLACK = 4


def check_definitions(
    source: DynamoGraph, values: Sequence[Any], origins: Origins, tolerance: float | None
) -> Verdict:
    """Leaves the inputs and the default random number generators as they were."""
    checker = _Checker(source.module, origins, tolerance)
    if OVERRIDES:
        program, inputs = origins.planned.captured, source.tensors(values)
        copies = [x.clone() if i in program.mutated else x for i, x in enumerate(inputs)]
        with keeping_random_state(program.device), torch.inference_mode(), _Twice(checker):
            checker.run(*source.with_tensors(values, copies))
    return checker.verdict


class _Twice(TorchDispatchMode):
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
        if defined is not NotImplemented:
            for actual, expected in zip(tree_leaves(defined), tree_leaves(result), strict=False):
                if isinstance(expected, Tensor) and expected.numel():
                    self._checker.compare(actual, expected)
        return result


class _Checker(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, origins: Origins, tolerance: float | None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.verdict = Verdict({}, frozenset(), None)
        self._origins, self._tolerance = origins, tolerance

    def run_node(self, n: fx.Node) -> Any:
        self._running = n
        return super().run_node(n)

    def compare(self, actual: Tensor, expected: Tensor) -> None:
        """The blame goes to the last captured node that came from the same place as the op."""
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
            flat = measure.over_plane(errors, everything(layout.shape), plane)
            found = locate(
                self._running, plane, dict.fromkeys(range(layout.grid.size), flat), limit
            )
            cause = "The op's registered rule computes something else, even on one device."
            found = replace(found, _summary=f"{found}\n{cause}")
        self.verdict = self.verdict.then(
            Verdict({name: worst}, frozenset([name] * bool(found)), found)
        )
