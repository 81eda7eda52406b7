"""Tells the outputs that a traced function returns from those that it only stores."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import fx


def returned_nodes() -> set[fx.Node]:
    """From inside a backend, find the nodes in the value that Dynamo's frame is about to return."""
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import TensorVariable, VariableTracker

    frame = inspect.currentframe()
    while frame and frame.f_code is not OutputGraph.compile_subgraph.__code__:
        frame = frame.f_back
    if frame is None:
        return set()
    tracer, seen = frame.f_locals["tx"], dict[int, Any]()
    # An object that the function has made holds its attributes as pending side effects.
    attributes = tracer.output.side_effects.store_attr_mutations

    def reached(value: Any) -> Iterator[Any]:
        found: list[Any] = []
        VariableTracker.visit(found.append, value, seen)
        for each in found:
            yield each
            if each.source is None or type(each.mutation_type).__name__.endswith("New"):
                yield from reached(attributes.get(each, {}))

    return {x.as_proxy().node for x in reached(tracer.stack[-1:]) if isinstance(x, TensorVariable)}
