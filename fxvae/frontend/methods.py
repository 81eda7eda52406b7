"""The wrapper that replaces a method, such as ``decode``, on a parallelized VAE."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.direct import is_without_values
from fxvae.errors import InputError, OptionError
from fxvae.frontend.audit import Audit, auditing
from fxvae.frontend.frames import Frames, PiecewiseRanks, frames_of
from fxvae.frontend.levels import Form
from fxvae.frontend.models import models_of
from fxvae.frontend.offloading import LoadedModel, like_weights
from fxvae.frontend.ranks import RealRanks
from fxvae.frontend.route import Route, Splitting, in_split_call, splitting
from fxvae.frontend.signatures import signature_of
from fxvae.frontend.streamer import Streamer
from fxvae.options import Options
from fxvae.runtime.dispatch import whole_call
from fxvae.runtime.observation import Observation, observing
from fxvae.support._torch.dispatch import tree_map
from fxvae.workers.queue import REMOVED, Queue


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
        self._fills_blanks = fills_blanks
        self.__signature__ = signature_of(self.unsplit)
        self._is_generator = inspect.isgeneratorfunction(self.unsplit)
        self._options = options
        self._route = Route(self.unsplit, owner, name, options, RealRanks())
        #: For each form that :meth:`frames` has had: its route, and the method that is behind it.
        self._framing: dict[type, tuple[Route, Callable[..., Any]]] = {}
        self._is_removed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not self._is_generator and in_split_call():
            return self.call_unsplit(*args, **kwargs)  # It is part of the calling method's graph.
        return self._call(args, kwargs)

    @property
    def options(self) -> Options:
        return self._options

    def remove(self) -> None:
        """Free all that was compiled. Callers that still hold this get the plain method."""
        self._is_removed = True
        self._route.clear()
        for route, _ in self._framing.values():
            route.clear()

    @torch.compiler.disable(recursive=True)  # type: ignore[untyped-decorator]
    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_removed or is_without_values():
            return self.unsplit(*args, **kwargs)
        if self._is_generator and in_split_call():
            return self.unsplit(*args, **kwargs)  # The calling method runs it under Dynamo.
        result = self._current_route().call(args, kwargs, self._observed())
        return tree_map(functools.partial(_filled, args), result) if self._fills_blanks else result

    def frames(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], queue: Queue, form: Form
    ) -> Frames:
        """Return a generator that makes a call, and yields its pictures in some form."""
        self.__signature__.bind(*args, **kwargs)
        seen = Observation()

        def call() -> Any:
            if self._is_removed:
                raise InputError(REMOVED)
            route = self._current_route() if self._is_generator else self._frames_route(form)
            self._report(seen)
            return route.call(args, kwargs, functools.partial(self._splitting, seen))

        @contextmanager
        def resuming() -> Iterator[None]:
            with whole_call(self._options), observing(seen), auditing(Audit(self._route.title)):
                yield

        return frames_of(call, form, resuming, queue)

    def streamer(self, dim: int) -> Streamer:
        def calling(args: Sequence[Any], kwargs: Mapping[str, Any]) -> AbstractContextManager[Any]:
            if self._is_removed:
                raise InputError("This stream ended with its handle. Parallelize the VAE again.")
            route = self._current_route()
            audit = Audit(route.title, expects_graph=False)
            return route.calling(args, kwargs, self._observed()(audit))

        if self._options.strategy != "exact":
            raise OptionError('A stream is exact, so it cannot take strategy="overlap".')
        streamer = Streamer(lambda: self._route.clips, self._route.title, dim, calling)
        if self._name == "decode":
            streamer.try_model(self.owner, like_weights(models_of(self.owner)))
        return streamer

    def _frames_route(self, form: Form) -> Route:
        method, known = self.unsplit, self._framing.get(type(form))
        if known is None or known[1] != method:
            ranks = PiecewiseRanks(form)
            route = Route(form.after(method), self.owner, self._name, self._options, ranks)
            known = self._framing[type(form)] = route, method
        return known[0]

    def _current_route(self) -> Route:
        if (method := self.unsplit) != self._route.method:  # Its class has been patched.
            self._route = Route(method, self.owner, self._name, self._options, RealRanks())
        return self._route

    def _observed(self) -> Splitting:
        """Report a new call, and return what sets it up."""
        self._report(seen := Observation())
        return functools.partial(self._splitting, seen)

    @contextmanager
    def _splitting(self, seen: Observation, audit: Audit) -> Iterator[LoadedModel]:
        with whole_call(self._options), observing(seen), splitting(self.owner, audit) as model:
            yield model


def _filled(args: Sequence[Any], x: Any) -> Any:
    if not isinstance(x, Tensor) or x.ndim < 4 or len(x):
        return x
    samples = len(args[0]) if args and isinstance(args[0], Tensor) else 1
    return x.new_zeros(samples, *x.shape[1:-2], 1, 1)
