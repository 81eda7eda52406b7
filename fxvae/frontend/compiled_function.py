"""The function that Dynamo calls in place of its graph."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fxvae.capture.sharded import sharded_among
from fxvae.capture.trace import DynamoGraph
from fxvae.driver.plan import capture_graph, possible_sharing
from fxvae.errors import InputError
from fxvae.frontend.audit import note_graph
from fxvae.frontend.derivatives import CONTROLLER_HAS_NO_BACKWARD, refusing_backward
from fxvae.ir.program import Program
from fxvae.options import Options
from fxvae.partition.registry import has_rule
from fxvae.runtime.autograd import attach
from fxvae.runtime.choosing import graph_with_choices
from fxvae.runtime.dispatch import Call, Dispatcher
from fxvae.runtime.loading import ControlledGroup, Loaded, load
from fxvae.runtime.observation import record
from fxvae.runtime.state import State, shards_of
from fxvae.runtime.switches import planned_switch
from fxvae.runtime.sync.consistency import sync_call
from fxvae.runtime.sync.groups import find_group
from fxvae.support import progress
from fxvae.support._torch.dynamo import spare_a_recompile
from fxvae.support.group_info import GroupInfo
from fxvae.support.once import warn_once


class CompiledFunction:
    """Plans and compiles one of Dynamo's graphs for each set of input shapes, and runs it.

    A plan needs fixed sizes. They are fixed here and not by Dynamo's guards, so a graph that Dynamo
    has made symbolic needs no new Dynamo trace for a new size. It is still captured and planned
    again. ``hints`` are warnings by subject, to give if several ranks run the graph.
    """

    def __init__(
        self, dynamo_graph: DynamoGraph, options: Options, hints: Mapping[str, str]
    ) -> None:
        self._hints = hints
        self._state: State | None = None
        self._dynamo_graph = dynamo_graph
        self._options = options
        self._dispatcher = Dispatcher[Loaded](
            options, dynamo_graph.weights, has_graph_break=bool(dynamo_graph.graph_break)
        )

    def __call__(self, *args: Any) -> list[Any]:
        group = find_group(self._options.group)
        if self._state is None or self._state.ranks != group:
            self._state = real_state(group, self._options)
        if isinstance(group, ControlledGroup):
            self._dynamo_graph.trains = False
        state = self._state
        try:
            args = tuple(state.admit(self._dynamo_graph, args))
        except InputError:  # The call that spoilt the state may have failed on this rank alone.
            with sync_call(group, self._options.timeout):
                raise
        key, inputs = self._dynamo_graph.signature(args), self._dynamo_graph.tensors(args)
        sharded = {i: x.shards for i, x in sharded_among(inputs).items()}
        key += planned_switch(), *(each.local.stride() for each in sharded.values())
        names = {i: f"result {each.identity}" for i, each in sharded.items()}
        build, trace = partial(self._build, args, group), partial(self._trace, args, group)
        built, returned, call = self._dispatcher(
            Call(
                group,
                key,
                shards_of(inputs),
                build,
                trace,
                names,
                may_fit=not self._dynamo_graph.trains,
            )
        )
        planned = built.planned
        record(planned)
        if planned.role == "graph":
            note_graph(built.summary)
        if built.backward is None:
            results = state.finish(planned, inputs, returned, call)
            if self._dynamo_graph.records_gradients:
                return self._without_backward(results, inputs, planned.captured.mutated)
            return results
        count = len(planned.plan.outputs)
        outputs, saved = returned[:count], returned[count + bool(built.schedule) :]
        return attach(planned, inputs, outputs, saved, built.backward)

    def _without_backward(
        self, results: Sequence[Any], inputs: Sequence[Tensor], mutated: Sequence[int]
    ) -> list[Any]:
        """Give all that would have a history on one device one whose backward raises."""
        graph = self._dynamo_graph
        refuse = partial(refusing_backward, inputs=inputs, message=CONTROLLER_HAS_NO_BACKWARD)
        with torch.enable_grad():
            for x in (inputs[place] for place in mutated if graph.wanted_gradients[place]):
                if not (x.is_leaf and x.requires_grad):
                    x.copy_(refuse(x.detach().clone()))
            pairs = zip(results, graph.differentiable, strict=True)
            return [refuse(x) if has_history else x for x, has_history in pairs]

    def _trace(self, args: Sequence[Any], group: GroupInfo) -> Program:
        sharing = possible_sharing(self._dynamo_graph, group.size, self._options)
        return self._dynamo_graph.capture(args, has_rule, sharing)[0]

    def _build(
        self, args: Sequence[Any], group: GroupInfo, options: Options, inputs: Sequence[Tensor]
    ) -> Loaded:
        spare_a_recompile()
        with progress.logged() if group.rank == 0 else nullcontext():
            graph = capture_graph(self._dynamo_graph, args, group.size, options)
            for subject, hint in self._hints.items() if group.size > 1 else ():
                warn_once(subject, hint)
            return load(graph_with_choices(graph, group), group, inputs)


def real_state(group: GroupInfo, options: Options) -> State:
    """Return what serves the sharded tensors of a process group, for calls with these options."""
    key = group, repr(options)
    if (state := _states.get(key)) is None:
        state = _states[key] = State(group, options, partial(CompiledFunction, hints={}))
    return state


_states: WeakValueDictionary[Hashable, State] = WeakValueDictionary()
