"""What the leader's callers hold: methods, streams and generators that make requests."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.direct import is_pretending
from fxvae.errors import FxvaeError, GroupError, InputError
from fxvae.integrations.holders import models_of
from fxvae.integrations.methods import MethodWrapper, in_split_call
from fxvae.integrations.signatures import signature_of
from fxvae.integrations.stream import Stream
from fxvae.runtime.observation import Observation, observing
from fxvae.serving.part import Action, Returned
from fxvae.serving.requests import Requests
from fxvae.support.trees import map_tensors, tensors_in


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
            return self.unsplit(*args, **kwargs)  # It is part of the calling method.
        return self._call(args, kwargs)

    def submit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Future[Any]:
        # The caller goes on, and may well write its next latents into the same memory.
        args, kwargs = map_tensors(Tensor.clone, (args, kwargs))
        future: Future[Any] = self._request(self._queue().submit, args, kwargs)
        return future

    def stream(self, dim: int) -> Stream:
        requests = self._queue()
        return _LeaderStream(
            requests, requests.call(Action("stream", self._name), [dim]), self._report
        )

    def remove(self) -> None:
        self._is_removed = True

    @torch.compiler.disable(recursive=True)  # type: ignore[untyped-decorator]
    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_removed or is_pretending():
            return self.unsplit(*args, **kwargs)
        return self._request(self._queue().call, args, kwargs)

    def _request(self, send: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        self.__signature__.bind(*args, **kwargs)
        weights = (weight for model in models_of(self.owner) for weight in model.parameters())
        inputs = (*tensors_in((args, kwargs)), *weights) if torch.is_grad_enabled() else ()
        finish = partial(self._finish, seen := Observation(), any(x.requires_grad for x in inputs))
        with observing(seen):
            return send(Action("call", self._name), args, kwargs, finish)

    def _finish(self, seen: Observation, records_gradients: bool, returned: Returned) -> Any:
        self._report(seen)
        if returned.status == "opened":
            items = _items(self._queue(), returned.value, seen)
            weakref.finalize(items, self._queue().drop, returned.value).atexit = False
            return items
        return (
            map_tensors(_refusing_backward, returned.value) if records_gradients else returned.value
        )

    def _queue(self) -> Requests:
        if self._requests is None:
            raise GroupError(
                f'With inputs="leader", only the first rank calls {self._name}. Every other rank '
                "calls handle.serve()."
            )
        return self._requests


class _LeaderStream(Stream):
    def __init__(
        self, requests: Requests, number: int, report: Callable[[Observation], None]
    ) -> None:
        self._requests, self._number, self._report = requests, number, report
        self._drop = weakref.finalize(self, requests.drop, number)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def decode(self, latent_frames: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._drop.alive:
            raise InputError("This stream is closed. Open another with handle.stream().")
        with observing(seen := Observation()):
            piece = self._requests.call(
                Action("piece", self._number), (latent_frames, *args), kwargs
            )
        self._report(seen)
        return piece

    def reset(self) -> None:
        if self._drop.alive:
            self._requests.call(Action("reset", self._number))

    def close(self) -> None:
        if self._drop.detach():
            with suppress(FxvaeError):  # Ranks that have ended hold nothing.
                self._requests.call(Action("close", self._number))

    @property
    def state_bytes(self) -> int:
        return self._requests.call(Action("state_bytes", self._number)) if self._drop.alive else 0


def _items(requests: Requests, number: int, seen: Observation) -> Generator[Any, Any, Any]:
    sent = None
    while True:
        with observing(seen):
            returned = requests.call(Action("send", number), [sent], finish=lambda whole: whole)
        if returned.status == "ended":
            return returned.value
        sent = yield returned.value


class _NoBackward(torch.autograd.Function):
    """Stands where the ranks' graph would, so that a missing gradient is an error and not zero."""

    @staticmethod
    def forward(_: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Any:
        raise FxvaeError(
            "A leader's calls record no gradients. To train, let every rank call: torchrun, "
            'without inputs="leader" and devices.'
        )


def _refusing_backward(x: Tensor) -> Any:
    with torch.enable_grad():
        return _NoBackward.apply(torch.empty(0, requires_grad=True), [x])  # type: ignore[no-untyped-call]
