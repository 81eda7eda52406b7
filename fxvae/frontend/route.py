"""The route of a call: how a model's method becomes graphs or chunks for some ranks.

Real calls take it, and so do ``explain``, ``simulate``, ``diff`` and ``export``. They differ only
in the :class:`Ranks` at its end, so what is shown is what runs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fxvae.capture.sharded import plain_tensor
from fxvae.frontend.audit import Audit, auditing
from fxvae.frontend.backend import Backend
from fxvae.frontend.clips import Clips
from fxvae.frontend.deferral import Deferrer, is_worth_trying
from fxvae.frontend.generators import resumed_by
from fxvae.frontend.layers import Layers
from fxvae.frontend.models import models_of
from fxvae.frontend.offloading import LoadedModel, weights_in_place
from fxvae.frontend.ranks import Ranks
from fxvae.frontend.replay import Replay, Traced, find_replay, find_stream
from fxvae.frontend.signatures import Arguments, Binder
from fxvae.frontend.traces import Trace, Traces
from fxvae.options import Options
from fxvae.runtime.choosing import chosen_passes
from fxvae.runtime.state import State
from fxvae.support._torch.dynamo import describe_refusal, dynamo_errors
from fxvae.support.trees import map_tensors

#: Sets up a call, or one item of a generator, by :func:`splitting` and whatever else it needs.
Splitting = Callable[[Audit], AbstractContextManager[LoadedModel]]

_is_inside: ContextVar[bool] = ContextVar("in a split call", default=False)
_DEFERRED = "Each call first runs the model's Python without values, to pass a graph break:"


class Route:
    """Makes the calls of one ``method`` of ``owner``, and keeps their traces and recordings."""

    def __init__(
        self, method: Callable[..., Any], owner: Any, name: str, options: Options, ranks: Ranks
    ) -> None:
        self.method, self._owner, self._name = method, owner, name
        self._options, self._ranks = options, ranks
        self.title = f"{type(owner).__name__}.{name}"
        self._is_generator = inspect.isgeneratorfunction(method)
        self._keeps_state = options.state == "sharded" and options.strategy == "exact"
        #: Whether the option ``output`` applies after the call, which may then have graph breaks.
        self._delivers_late = self._keeps_state and options.output != "all"
        of_graphs = replace(options, output="all") if self._delivers_late else options
        self._traces = Traces(method, name, partial(Backend, of_graphs, ranks, self._delivers_late))
        self.clips = Clips(method, owner, options)
        self._deferrer = Deferrer(method, owner, partial(ranks.compile, options=of_graphs))
        self._binder, self._layers = Binder(method), Layers()
        #: It is held for the sake of the gathers that it has compiled.
        self._state: State | None = None

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], around: Splitting) -> Any:
        """Replay a long clip from the chunks of a short one. Trace any other call with Dynamo."""
        audit, ranks = Audit(self.title, sees_layers=True), self._ranks
        bound = self._binder.bind(args, kwargs)
        with around(audit) as model:
            args, kwargs = model.placed(bound)
            way = self._way(model, args, kwargs)
            ranks.remark(way.remarks)
            if isinstance(way, Replay):
                return ranks.replay(way, self._options)
            trace = self._traces.of_call((args, kwargs))
            result = self._traced(trace, model, args, kwargs)
            if inspect.isgenerator(result):
                audit.expects_graph = False
                return self._items(result, trace, around, has_run=bool(audit.graphs))
            return self._delivered(result)

    @contextmanager
    def calling(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        context: AbstractContextManager[LoadedModel],
    ) -> Iterator[Arguments]:
        """Enter a call's context, and yield its arguments as they are passed on."""
        bound = self._binder.bind(args, kwargs)
        with context as model:
            yield model.placed(bound)

    def clear(self) -> None:
        """Free all that was traced and compiled."""
        self._traces.clear()
        self.clips.clear()
        self._deferrer.clear()
        self._state = None

    def _way(
        self, model: LoadedModel, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Replay | Traced:
        if self._is_generator:
            return Traced()
        clips, ranks, keeps = self.clips, self._ranks, self._ranks.keeps_replays
        way = find_replay(clips, model.modules, args, kwargs, ranks.obstacle, keeps=keeps)
        if isinstance(way, Traced) and ranks.wants_pieces:
            way = find_stream(clips, model.modules, args, kwargs) or way
        if isinstance(way, Traced):
            return way
        options = self._options
        if passes := chosen_passes(way.plan.chunks[0], options, ranks.group(options)):
            return way.joined(clips.memo, most=passes)
        return way.joined(clips.memo, ranks.room_for_chunk(options, way.call.tensors[0].device))

    def _traced(
        self, trace: Trace, model: LoadedModel, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Make a call as one graph of Dynamo's, or else as a deferred one, or else as several."""
        if self._is_generator:
            return self.method(*args, **kwargs)
        if not (self._ranks.runs_python and self._options.strategy == "exact"):
            return self._with_breaks(trace, model, args, kwargs)
        if (cause := trace.first_break) is None:
            try:
                return trace.call_unbroken(*args, **kwargs)
            except dynamo_errors() as refusal:  # Any that is no break comes again below.
                cause = describe_refusal(refusal)
        tries = trace.defers and is_worth_trying(model.modules, args, kwargs)
        run = self._deferrer.defer(model.modules, args, kwargs) if tries else None
        if run:
            self._ranks.remark([f"{_DEFERRED} {cause}."])
            result = run()
        else:
            result = self._with_breaks(trace, model, args, kwargs)
        # Only a call that succeeds has a say. One that fails may have done so on one rank alone.
        trace.first_break = cause
        if tries and not run:
            trace.defers = False
        return result

    def _with_breaks(
        self, trace: Trace, model: LoadedModel, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        with self._layers.compilable(model.modules):
            return trace.call(*args, **kwargs)

    def _items(
        self, generator: Generator[Any, Any, Any], trace: Trace, around: Splitting, has_run: bool
    ) -> Generator[Any, Any, Any]:
        """Yield a generator's items, each from a split call. In between, the model is plain."""

        def run(step: Callable[[], Any]) -> Any:
            return step()

        compiled = trace.compile(run, self._name)

        def resume(step: Callable[[], Any]) -> Any:
            nonlocal has_run
            audit = Audit(self.title, sees_layers=True, is_item=True, expects_graph=not has_run)
            with around(audit) as model, self._layers.compilable(model.modules):
                item, *rest = compiled(step)
                has_run |= bool(audit.graphs)
                return self._delivered(item), *rest

        return (yield from resumed_by(resume, generator))

    def _delivered(self, result: Any) -> Any:
        """Return a result in plain tensors, which are where the option ``output`` says."""
        if self._delivers_late:
            self._state = self._ranks.state(self._options)
            return map_tensors(partial(self._state.gather, output=self._options.output), result)
        return map_tensors(plain_tensor, result) if self._keeps_state else result


@contextmanager
def splitting(owner: Any, audit: Audit) -> Iterator[LoadedModel]:
    """Set up a split call of one of ``owner``'s methods."""
    token = _is_inside.set(True)
    try:
        with auditing(audit), weights_in_place(models_of(owner)) as model:
            yield model
    finally:
        _is_inside.reset(token)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def in_split_call() -> bool:
    """Return whether a split method is running. Under Dynamo: whether the trace is for one."""
    return _is_inside.get()
