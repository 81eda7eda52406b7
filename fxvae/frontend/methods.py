"""The wrapper that replaces a method, such as ``decode``, on a parallelized VAE."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from fxvae.capture.direct import is_without_values
from fxvae.errors import InputError, OptionError
from fxvae.frontend.audit import Audit, auditing
from fxvae.frontend.clips import Clips
from fxvae.frontend.compiled_function import real_state
from fxvae.frontend.generators import resumed_by
from fxvae.frontend.layers import Layers
from fxvae.frontend.models import models_of, modules_of
from fxvae.frontend.offloading import like_weights, weights_in_place
from fxvae.frontend.replay import Replay, Traced, find_replay
from fxvae.frontend.signatures import signature_of
from fxvae.frontend.stream import Stream
from fxvae.frontend.traces import Trace, Traces
from fxvae.options import Options
from fxvae.runtime.dispatch import whole_call
from fxvae.runtime.observation import Observation, observing, remark
from fxvae.runtime.state import State
from fxvae.runtime.sync.groups import find_group
from fxvae.support._torch.dispatch import tree_map

_is_inside: ContextVar[bool] = ContextVar("in a split call", default=False)


class MethodWrapper:
    """Base of the objects that are set on ``owner`` in place of its method ``name``."""

    def __init__(self, owner: Any, name: str) -> None:
        present = getattr(owner, name)
        self.owner, self._name = owner, name
        method: Callable[..., Any] = getattr(present, "unsplit", present)
        function = inspect.getattr_static(type(owner), name, None)
        is_inherited = isinstance(function, FunctionType) and method == MethodType(function, owner)
        #: None for a method of the class, which is looked up again, as it may be patched later.
        self.own_method = None if is_inherited else method
        functools.update_wrapper(self, method, updated=())  # type: ignore[arg-type]

    @property
    def unsplit(self) -> Callable[..., Any]:
        """The original method, which ``explain``, ``simulate``, ``export`` and ``diff`` trace."""
        if self.own_method is None:
            return MethodType(getattr(type(self.owner), self._name), self.owner)
        return self.own_method

    def call_unsplit(self, *args: Any, **kwargs: Any) -> Any:
        """Call :attr:`unsplit`, in a way that Dynamo can trace."""
        if self.own_method is None:
            return getattr(type(self.owner), self._name)(self.owner, *args, **kwargs)
        return self.own_method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the VAE its own plain method, and not one that runs on our weights."""
        return getattr, (self.owner, self._name)


class SplitMethod(MethodWrapper):
    """Calls a method of ``owner`` compiled, and hands what it observes to ``report``.

    With ``fills_blanks``, a rank that gets no picture gets one black pixel for each sample:
    pipelines cannot post-process an empty batch.
    """

    def __init__(
        self,
        owner: Any,
        name: str,
        options: Options,
        report: Callable[[Observation], None] = lambda _: None,
        fills_blanks: bool = False,
    ) -> None:
        super().__init__(owner, name)
        self._report = report
        self._title = f"{type(owner).__name__}.{name}"
        self._fills_blanks = fills_blanks
        self.__signature__ = signature_of(self.unsplit)
        self._is_generator = inspect.isgeneratorfunction(self.unsplit)
        self._options = options
        self._new_traces = functools.partial(Traces, name=name, options=options)
        self._new_clips = functools.partial(Clips, owner=owner, options=self._options)
        self._method = self.unsplit
        self._traces, self._clips = self._new_traces(self._method), self._new_clips(self._method)
        self._layers = Layers()
        #: It is held for the sake of the gathers that it has compiled.
        self._state: State | None = None
        self._is_removed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not self._is_generator and in_split_call():
            return self.call_unsplit(*args, **kwargs)  # It is part of the calling method's graph.
        return self._call(args, kwargs)

    def remove(self) -> None:
        """Free all that was compiled. Callers that still hold this get the plain method."""
        self._is_removed = True
        self._traces.clear()
        self._clips.clear()
        self._state = None

    @torch.compiler.disable(recursive=True)  # type: ignore[untyped-decorator]
    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_removed or is_without_values():
            return self.unsplit(*args, **kwargs)
        if self._is_generator and in_split_call():
            return self.unsplit(*args, **kwargs)  # The calling method runs it under Dynamo.
        seen, audit = Observation(), Audit(self._title, sees_layers=True)
        with self._calling(args, kwargs, seen, audit) as (args, kwargs):
            way = Traced() if self._is_generator else find_replay(self._clips, args, kwargs)
            if isinstance(way, Replay):
                result = way.run(self._options)
            else:
                remark(way.remarks)
                trace = self._traces.of_call((args, kwargs))
                with self._compiling_layers():
                    result = (self._method if self._is_generator else trace.call)(*args, **kwargs)
                if inspect.isgenerator(result):
                    audit.expects_graph = False
                    return self._items(result, trace, seen)
                result = self._delivered(result)
        return tree_map(functools.partial(_filled, args), result) if self._fills_blanks else result

    def stream(self, dim: int) -> Stream:
        def calling(args: Sequence[Any], kwargs: Mapping[str, Any]) -> AbstractContextManager[Any]:
            if self._is_removed:
                raise InputError("This stream ended with its handle. Parallelize the VAE again.")
            return self._calling(
                args, kwargs, Observation(), Audit(self._title, expects_graph=False)
            )

        if self._options.strategy != "exact":
            raise OptionError('A stream is exact, so it cannot take strategy="overlap".')
        stream = Stream(lambda: self._clips, self._title, dim, calling)
        if self._name == "decode":
            stream.try_model(self.owner, like_weights(models_of(self.owner)))
        return stream

    @contextmanager
    def _calling(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], seen: Observation, audit: Audit
    ) -> Iterator[tuple[Sequence[Any], Mapping[str, Any]]]:
        """Set up a call, and yield its arguments as they are passed on."""
        if (method := self.unsplit) != self._method:  # Its class has been patched.
            self._traces, self._clips = self._new_traces(method), self._new_clips(method)
            self._method = method
        # Dynamo traces again for each way to spell the same arguments, so there is only one.
        bound = signature_of(method).bind(*args, **kwargs)
        bound.apply_defaults()
        self._report(seen)
        with self._splitting(seen, audit) as device:
            given = bound.args, bound.kwargs
            yield given if device is None else send_to_device(given, device)

    def _compiling_layers(self) -> AbstractContextManager[None]:
        return self._layers.compilable(modules_of(models_of(self.owner)))

    def _items(
        self, generator: Generator[Any, Any, Any], trace: Trace, seen: Observation
    ) -> Generator[Any, Any, Any]:
        """Yield a generator's items, each from a split call. In between, the model is plain."""

        def run(step: Callable[[], Any]) -> Any:
            return step()

        compiled = trace.compile(run, self._name)

        def resume(step: Callable[[], Any]) -> Any:
            is_first = seen.explanation is None
            audit = Audit(self._title, sees_layers=True, is_item=True, expects_graph=is_first)
            with self._splitting(seen, audit), self._compiling_layers():
                item, *rest = compiled(step)
                return self._delivered(item), *rest

        return (yield from resumed_by(resume, generator))

    def _delivered(self, result: Any) -> Any:
        if self._options.state == "whole" or self._options.strategy == "overlap":
            return result
        self._state = real_state(find_group(self._options.group), self._options)
        return self._state.delivered(result)

    @contextmanager
    def _splitting(self, seen: Observation, audit: Audit) -> Iterator[torch.device | None]:
        """Set up a split call, and yield the device that hooks would send its arguments to."""
        token = _is_inside.set(True)
        try:
            with (
                whole_call(self._options),
                observing(seen),
                auditing(audit),
                weights_in_place(models_of(self.owner)) as device,
            ):
                yield device
        finally:
            _is_inside.reset(token)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def in_split_call() -> bool:
    """Return whether a split method is running. Under Dynamo: whether the trace is for one."""
    return _is_inside.get()


def _filled(args: Sequence[Any], x: Any) -> Any:
    if not isinstance(x, Tensor) or x.ndim < 4 or len(x):
        return x
    samples = len(args[0]) if args and isinstance(args[0], Tensor) else 1
    return x.new_zeros(samples, *x.shape[1:-2], 1, 1)
