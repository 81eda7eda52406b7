"""Traces and plans one example call, and maps its graph's inputs and outputs to the call's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxvae.aot import owners, results
from fxvae.aot.arguments import Signature, flatten, stored_type
from fxvae.aot.manifest import GROUP_ALIAS, Files, ProgramEntry, Tree
from fxvae.aot.state import check_stateless, record_with_state, state_of_replay
from fxvae.aot.unrolling import Unroller
from fxvae.capture.results import Sharing
from fxvae.capture.trace import DynamoGraph
from fxvae.driver.fit import fit_graph
from fxvae.driver.partitioned import CapturedGraph, PartitionedProgram
from fxvae.driver.plan import lower_rank, partition, plan_graph
from fxvae.errors import CaptureError, InputError
from fxvae.frontend.offline import OfflineRanks, blank_results
from fxvae.frontend.replay import Replay
from fxvae.ir.digest import digest, plan_digest, program_digest
from fxvae.ir.metadata import type_of
from fxvae.ir.types import TensorType
from fxvae.lower.outline import outline
from fxvae.options import Options
from fxvae.options.choices import Choices
from fxvae.partition.split_dims import with_dims_for
from fxvae.report.summary import warn_of_plan
from fxvae.runtime.choosing import Source, choosing_from
from fxvae.runtime.sync.recovery import Exchange, schedule_of
from fxvae.simplify.local_attention import find_local_attention
from fxvae.support._torch.assignments import without_assignments
from fxvae.support._torch.dispatch import tree_map
from fxvae.support._torch.dynamo import dynamo_errors
from fxvae.support.trees import tensors_in


@dataclass(frozen=True)
class Example:
    """One call that the artifact is to serve."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The same call, as ``flatten`` gives it.
    arguments: dict[str, Tree]
    tensors: list[Tensor]

    @staticmethod
    def of(given: Any, signature: Signature) -> Example:
        """Parse a single argument, a tuple of arguments, or a pair ``(args, kwargs)``."""
        match given:
            case (tuple() as args, dict() as kwargs):
                pass
            case [*args]:
                kwargs = {}
            case _:
                args, kwargs = [given], {}
        # Copy each tensor. Arguments are told apart by identity, so none may appear twice, and the
        # graph must not assume that they share memory just because the example's do.
        args, kwargs = tree_map(_copy_if_tensor, (tuple(args), kwargs))
        return Example(args, kwargs, *flatten(signature.bind(args, kwargs)))


@dataclass(frozen=True)
class TracedExample:
    """An example call and its plan, with the tensors that its graph took and returned."""

    example: Example
    #: That of its one graph, or those of a replay's chunks and deliveries.
    plans: Sequence[PartitionedProgram]
    inputs: list[Tensor]
    #: Placeholders for the graph's outputs. ``result`` is what the function built from them.
    outputs: list[Tensor]
    result: Any
    replay: Replay | None = None

    @property
    def weights(self) -> list[Tensor]:
        """The tensors that are read or returned, but are neither arguments nor graph outputs."""
        others = set(map(id, (*self.example.tensors, *self.outputs)))
        return [x for x in (*self.inputs, *_tensors_in(self.result)) if id(x) not in others]

    def graph(self, rank: int) -> tuple[fx.GraphModule, Sequence[Exchange]]:
        """Return a rank's graph with its bodies outlined, and its collectives in order."""
        if script := self.plans[0].script:
            return Unroller(script.plans, self.inputs, rank).script(script)
        if self.replay:
            return Unroller(self.plans, self.inputs, rank).replay(self.replay)
        (planned,) = self.plans
        module = outline(lower_rank(planned, rank, GROUP_ALIAS), channels_last=False)
        return module, schedule_of(planned.plan, rank)

    def entry(
        self, name_of: Callable[[Tensor], str], written: Sequence[tuple[Files, list[Files]]]
    ) -> ProgramEntry:
        """Describe the call for the manifest, given the files of each rank's graph and bodies."""
        known = {id(x): {"argument": i} for i, x in enumerate(self.example.tensors)}
        known |= {id(x): {"output": i} for i, x in enumerate(self.outputs)}

        def refer(x: Tensor) -> Tree:
            return known.get(id(x)) or {"weight": name_of(x)}

        plan, captured = self.plans[0].plan, self.plans[0].captured
        types = map(type_of, captured.outputs[len(captured.mutated) :])
        if self.replay:
            types = map(TensorType.of, self.outputs)
        digests = ((program_digest(p.captured), plan_digest(p.plan)) for p in self.plans)
        return ProgramEntry(
            arguments=self.example.arguments,
            devices=[x.device.type for x in self.example.tensors],
            grid=list(plan.grid),
            plan_hash=digest(chain.from_iterable(digests)),
            inputs=list(map(refer, self.inputs)),
            mutated=list(captured.mutated),
            outputs=[stored_type(type_.dtype, type_.shape) for type_ in types],
            result=results.describe(self.result, refer),
            random=plan.program.is_random,
            ranks=[files for files, _ in written],
            bodies=[bodies for _, bodies in written],
        )


def trace(
    fn: Callable[..., Any], example: Example, world_size: int, options: Options, warned: set[str]
) -> TracedExample:
    """Plan the example without computing anything or changing the modules that ``fn`` uses.

    ``warned`` collects the warnings given so far, so that several examples give each only once.
    """
    name, models = owners.function_name(fn), list(owners.find_modules(fn).values())
    # An artifact has only ATen ops, and keeps nothing between calls.
    uncached = replace(options, weight_cache="off", state="whole")
    graph_break, failure = dynamo_errors()
    try:
        with choosing_from(Source(Choices())):  # It loads on any device, so no tuning applies.
            traced = _ExportedRanks(fn, example, world_size, uncached).trace()
    except graph_break as error:
        if options.strategy == "overlap":
            raise CaptureError(
                f'Cannot export {name} with strategy="overlap", as it has a graph break: {error}'
            ) from None
        traced = _directly(fn, example, world_size, uncached, models)
    except failure as error:
        raise CaptureError(f"Cannot export {name}: it fails on an example. {error}") from error

    for planned in traced.plans:
        warn_of_plan(planned, warned)
        _check_constants(planned.plan.program.constants.values())
    return traced


class _ExportedRanks(OfflineRanks):
    """Plans an example on the route of a real call: as a replay, or else as one graph of Dynamo's.

    Dynamo also follows calls to NumPy, and sizes that ``strategy="overlap"`` changes.
    """

    runs_python = False

    def __init__(
        self, fn: Callable[..., Any], example: Example, size: int, options: Options
    ) -> None:
        super().__init__(size, options)
        self._fn, self._example = fn, example
        self._assigned: list[str] = []
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._replay: Replay | None = None

    def trace(self) -> TracedExample:
        example = self._example
        with torch.no_grad():
            result = self.call(self._fn, example.args, example.kwargs)
        return TracedExample(example, self.plans, self._inputs, self._outputs, result, self._replay)

    def traced(self, function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
        function = without_assignments(function, self._assigned)
        return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)

    def run(self, graph: DynamoGraph, values: Sequence[Any], options: Options) -> list[Any]:
        check_stateless(self._fn, self._assigned)
        self._inputs = _with_values(graph.tensors(values))
        planned = partition(graph, values, self.size, _at_fixed_sizes(options), Sharing.NONE)
        self.plans.append(planned := fit_graph(planned))
        if set(map(id, graph.read_as_numbers(values))) & set(map(id, self._example.tensors)):
            raise CaptureError(
                "Cannot export a function that reads a tensor argument as a Python number or a "
                "size, as the artifact would keep the example's value. Pass a Python number."
            )
        outputs = blank_results(planned, self._inputs)
        self._outputs = [x for x in outputs if isinstance(x, Tensor)]
        return outputs

    def replay(self, replay: Replay, options: Options) -> Any:
        check_stateless(self._fn, state_of_replay(replay))
        self._inputs, self._replay = _with_values(list(replay.inputs)), replay
        result = super().replay(replay, _at_fixed_sizes(options))
        self._outputs = tensors_in(result)
        return result


def _directly(
    fn: Callable[..., Any],
    example: Example,
    world_size: int,
    options: Options,
    models: Sequence[nn.Module],
) -> TracedExample:
    """Run the function's Python, which passes what only breaks Dynamo's graphs."""
    name = owners.function_name(fn)
    try:
        with torch.no_grad():
            recording, state = record_with_state(fn, example.args, example.kwargs, models)
    except CaptureError as error:
        raise CaptureError(
            f"Cannot export {name}: {str(error).rstrip('.')}. That is a graph break which an "
            "artifact cannot have, as it holds no Python code. Export the parts around it, or use "
            'torch.compile(..., backend="vae_pp").'
        ) from None
    except Exception as error:
        raise CaptureError(f"Cannot export {name}: it fails on an example. {error}") from error
    check_stateless(fn, state)
    assert recording
    inputs, program = _with_values(recording.inputs), find_local_attention(recording.program)
    options = with_dims_for(program, _at_fixed_sizes(options))
    graph = CapturedGraph(program, options, recording.results)
    return TracedExample(
        example,
        [fit_graph(plan_graph(graph, world_size))],
        inputs,
        recording.outputs,
        recording.result,
    )


def _at_fixed_sizes(options: Options) -> Options:
    """Plan for a compiler that gets each body whole, as that of an artifact does."""
    return replace(options, shapes="static")


def _with_values(inputs: list[Tensor]) -> list[Tensor]:
    if any(x.is_meta for x in inputs):
        raise InputError(
            "Cannot export tensors on the meta device, as an artifact holds the weights. Use "
            "the CPU: exporting runs no layer, and the artifact loads on any device."
        )
    return inputs


def _tensors_in(result: Any) -> list[Tensor]:
    found: list[Tensor] = []
    results.describe(result, found.append)
    return found


def _copy_if_tensor(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone(memory_format=torch.contiguous_format)


def _check_constants(constants: Iterable[Any]) -> None:
    """Refuse the constants of a graph that a portable program cannot store."""
    for constant in constants:
        if isinstance(constant, torch.Generator):
            raise CaptureError(
                "Cannot export a function that draws from a torch.Generator. Pass the noise as an "
                "argument, or draw from the global generator."
            )
        if isinstance(constant, fx.GraphModule):
            raise CaptureError(
                "Cannot export an op that has a subgraph, such as torch.cond, or flex_attention "
                "that is not local. "
                'Use torch.compile(..., backend="vae_pp") for this function.'
            )
