"""Checks the user's rules that define an op by other ops.

Capture has already replaced the op by its definition, so the ranks would agree with the captured
program even if the definition were wrong. So this runs Dynamo's graph, or for a replay the
model itself, and computes each such op both ways.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from pathlib import PurePath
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
from fxvae.frontend.replay import Replay
from fxvae.geometry.layout import Layout
from fxvae.ir.local import Local
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import is_random
from fxvae.ir.provenance import source_line
from fxvae.runtime.rng import keeping_random_state
from fxvae.runtime.state import shards_of
from fxvae.support._torch.dispatch import (
    OpOverload,
    TorchDispatchMode,
    schema_of,
    tree_leaves,
    tree_unflatten,
)

#: A definition rounds in each of its ops, so it may err this many times as much as one op.
_SLACK = 4


def check_definitions(
    source: DynamoGraph, values: Sequence[Any], origins: Origins, tolerance: float | None
) -> Verdict:
    """Compare each defined op with its definition. Inputs and random state do not change."""
    checker, interpreter = _Checker(origins, tolerance), _Interpreter(source.module)
    if OVERRIDES:
        program, inputs = origins.planned.captured, shards_of(source.tensors(values))
        copies = [x.clone() if i in program.mutated else x for i, x in enumerate(inputs)]
        both_ways = _BothWays(lambda *pair: checker.compare(interpreter.running, *pair))
        with keeping_random_state(program.device), torch.inference_mode(), both_ways:
            interpreter.run(*source.with_tensors(values, copies))
    return checker.verdict


def check_replayed_definitions(
    replay: Replay, chunks: Sequence[Origins], tolerance: float | None
) -> dict[Origins, Verdict]:
    """Do the same for the distinct chunks of a clip. The first that has an op's line is blamed."""
    checkers = [_Checker(origins, tolerance) for origins in chunks]

    def compare(actual: Tensor, expected: Tensor) -> None:
        frames = reversed(traceback.extract_stack())
        places = (f"{PurePath(frame.filename).name}:{frame.lineno}" for frame in frames)
        checker, node = next((lines[place] for place in places if place in lines), last)
        checker.compare(node, actual, expected)

    if OVERRIDES:
        lines = {source_line(x): (c, x) for c in checkers[::-1] for x in c.origins.captured}
        last = checkers[0], chunks[0].captured[-1]
        args, kwargs = tree_unflatten(replay.call.leaves, replay.call.structure)
        with torch.inference_mode():
            replay.sandbox.run(lambda method: _BothWays(compare).call(method, args, kwargs))
    return {checker.origins: checker.verdict for checker in checkers}


class _BothWays(TorchDispatchMode):
    """Runs each op that has a definition as itself and as that, and compares the two."""

    supports_higher_order_operators = True

    def __init__(self, compare: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._compare = compare

    def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with self:
            fn(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_pure = isinstance(op, OpOverload) and not schema_of(op).is_mutable
        definition = decomposition(op, True) if is_pure else None
        defined = definition(*args, **kwargs) if definition else NotImplemented
        result = op(*args, **kwargs)
        if defined is not NotImplemented and not isinstance(defined, Local):
            for actual, expected in zip(tree_leaves(defined), tree_leaves(result), strict=False):
                if isinstance(expected, Tensor) and expected.numel():
                    self._compare(actual, expected)
        return result


class _Interpreter(fx.Interpreter):
    """Runs Dynamo's graph, and tells which node is running."""

    def run_node(self, n: fx.Node) -> Any:
        self.running, self.extra_traceback = n, False
        return super().run_node(n)


class _Checker:
    """Collects the differences within one graph."""

    def __init__(self, origins: Origins, tolerance: float | None) -> None:
        self.origins, self._tolerance = origins, tolerance
        self.verdict = Verdict({}, frozenset(), None)

    def compare(self, running: fx.Node, actual: Tensor, expected: Tensor) -> None:
        """Record the error under the last captured node with the same source as the running one."""
        place = info_of(running).source
        made = [node for node in self.origins.captured if info_of(node).source == place]
        if any(map(is_random, made)):
            return
        name = made[-1].name if made else running.name
        errors = torch.full(expected.shape, torch.inf)
        if actual.shape == expected.shape:
            errors = measure.differences(actual, expected) / (measure.peak(expected) or 1.0)
        limit = _SLACK * measure.rounding(expected) if self._tolerance is None else self._tolerance
        found, worst = None, float(errors.max())
        if worst > limit:
            layout = Layout(tuple(errors.shape), self.origins.planned.plan.grid)
            plane = Plane.of(layout)
            flat = measure.over_plane(errors, layout.shards[0], plane)
            on_all_ranks = dict.fromkeys(range(layout.grid.size), flat)
            cause = "The op's registered rule computes something else, even on one device."
            found = locate(running, plane, on_all_ranks, limit, cause)
        wrong = frozenset([name] if found else [])
        self.verdict = self.verdict.merged(Verdict({name: worst}, wrong, found))
