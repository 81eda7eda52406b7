"""Traces a function with Dynamo, and hands each graph to a callback that runs in its place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxvae.capture.trace import DynamoGraph
from fxvae.errors import CaptureError, InputError
from fxvae.ir.metadata import type_of
from fxvae.options import Options
from fxvae.pipeline import PartitionedProgram
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dynamo import spare_a_recompile

#: Stands in for one of Dynamo's graphs: takes it and its arguments, and returns its results.
Visitor = Callable[[DynamoGraph, Sequence[Any]], list[Any]]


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
            return visit(dynamo_graph, values)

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


def skip(
    planned: PartitionedProgram, dynamo_graph: DynamoGraph, values: Sequence[Any]
) -> list[Any]:
    """Return results for a graph that is only planned: zeros, or real ones before a graph break."""
    program = planned.captured
    if dynamo_graph.graph_break and program.device.type != "meta":
        return list(fx.Interpreter(dynamo_graph.module).run(*values))
    types = map(type_of, program.outputs[len(program.mutated) :])
    zeros = [torch.zeros((), dtype=t.dtype, device=t.device).expand(t.shape) for t in types]
    return planned.results.build(dynamo_graph.tensors(values), zeros)
