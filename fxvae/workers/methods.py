"""What the leader's callers hold: methods, streams and generators that make requests."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.direct import is_pretending
from fxvae.errors import FxvaeError, GroupError, InputError
from fxvae.frontend.derivatives import refusing_backward
from fxvae.frontend.methods import MethodWrapper, in_split_call
from fxvae.frontend.models import models_of
from fxvae.frontend.signatures import signature_of
from fxvae.frontend.stream import STATE_LOST, Stream
from fxvae.runtime.dispatch import refuse_tangents
from fxvae.runtime.observation import Observation, observing
from fxvae.support.trees import map_tensors, tensors_in
from fxvae.workers.part import Action, Returned
from fxvae.workers.requests import Requests

_NO_DERIVATIVES = (
    "A leader's calls record no gradients. To train, let every rank call: torchrun, without "
    'inputs="leader" and devices.'
)


class LeaderMethod(MethodWrapper):
    """Replaces a method on every rank. Only the leader has ``requests``, and may call it."""

    def __init__(
        self,
        owner: Any,
        name: str,
        requests: Requests | None,
        report: Callable[[Observation], None],
    ) -> None:
        super().__init__(owner, name)
        self.__signature__ = signature_of(self.unsplit)
        self._requests, self._report = requests, report
        self._is_removed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if in_split_call():
            return self.call_unsplit(*args, **kwargs)  # It is part of the calling method.
        return self._call(args, kwargs)

    def submit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Future[Any]:
        # The caller goes on, and may well write its next latents into the same memory.
        args, kwargs = map_tensors(Tensor.clone, (args, kwargs))
        future: Future[Any] = self._request(self._queue().submit, args, kwargs)
        return future

    def stream(self, dim: int) -> Stream:
        requests = self._queue()
        number = requests.call(Action("stream", self._name), [dim])
        return _LeaderStream(self.owner, requests, number, self._report)

    def remove(self) -> None:
        self._is_removed = True

    @torch.compiler.disable(recursive=True)  # type: ignore[untyped-decorator]
    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_removed or is_pretending():
            return self.unsplit(*args, **kwargs)
        return self._request(self._queue().call, args, kwargs)

    def _request(self, send: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        signature_of(self.unsplit).bind(*args, **kwargs)
        finish = partial(self._finish, seen := Observation(), _sources(self.owner, args, kwargs))
        with observing(seen):
            return send(Action("call", self._name), args, kwargs, finish)

    def _finish(self, seen: Observation, sources: Sequence[Tensor], returned: Returned) -> Any:
        self._report(seen)
        if returned.status == "opened":
            items = _items(self._queue(), returned.value, seen, sources)
            weakref.finalize(items, self._queue().drop, returned.value).atexit = False
            return items
        return _refusing_backward(returned.value, sources)

    def _queue(self) -> Requests:
        if self._requests is None:
            raise GroupError(
                f'With inputs="leader", only the first rank calls {self._name}. Every other rank '
                "calls handle.serve()."
            )
        return self._requests


class _LeaderStream(Stream):
    def __init__(
        self, owner: Any, requests: Requests, number: int, report: Callable[[Observation], None]
    ) -> None:
        self._owner, self._requests, self._number, self._report = owner, requests, number, report
        self._is_lost = False
        self._drop = weakref.finalize(self, requests.drop, number)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def decode(self, latent_frames: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._drop.alive:
            raise InputError("This stream is closed. Open another with handle.stream().")
        if self._is_lost:
            raise InputError(STATE_LOST)
        args = latent_frames, *args
        sources = _sources(self._owner, args, kwargs)
        with observing(seen := Observation()):
            action = Action("piece", self._number)
            piece = self._requests.call(action, args, kwargs, on_abandoned=self._lose)
        self._report(seen)
        return _refusing_backward(piece, sources)

    def _lose(self) -> None:
        """Note that the ranks have gone on with a piece whose frames nobody gets."""
        self._is_lost = True

    def reset(self) -> None:
        if self._drop.alive:
            self._requests.call(Action("reset", self._number))
            self._is_lost = False

    def close(self) -> None:
        if self._drop.detach():
            with suppress(FxvaeError):  # Ranks that have ended hold nothing.
                self._requests.call(Action("close", self._number))

    @property
    def state_bytes(self) -> int:
        return self._requests.call(Action("state_bytes", self._number)) if self._drop.alive else 0


def _items(
    requests: Requests, number: int, seen: Observation, sources: Sequence[Tensor]
) -> Generator[Any, Any, Any]:
    sent = None
    while True:
        with observing(seen):
            returned = requests.call(Action("send", number), [sent], finish=lambda whole: whole)
        if returned.status == "ended":
            return returned.value
        sent = yield _refusing_backward(returned.value, sources)


def _sources(owner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor]:
    """Return the tensors whose gradients a call from this thread would record on one device."""

    def inputs() -> Iterator[Tensor]:
        yield from tensors_in((args, kwargs))
        for model in models_of(owner):
            yield from model.parameters()

    refuse_tangents(inputs())
    return [x for x in inputs() if x.requires_grad] if torch.is_grad_enabled() else []


def _refusing_backward(result: Any, sources: Sequence[Tensor]) -> Any:
    with torch.enable_grad():  # This may be the queue's thread.
        return refusing_backward(result, sources, _NO_DERIVATIVES)
