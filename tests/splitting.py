"""Checks a function on simulated ranks against the same function unsplit."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.utils._pytree import tree_leaves

from fxvae.capture.direct import record
from fxvae.driver.fit import fit_graph
from fxvae.driver.partitioned import CapturedGraph
from fxvae.driver.plan import plan_graph
from fxvae.frontend.offline import OfflineRanks, blank_results
from fxvae.frontend.simulation import SimulatedRanks
from fxvae.ir.plan import Rewrite
from fxvae.options import Options
from fxvae.partition.registry import has_rule
from fxvae.report.explanation import Explanation
from fxvae.simplify.local_attention import find_local_attention
from fxvae.support.trees import map_tensors
from tests.targets.schedule.interpreter import interpreted

GRIDS = [(2, 1), (1, 2), (3, 1), (1, 3), (2, 2), (2, 3), (3, 2), (3, 3)]


def ramp(*shape, dtype=torch.float64):
    """Noise on a slope, so that each shard has statistics of its own."""
    x = torch.randn(shape, dtype=dtype)
    return x + torch.linspace(-2, 2, shape[-2])[:, None] + torch.linspace(-1, 1, shape[-1])


def weight(*shape, dtype=torch.float64):
    return torch.nn.Parameter(torch.randn(shape, dtype=dtype), requires_grad=False)


@dataclass
class Outcome:
    result: object
    plan: Explanation
    #: For each graph, what each rank returned.
    returned: list
    partitions: list

    @cached_property
    def _nodes(self):
        return self.plan.to_dict()["nodes"]

    def nodes(self, op):
        return [node for node in self._nodes if op in node["op"]]

    @property
    def exchanges(self):
        """The collectives before the one that gathers the result."""
        steps = (step for each in self.partitions for step in each.plan.steps)
        return sum(len(step.collectives) for step in steps if step.rewrite is not Rewrite.OUTPUT)

    @property
    def stays_sharded(self):
        """Whether the ranks still hold different shards when the graph ends."""
        return "whole" not in map(str, self.partitions[-1].plan.steps[-1].layouts)


def _parsed(grid, options):
    """The number of ranks, and their options. Nothing may fall back unless those say so."""
    ranks = grid if isinstance(grid, int) else grid[0] * grid[1]
    options = {"on_unsupported": "error", **options}
    return ranks, Options.for_ranks(options | ({} if ranks is grid else {"grid": grid}), ranks)


class KeepingOutputs(SimulatedRanks):
    """Simulated ranks that keep what each of them returns, and give no warnings."""

    def __init__(self, size, options):
        super().__init__(size, options)
        self.returned, self.warned = [], None

    def run_all(self, planned, inputs):
        outputs, plan = super().run_all(planned, inputs), planned.plan
        whole = [i for i in range(len(plan.outputs)) if i not in plan.shard_specs]
        # Later code may write to them.
        self.returned.append([[own[i].clone() for i in whole] for own in outputs])
        return outputs


class _Visiting(OfflineRanks):
    def __init__(self, visit, options, fullgraph):
        super().__init__(1, options or Options())
        self._visit, self._fullgraph = visit, fullgraph

    def traced(self, function, backend):
        return torch.compile(function, backend=backend, dynamic=False, fullgraph=self._fullgraph)

    def run(self, graph, values, options):
        self.plans.append(None)
        return self._visit(graph, values)


@torch.no_grad()
def visit_graphs(fn, args, visit, options=None, fullgraph=False):
    """Call ``fn`` as the backend traces it, with ``visit(graph, values)`` for each graph."""
    return _Visiting(visit, options, fullgraph).call_function(fn, args, {})


def skip(planned, graph, values):
    """Results for a graph that is only planned: zeros, or real ones before a graph break."""
    if graph.graph_break and planned.captured.device.type != "meta":
        return list(torch.fx.Interpreter(graph.module).run(*values))
    return blank_results(planned, graph.tensors(values))


@torch.no_grad()
def run_split(fn, *args, grid, **options):
    """Simulate and explain in one trace of Dynamo's, by default with the eager compiler."""
    ranks = KeepingOutputs(*_parsed(grid, {"compiler": "eager", **options}))
    result = ranks.call_function(fn, args, {})
    return Outcome(result, Explanation(ranks.plans), ranks.returned, ranks.plans)


@torch.no_grad()
def run_scheduled(fn, *args, grid, **options):
    """Like ``run_split``, for a function that is one graph, but on the default compiler's path.

    The function is recorded without Dynamo, and the kernels of its schedule are interpreted.
    """
    ranks, parsed = _parsed(grid, {"compiler": "inductor", **options})
    recording = record(fn, args, {}, has_rule, [])
    inputs = recording.inputs
    # As under Dynamo, parameters are the weights, whether or not they are arguments.
    activations = tuple(not isinstance(x, torch.nn.Parameter) for x in inputs)
    program = replace(find_local_attention(recording.program), activations=activations)
    planned = fit_graph(plan_graph(CapturedGraph(program, parsed, recording.results), ranks))
    with interpreted():
        returned = SimulatedRanks(ranks, parsed).run_all(planned, inputs)
    outputs = [own[: len(planned.plan.outputs)] for own in returned]
    real = dict(
        zip(map(id, recording.outputs), planned.results.finish(inputs, outputs[0]), strict=True)
    )
    result = map_tensors(lambda x: real.get(id(x), x), recording.result)
    return Outcome(result, Explanation([planned]), [outputs], [planned])


def check_split(fn, *args, grid, tolerance=1e-11, **options):
    """Every rank gets what one device does, by ``run_split``."""
    return _check(run_split, fn, args, tolerance, grid=grid, **options)


def check_rule(fn, *args, grid, tolerance=1e-11, **options):
    """Every rank gets what one device does, by ``run_scheduled``."""
    return _check(run_scheduled, fn, args, tolerance, grid=grid, **options)


def _check(run, fn, args, tolerance, **options):
    state = torch.get_rng_state()
    with torch.no_grad():
        expected = fn(*(x.clone() if type(x) is torch.Tensor else x for x in args))
    torch.set_rng_state(state)
    outcome = run(fn, *args, **options)
    for actual, wanted in zip(tree_leaves(outcome.result), tree_leaves(expected), strict=True):
        torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    for first, *others in outcome.returned:
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)
    return outcome


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).abs().max() / expected.abs().max()).item()
