"""Traces a function with Dynamo, and hands each graph to a callback that runs in its place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from fxvae.capture.trace import DynamoGraph
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.errors import CaptureError, InputError
from fxvae.ir.metadata import type_of
from fxvae.options import Options
from fxvae.runtime.state import State, shards_of
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dispatch import as_plain_tensor, with_torch_function, without_autocast
from fxvae.support._torch.dynamo import spare_a_recompile
from fxvae.support._torch.modes import without_function_modes

#: Stands in for one of Dynamo's graphs: takes it and its arguments, and returns its results.
Visitor = Callable[[DynamoGraph, Sequence[Any]], list[Any]]
#: Like a visitor, with the options for that graph, and what wraps its sharded outputs.
Step = Callable[[DynamoGraph, Sequence[Any], Options, State], list[Any]]


@explaining_missing_names()
def visit_graphs(
    fn: Callable[..., Any],
    args: Sequence[Any],
    visit: Visitor,
    kwargs: Mapping[str, Any] | None = None,
    options: Options | None = None,
    *,
    fullgraph: bool = False,
    grad: bool = False,
) -> Any:
    """Call ``fn(*args)``, with ``visit`` in place of each graph of Dynamo's."""
    if not callable(fn):
        raise InputError(f"Expected a function such as vae.decode, not {type(fn).__name__}.")
    fn = getattr(fn, "unsplit", fn)  # A method of a parallelized VAE would start a real call.
    visits, is_overlap = 0, bool(options and options.strategy == "overlap")

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        spare_a_recompile()
        dynamo_graph = DynamoGraph(module, example_inputs, resizable=is_overlap)

        def run(*values: Any) -> list[Any]:
            nonlocal visits
            visits += 1
            with with_torch_function(), without_function_modes():
                return visit(dynamo_graph, list(map(as_plain_tensor, values)))

        return run

    spare_a_recompile()
    with torch.set_grad_enabled(grad):
        compiled = torch.compile(fn, backend=backend, dynamic=False, fullgraph=fullgraph)
        result = compiled(*args, **kwargs or {})
    if not visits:
        raise CaptureError(
            f"torch.compile found no graph in {getattr(fn, '__qualname__', fn)}. It runs no tensor "
            "op, or compilation is switched off."
        )
    return result


def with_state(ranks: Hashable, options: Options, step: Step) -> Visitor:
    """Return a visitor that hands ``step`` each graph, and each eager op on a sharded tensor."""

    def run(graph: DynamoGraph, own: Options, *values: Any) -> list[Any]:
        return step(graph, state.admit(graph, values), own, state)

    state = State(ranks, options, lambda graph, own: partial(run, graph, own))
    return lambda graph, values: run(graph, options, *values)


def skip_with_state(
    planned: PartitionedProgram, dynamo_graph: DynamoGraph, values: Sequence[Any], state: State
) -> list[Any]:
    """Like :func:`skip`. A tensor that stays sharded holds all its values in place of a shard."""
    program, inputs = planned.captured, dynamo_graph.tensors(values)
    if not (program.sharded_inputs or program.sharded_outputs):
        return skip(planned, dynamo_graph, values)
    if (dynamo_graph.graph_break or dynamo_graph.is_eager) and program.device.type != "meta":
        constants = torch.nn.Module()
        vars(constants).update(program.constants)
        with without_autocast():
            outputs = fx.Interpreter(constants, graph=program.graph).run(*shards_of(inputs))
    else:
        outputs = list(map(_zeros, program.outputs))
        for index, place in enumerate(program.mutated):
            outputs[index] = shards_of(inputs)[place].clone()
    return state.finish(planned, inputs, outputs, "")


def _zeros(node: fx.Node) -> torch.Tensor:
    type_ = type_of(node)
    return torch.zeros((), dtype=type_.dtype, device=type_.device).expand(type_.shape)


def skip(
    planned: PartitionedProgram, dynamo_graph: DynamoGraph, values: Sequence[Any]
) -> list[Any]:
    """Return results for a graph that is only planned: zeros, or real ones before a graph break."""
    program = planned.captured
    if dynamo_graph.graph_break and program.device.type != "meta":
        return list(fx.Interpreter(dynamo_graph.module).run(*values))
    zeros = list(map(_zeros, program.outputs[len(program.mutated) :]))
    return planned.results.build(dynamo_graph.tensors(values), zeros)
