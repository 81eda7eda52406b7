"""Runs the captured program beside the simulated ranks, and compares them node by node.

After each comparison a rank goes on from the original's values. So each error is the node's own:
rounding does not add up, and one wrong node does not make all later ones wrong.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.debug import measure
from fxvae.debug.divergence import Divergence, locate
from fxvae.debug.origins import Origins
from fxvae.debug.plane import Plane
from fxvae.geometry.indices import Region, extents
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Rewrite
from fxvae.ir.program import Program
from fxvae.runtime.rng import keeping_random_state, random_state, set_random_state
from fxvae.runtime.simulator import run_in_lockstep, with_simulated_collectives
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.trees import leaves

aten = torch.ops.aten


@dataclass(frozen=True)
class Verdict:
    """How the ranks did on one graph."""

    #: The largest relative error of each node that was compared, by name.
    errors: dict[str, float]
    #: The names of the nodes whose error is more than rounding.
    wrong: frozenset[str]
    first: Divergence | None

    def then(self, later: Verdict) -> Verdict:
        """With the verdict on a later stage of the pipeline."""
        errors = later.errors | {n: max(e, later.errors.get(n, 0)) for n, e in self.errors.items()}
        return Verdict(errors, self.wrong | later.wrong, self.first or later.first)


@dataclass(eq=False)
class _Check:
    """One tensor of the captured program, which a buffer should hold the tiles of."""

    node: fx.Node
    index: int
    layout: Layout
    reduces: bool
    #: How many ranks have yet to compare.
    waiting: int = 0
    expected: Tensor | None = None
    scale: float = 1.0
    tolerance: float = 0.0
    error: float | None = None
    #: For each wrong rank, its errors over the plane.
    wrong: dict[int, Tensor] = field(default_factory=dict)


def compare(
    origins: Origins, inputs: Sequence[Tensor], tolerance: float | None
) -> tuple[Verdict, Sequence[Tensor]]:
    """Run one graph op by op, on one device and on all ranks. Also returns the former's outputs."""
    planned = origins.planned
    plan = planned.plan
    checks = list(_checks(origins))
    by_buffer: dict[Buffer, list[_Check]] = {}
    for buffer, check in checks:
        by_buffer.setdefault(buffer, []).append(check)
    original = _Original(planned.captured, inputs, [check for _, check in checks], tolerance)
    ranks = [
        _Rank(with_simulated_collectives(planned.emit(rank, "")), rank, by_buffer, original)
        for rank in range(plan.grid.size)
    ]

    with torch.no_grad(), without_autocast():
        runs = [partial(rank.run, *inputs) for rank in ranks]
        run_in_lockstep(runs, plan.program.device, planned.options.timeout)
        outputs = original.finish()

    errors: dict[str, float] = {}
    for _, check in checks:
        if check.error is not None:
            errors[check.node.name] = max(check.error, errors.get(check.node.name, 0.0))
    wrong = [check for _, check in checks if check.wrong]
    found = (locate(c.node, Plane.of(c.layout), c.wrong, c.tolerance) for c in wrong)
    return Verdict(errors, frozenset(c.node.name for c in wrong), next(found, None)), outputs


def _checks(origins: Origins) -> Iterator[tuple[Buffer, _Check]]:
    """In the order of the program. A deferred pad or slice is checked by the node that reads it."""
    for node in origins.captured:
        step = origins.result_step(node)
        if step is None or node.target is aten.empty_strided.default:
            continue
        if step.node.target is aten.reshape.default and not any(step.shards):
            # A layer that ran in fewer dims is checked as it ran, before it gets them back.
            step = next((s for s in origins.steps[node.name] if s.node is step.node.args[0]), step)
        buffers = origins.planned.plan.outputs if node.op == "output" else step.shards
        for index, (buffer, layout) in enumerate(zip(buffers, step.layouts, strict=True)):
            if buffer:
                yield buffer, _Check(node, index, layout, step.rewrite is Rewrite.STATISTICS)


class _Original(fx.Interpreter):
    """Runs only as far as the first rank has come, and keeps a value until the last has passed."""

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        checks: Sequence[_Check],
        tolerance: float | None,
    ) -> None:
        super().__init__(torch.nn.Module(), graph=program.graph)
        self.args_iter = iter(inputs)
        self._constants, self._device, self._tolerance = (
            program.constants,
            program.device,
            tolerance,
        )
        self._state = random_state(program.device)
        self._remaining = iter(program.graph.nodes)
        self._output = program.graph.output_node()
        self._checks: dict[fx.Node, list[_Check]] = {}
        for check in checks:
            self._checks.setdefault(check.node, []).append(check)

    def fetch_attr(self, target: str) -> Any:
        return self._constants[target]

    def expected(self, check: _Check) -> Tensor:
        if check.expected is None:
            with keeping_random_state(self._device):
                self._run_through(check.node)
        assert check.expected is not None
        return check.expected

    def finish(self) -> Sequence[Tensor]:
        """The outputs. The random number generator is left as the original leaves it."""
        self._run_through(self._output)
        return list(self.env[self._output])

    def _run_through(self, last: fx.Node) -> None:
        set_random_state(self._device, self._state)
        for node in self._remaining:
            self.env[node] = self.run_node(node)
            for check in self._checks.get(node, ()):
                if check.waiting:
                    value = leaves(self.env[node], Tensor)[check.index]
                    self._prepare(check, value.reshape(check.layout.shape))
            for dead in self.user_to_last_uses.get(node, ()):
                del self.env[dead]
            if node is last:
                break
        self._state = random_state(self._device)

    def _prepare(self, check: _Check, expected: Tensor) -> None:
        check.expected, check.scale = expected, measure.peak(expected) or 1.0
        check.tolerance = measure.rounding(expected) if self._tolerance is None else self._tolerance
        if check.reduces and check.tolerance and self._tolerance is None:
            # A sum may cancel to nearly nothing, yet it rounds in proportion to its terms.
            terms = self.env[check.node.all_input_nodes[0]]
            epsilon = torch.finfo(torch.promote_types(expected.dtype, torch.float32)).eps
            growth = math.sqrt(terms.numel() / max(expected.numel(), 1))
            check.tolerance += 4 * epsilon * growth * measure.peak(terms) / check.scale


class _Rank(fx.Interpreter):
    def __init__(
        self,
        module: fx.GraphModule,
        rank: int,
        checks: dict[Buffer, list[_Check]],
        original: _Original,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._rank, self._original = rank, original
        self._checks = {
            node: [c for buffer in info_of(node).buffers for c in checks.get(buffer, ())]
            for node in module.graph.nodes
        }
        for check in (check for some in self._checks.values() for check in some):
            check.waiting += 1
        # A generator that the model holds must give each rank what it gives the original.
        copies: dict[int, torch.Generator] = {}
        for name, held in list(vars(module).items()):
            if isinstance(held, torch.Generator):
                setattr(module, name, copies.setdefault(id(held), held.clone_state()))

    def run_node(self, n: fx.Node) -> Any:
        actual = super().run_node(n)
        for check in self._checks[n]:
            expected = self._original.expected(check)
            regions = check.layout.shards[self._rank], check.layout.replicated().shards[self._rank]
            region = next((each for each in regions if extents(each) == actual.shape), None)
            if region is not None and actual.numel():
                actual = self._compare(check, actual, _take(expected, region), region)
            check.waiting -= 1
            if not check.waiting:
                check.expected = None
        return actual

    def _compare(self, check: _Check, actual: Tensor, expected: Tensor, region: Region) -> Tensor:
        """Record the error, and return the tile to go on with."""
        if torch.equal(actual, expected):
            check.error = check.error or 0.0
            return actual
        errors = measure.differences(actual, expected) / check.scale
        worst = float(errors.max())
        check.error = max(worst, check.error or 0.0)
        if worst > check.tolerance:
            check.wrong[self._rank] = measure.over_plane(errors, region, Plane.of(check.layout))
        return torch.empty_like(actual).copy_(expected)


def _take(x: Tensor, region: Region) -> Tensor:
    for dim, indices in enumerate(region):
        if len(indices.runs) == 1:
            x = x.narrow(dim, indices.start, len(indices))
        else:
            x = x.index_select(dim, torch.tensor(list(indices), device=x.device))
    return x
