"""Takes a call along its route in one process, for ranks that are only planned or simulated."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.sharded import plain_tensor
from fxvae.capture.trace import DynamoGraph
from fxvae.driver.fit import fit_graph
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.errors import CaptureError, InputError
from fxvae.frontend.audit import Audit
from fxvae.frontend.backend import Backend
from fxvae.frontend.models import models_of
from fxvae.frontend.offloading import LoadedModel, weights_in_place
from fxvae.frontend.ranks import Ranks
from fxvae.frontend.replay import Replay
from fxvae.frontend.route import Route, splitting
from fxvae.frontend.scalars import use_python_scalars
from fxvae.ir.metadata import type_of
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.runtime.choosing import partition_with_choices
from fxvae.runtime.state import State, shards_of
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dispatch import as_plain_tensor, with_torch_function, without_autocast
from fxvae.support._torch.dynamo import spare_a_recompile
from fxvae.support._torch.flex import flex_attention_on_meta
from fxvae.support.group_info import GroupInfo
from fxvae.support.trees import map_tensors


class OfflineRanks(Ranks):
    """``size`` ranks that this process plans for in one call, and that compute nothing.

    A subclass that does more with a graph overrides :meth:`run`, and with a clip :meth:`replay`.
    """

    def __init__(self, size: int, options: Options) -> None:
        self.size, self.options = size, options
        #: The plan of each graph and chunk in the order of the call. A repeat is the same object.
        self.plans: list[PartitionedProgram] = []
        self.remarks: list[str] = []
        #: The subjects that the call has warned of. None if it gives no warnings.
        self.warned: set[str] | None = None
        self._known: dict[Hashable, PartitionedProgram] = {}
        self._state = State((type(self), size), options, self.compile)

    def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a method as ``parallelize`` would, and anything else as ``torch.compile`` would.

        A generator method is run to its end, and its items are returned as an iterator.
        """
        if not callable(fn):
            raise InputError(f"Expected a function such as vae.decode, not {type(fn).__name__}.")
        if isinstance(fn, partial) and not hasattr(fn, "__wrapped__"):
            return self.call(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs})
        if (owner := owner_of(fn)) is None:
            return self.call_function(fn, args, kwargs)
        fn = getattr(fn, "unsplit", fn)  # A method of a parallelized VAE would start a real call.
        route = Route(fn, owner, getattr(fn, "__name__", "call"), self.options, self)
        with self._finding_graphs(fn), as_parallelized(owner):
            result = route.call(args, kwargs, partial(self._splitting, owner))
            return iter(list(result)) if inspect.isgenerator(result) else result

    def call_function(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Call anything as ``torch.compile`` would with the backend alone."""
        fn, name = getattr(fn, "unsplit", fn), getattr(fn, "__name__", type(fn).__name__)
        with self._finding_graphs(fn), self._splitting(None, Audit(name)):
            result = self.traced(fn, Backend(self.options, self))(*args, **kwargs)
            return map_tensors(plain_tensor, result)

    def compile(self, graph: DynamoGraph, options: Options) -> Callable[..., list[Any]]:
        def run(*values: Any) -> list[Any]:
            with with_torch_function():
                admitted = self._state.admit(graph, list(map(as_plain_tensor, values)))
                return self.run(graph, admitted, options)

        return run

    def run(self, graph: DynamoGraph, values: Sequence[Any], options: Options) -> list[Any]:
        """Plan one call of a graph, and return its results."""
        self.plans.append(planned := self.plan(graph, values, self.size, options))
        return self.skip(planned, graph, values)

    def skip(
        self, planned: PartitionedProgram, graph: DynamoGraph, values: Sequence[Any]
    ) -> list[Any]:
        """Return a graph's results: zeros, or real ones where the code after a break may read them.

        A tensor that stays sharded holds all its values in place of a shard.
        """
        program, inputs = planned.captured, graph.tensors(values)
        is_read = (graph.graph_break or graph.is_eager) and program.device.type != "meta"
        if not (program.sharded_inputs or program.sharded_outputs):
            if is_read:
                return list(fx.Interpreter(graph.module).run(*values))
            return blank_results(planned, inputs)
        if is_read:
            constants = torch.nn.Module()
            vars(constants).update(program.constants)
            with without_autocast():
                outputs = fx.Interpreter(constants, graph=program.graph).run(*shards_of(inputs))
        else:
            outputs = [_zeros(type_of(node)) for node in program.outputs]
            for index, place in enumerate(program.mutated):
                outputs[index] = shards_of(inputs)[place].clone()
        return self.finish(planned, inputs, outputs)

    def replay(self, replay: Replay, options: Options) -> Any:
        self.plans += replay.plan_for(self.size, options)
        return map_tensors(lambda x: _zeros(TensorType.of(x)), replay.result)

    def group(self, options: Options) -> GroupInfo:
        return GroupInfo(size=self.size)

    def state(self, options: Options) -> State:
        return self._state

    def remark(self, lines: Sequence[str]) -> None:
        self.remarks += lines

    def plan(
        self, graph: DynamoGraph, values: Sequence[Any], size: int, options: Options
    ) -> PartitionedProgram:
        """Plan a graph once for each kind of call, as real ranks do."""
        key = graph, graph.signature(values), size, id(options)
        if key not in self._known:
            planned = partition_with_choices(graph, values, size, options, is_report=True)
            self._known[key] = fit_graph(planned)
        return self._known[key]

    def finish(
        self, planned: PartitionedProgram, inputs: Sequence[Tensor], outputs: Sequence[Any]
    ) -> list[Any]:
        """Make the results of Dynamo's graph out of its program's outputs."""
        return self._state.finish(planned, inputs, outputs, "")

    @contextmanager
    def _finding_graphs(self, fn: Callable[..., Any]) -> Iterator[None]:
        with flex_attention_on_meta(), explaining_missing_names():
            spare_a_recompile()
            yield
        if not self.plans:
            raise CaptureError(
                f"torch.compile found no graph in {getattr(fn, '__qualname__', fn)}. It runs no "
                "tensor op, or compilation is switched off."
            )

    def _splitting(self, owner: Any, audit: Audit) -> AbstractContextManager[LoadedModel]:
        """A call with no graph is an error here, so the audit need not warn of it."""
        return splitting(owner, replace(audit, expects_graph=False, warned=self.warned))


def owner_of(fn: Callable[..., Any]) -> Any:
    """Return the object whose method ``fn`` is. None for a plain function or a module."""
    if hasattr(fn, "unsplit"):
        return fn.owner  # type: ignore[attr-defined]
    if isinstance(fn, partial) and not hasattr(fn, "__wrapped__"):
        return owner_of(fn.func)
    method = inspect.unwrap(fn, stop=inspect.ismethod)
    owner = method.__self__ if inspect.ismethod(method) else None
    return owner if hasattr(owner, "__dict__") and not isinstance(owner, type) else None


@contextmanager
def as_parallelized(owner: Any) -> Iterator[torch.device | None]:
    """Put a model as it is during a split call, and yield the device that its hooks run on."""
    with ExitStack() as undo:
        if owner is not None:
            undo.callback(use_python_scalars(owner))
        yield undo.enter_context(weights_in_place(models_of(owner))).device


def blank_results(planned: PartitionedProgram, inputs: Sequence[Tensor]) -> list[Any]:
    """Return zeros for the results of a graph that is only planned."""
    outputs = planned.captured.outputs[len(planned.captured.mutated) :]
    return planned.results.build(inputs, [_zeros(type_of(node)) for node in outputs])


def _zeros(type_: TensorType) -> Tensor:
    """Return zeros that take the memory of one element."""
    return torch.zeros((), dtype=type_.dtype, device=type_.device).expand(type_.shape)
