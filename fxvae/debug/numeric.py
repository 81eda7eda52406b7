"""Runs the captured program beside the simulated ranks, and compares them node by node.

After each comparison a rank continues from the original's values. So each error is the node's own:
rounding does not accumulate, and one wrong node does not make all later ones wrong.
"""

from __future__ import annotations

import math
from collections import defaultdict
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
from fxvae.debug.winograd import WinogradCheck
from fxvae.geometry.indices import Region, extents
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.plan import Rewrite
from fxvae.ir.program import Program
from fxvae.lower.emit import emit
from fxvae.runtime.rng import keeping_random_state, random_state, set_random_state
from fxvae.runtime.simulator import run_in_lockstep, with_simulated_collectives
from fxvae.support._torch.dispatch import without_autocast
from fxvae.support.trees import leaves

aten = torch.ops.aten


@dataclass(frozen=True)
class Verdict:
    """The outcome of the numeric check on one graph."""

    #: The largest relative error of each node that was compared, by name.
    errors: dict[str, float]
    #: The names of the nodes whose error is more than rounding.
    wrong: frozenset[str]
    first: Divergence | None
    #: For each convolution in a Winograd form, its largest error against the direct one.
    winograd: dict[str, float] = field(default_factory=dict)

    def merged(self, later: Verdict) -> Verdict:
        """Combine this with the verdict on a later stage of the pipeline, or on a later run."""
        errors, forms = _worst(self.errors, later.errors), _worst(self.winograd, later.winograd)
        return Verdict(errors, self.wrong | later.wrong, self.first or later.first, forms)


def _worst(earlier: dict[str, float], later: dict[str, float]) -> dict[str, float]:
    return later | {name: max(error, later.get(name, 0)) for name, error in earlier.items()}


@dataclass(eq=False)
class _Check:
    """The comparison of one tensor of the captured program with the shards in ``buffer``."""

    node: fx.Node
    #: Which of the node's results it is.
    index: int
    buffer: Buffer
    layout: Layout
    reduces: bool
    #: How many ranks have yet to compare.
    waiting: int = 0
    expected: Tensor | None = None
    scale: float = 1.0
    tolerance: float = 0.0
    #: For each wrong rank, its errors over the plane.
    wrong: dict[int, Tensor] = field(default_factory=dict)


def compare(
    origins: Origins, inputs: Sequence[Tensor], tolerance: float | None
) -> tuple[Verdict, Sequence[Tensor]]:
    """Run a graph op by op on one device and on all ranks, and compare. Also return its outputs."""
    planned, plan, checks = origins.planned, origins.planned.plan, list(_checks(origins))
    original = _Original(planned.captured, inputs, checks, tolerance)
    modules = (with_simulated_collectives(emit(planned.plan, r, "")) for r in range(plan.grid.size))
    forms = WinogradCheck(origins)
    runs = [
        partial(_Rank(each, rank, original, forms).run, *_held_by(rank, plan.program, inputs))
        for rank, each in enumerate(modules)
    ]
    with torch.no_grad(), without_autocast():
        run_in_lockstep(runs, plan.program.device, planned.options.timeout)
        outputs = original.finish()
    wrong = [check for check in checks if check.wrong]
    first = next((locate(c.node, Plane.of(c.layout), c.wrong, c.tolerance) for c in wrong), None)
    names = frozenset(check.node.name for check in wrong)
    return Verdict(original.errors, names, first, forms.errors), outputs


def _held_by(rank: int, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Of an input that an earlier graph has left sharded, a rank has only its own region."""
    held = program.sharded_inputs
    return [_take(x, held[i].regions[rank]) if i in held else x for i, x in enumerate(inputs)]


def _checks(origins: Origins) -> Iterator[_Check]:
    """Yield the checks in order. A lazy pad or slice is checked by the node that reads it."""
    for node in origins.captured:
        step = origins.result_step(node)
        if step is None or node.target is aten.empty_strided.default:
            continue
        if step.node.target is aten.reshape.default and not any(step.shards):
            # A layer that was rewritten to fewer dims is checked before the reshape restores them.
            step = next((s for s in origins.steps[node.name] if s.node is step.node.args[0]), step)
        buffers = origins.planned.plan.outputs if node.op == "output" else step.shards
        for index, (buffer, layout) in enumerate(zip(buffers, step.layouts, strict=True)):
            if buffer:
                yield _Check(node, index, buffer, layout, step.rewrite is Rewrite.STATISTICS)


class _Original(fx.Interpreter):
    """Runs the captured program on one device, to give the ranks their expected values.

    To save memory it runs only as far as the fastest rank has come, and keeps a value only until
    the slowest has compared it.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Tensor], checks: list[_Check], limit: float | None
    ) -> None:
        super().__init__(torch.nn.Module(), graph=program.graph)
        self.args_iter = iter(inputs)
        self._constants, self._device, self._tolerance = program.constants, program.device, limit
        self._state = random_state(program.device)
        self._remaining = iter(program.graph.nodes)
        #: The largest error that any rank has found so far, by the name of the node.
        self.errors: dict[str, float] = {}
        #: The checks of each captured node, and those of each buffer.
        self.checks: dict[fx.Node | Buffer, list[_Check]] = defaultdict(list)
        for check in checks:
            self.checks[check.node].append(check)
            self.checks[check.buffer].append(check)

    def fetch_attr(self, target: str) -> Any:
        return self._constants[target]

    def expected(self, check: _Check) -> Tensor:
        if check.expected is None:
            with keeping_random_state(self._device):
                self._run_through(check.node)
        assert check.expected is not None
        return check.expected

    def finish(self) -> Sequence[Tensor]:
        """Run to the end and return the outputs. The random state is then as on one device."""
        self._run_through(output := self.graph.output_node())
        return list(self.env[output])

    def _run_through(self, last: fx.Node) -> None:
        set_random_state(self._device, self._state)
        for node in self._remaining:
            self.env[node] = self.run_node(node)
            for check in self.checks[node]:
                if check.waiting:
                    value = leaves(self.env[node], Tensor)[check.index]
                    self._prepare(check, value.reshape(check.layout.shape))
            for dead in self.user_to_last_uses.get(node, ()):
                del self.env[dead]
            if node is last:
                break
        self._state = random_state(self._device)

    def _prepare(self, check: _Check, expected: Tensor) -> None:
        """Store a check's expected value, and the scale and tolerance of its errors."""
        check.expected, check.scale = expected, measure.peak(expected) or 1.0
        check.tolerance = measure.rounding(expected) if self._tolerance is None else self._tolerance
        if check.reduces and check.tolerance and self._tolerance is None:
            # A sum may cancel to nearly nothing, yet it rounds in proportion to its terms.
            terms = self.env[check.node.all_input_nodes[0]]
            epsilon = torch.finfo(torch.promote_types(expected.dtype, torch.float32)).eps
            growth = math.sqrt(terms.numel() / max(expected.numel(), 1))
            check.tolerance += 4 * epsilon * growth * measure.peak(terms) / check.scale


class _Rank(fx.Interpreter):
    """Runs one rank's graph, and compares each shard with its region of the original's value."""

    def __init__(
        self, module: fx.GraphModule, rank: int, original: _Original, forms: WinogradCheck
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._rank, self._original, self._forms = rank, original, forms
        self._checks = {
            node: [check for buffer in info_of(node).buffers for check in original.checks[buffer]]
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
        self._forms.compare(n, self.env, actual)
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
        """Record the error, and return the shard to continue with."""
        name, worst_of = check.node.name, self._original.errors
        if torch.equal(actual, expected):
            worst_of.setdefault(name, 0.0)
            return actual
        errors = measure.differences(actual, expected) / check.scale
        worst = float(errors.max())
        worst_of[name] = max(worst, worst_of.get(name, 0.0))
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
