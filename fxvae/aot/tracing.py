"""Plans one example call, and finds where its graph's inputs come from and its outputs go."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxvae.aot import owners, results
from fxvae.aot.arguments import Signature, flatten, stored_type
from fxvae.aot.manifest import Files, ProgramEntry, Tree
from fxvae.api.offline import skip, visit_graphs
from fxvae.capture.results import Sharing
from fxvae.capture.trace import DynamoGraph
from fxvae.errors import CaptureError, FxvaeWarning, InputError
from fxvae.ir.digest import digest, plan_digest, program_digest
from fxvae.ir.metadata import type_of
from fxvae.options import Options
from fxvae.pipeline import PartitionedProgram, partition
from fxvae.runtime.warning import warn_of_gathers
from fxvae.support._torch.dispatch import tree_map
from fxvae.support._torch.dynamo import dynamo_errors


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The same call, as ``flatten`` gives it.
    arguments: dict[str, Tree]
    tensors: list[Tensor]

    @staticmethod
    def of(given: Any, signature: Signature) -> Example:
        """From one argument, a tuple of arguments, or a pair of that tuple and the keywords."""
        match given:
            case (tuple() as args, dict() as kwargs):
                pass
            case [*args]:
                kwargs = {}
            case _:
                args, kwargs = [given], {}
        # A tensor's identity tells which argument it is, so none may be there twice. And what
        # the examples share in memory, later calls need not.
        args, kwargs = tree_map(_fresh, (tuple(args), kwargs))
        return Example(args, kwargs, *flatten(signature.bind(args, kwargs)))


@dataclass(frozen=True)
class Traced:
    example: Example
    planned: PartitionedProgram
    inputs: list[Tensor]
    #: Stand-ins for the graph's outputs, and what the function made of them.
    outputs: list[Tensor]
    result: Any

    @property
    def returned(self) -> list[Tensor]:
        found: list[Tensor] = []
        results.describe(self.result, found.append)
        return found

    @property
    def weights(self) -> list[Tensor]:
        """All that is read or returned, and is neither an argument nor computed."""
        others = set(map(id, (*self.example.tensors, *self.outputs)))
        return [x for x in (*self.inputs, *self.returned) if id(x) not in others]

    @property
    def stashed(self) -> int:
        """How many outputs the function keeps to itself, other than by writing in place."""
        nodes, count = self.planned.captured.outputs, len(self.planned.captured.mutated)
        returned = set(map(id, self.returned))
        pairs = zip(nodes[count:], self.outputs, strict=True)
        return sum(id(x) not in returned and node not in nodes[:count] for node, x in pairs)

    def entry(
        self, name_of: Callable[[Tensor], str], ranks: list[Files], bodies: list[list[Files]]
    ) -> ProgramEntry:
        known = {id(x): {"argument": i} for i, x in enumerate(self.example.tensors)}
        known |= {id(x): {"output": i} for i, x in enumerate(self.outputs)}

        def refer(x: Tensor) -> Tree:
            return known.get(id(x)) or {"weight": name_of(x)}

        plan, captured = self.planned.plan, self.planned.captured
        types = map(type_of, captured.outputs[len(captured.mutated) :])
        return ProgramEntry(
            arguments=self.example.arguments,
            devices=[x.device.type for x in self.example.tensors],
            grid=list(plan.grid),
            plan_hash=digest([program_digest(captured), plan_digest(plan)]),
            inputs=list(map(refer, self.inputs)),
            mutated=list(captured.mutated),
            outputs=[stored_type(type_.dtype, type_.shape) for type_ in types],
            result=results.describe(self.result, refer),
            random=plan.program.is_random,
            ranks=ranks,
            bodies=bodies,
        )


def trace(
    fn: Callable[..., Any],
    example: Example,
    modules: Mapping[str, nn.Module],
    world_size: int,
    options: Options,
    warned: set[str],
) -> Traced:
    """Nothing is computed, and ``modules`` stay as they are."""
    visits = []

    def visit(dynamo_graph: DynamoGraph, values: Sequence[Any]) -> list[Any]:
        inputs = dynamo_graph.tensors(values)
        _check_values(inputs)
        planned = partition(dynamo_graph, values, world_size, options, Sharing.NONE)
        _check_constants(planned.plan.program.constants.values())
        warn_of_gathers(planned, dynamo_graph, warned)
        outputs = skip(planned, dynamo_graph, values)
        visits.append((planned, inputs, [x for x in outputs if isinstance(x, Tensor)]))
        return outputs

    name = owners.function_name(fn)
    graph_break, failure = dynamo_errors()
    try:
        with owners.unchanged(modules.values()):
            result = visit_graphs(fn, example.args, visit, example.kwargs, options, fullgraph=True)
    except graph_break as error:
        raise CaptureError(
            f"Cannot export {name}: it has a graph break, and an artifact holds one graph and no "
            "Python code. Remove the break or export the parts around it, or use "
            f'torch.compile(..., backend="vae_pp"), which allows breaks. The cause: {error}'
        ) from None
    except failure as error:
        raise CaptureError(f"Cannot export {name}: it fails on an example. {error}") from error

    (found,) = visits
    traced = Traced(example, *found, result)
    if traced.stashed:
        warnings.warn(
            f"{name} assigns {traced.stashed} of the tensors that it computes to attributes or "
            "globals. The artifact does not: each of its calls starts from their present values.",
            FxvaeWarning,
            stacklevel=2,
        )
    return traced


def _fresh(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone(memory_format=torch.contiguous_format)


def _check_values(inputs: Iterable[Tensor]) -> None:
    if any(x.is_meta for x in inputs):
        raise InputError(
            "Cannot export tensors on the meta device, as an artifact holds the weights. Use the "
            "CPU: exporting runs no layer, and the artifact loads on any device."
        )


def _check_constants(constants: Iterable[Any]) -> None:
    for constant in constants:
        if isinstance(constant, torch.Generator):
            raise CaptureError(
                "Cannot export a function that draws from a torch.Generator. Pass the noise as an "
                "argument, or draw from the global generator."
            )
        if isinstance(constant, fx.GraphModule):
            raise CaptureError(
                "Cannot export an op that has a subgraph, such as torch.cond or flex_attention. "
                'Use torch.compile(..., backend="vae_pp") for this function.'
            )
