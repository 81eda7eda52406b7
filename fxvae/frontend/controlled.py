"""The methods of a VAE that one process calls alone, from any of its threads."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.direct import is_without_values
from fxvae.errors import GroupError
from fxvae.frontend.audit import Audit
from fxvae.frontend.derivatives import CONTROLLER_HAS_NO_BACKWARD, refusing_backward
from fxvae.frontend.generators import resumed_by
from fxvae.frontend.methods import MethodWrapper, SplitMethod
from fxvae.frontend.models import first_weight, models_of
from fxvae.frontend.offloading import LoadedModel
from fxvae.frontend.route import in_split_call
from fxvae.frontend.signatures import signature_of
from fxvae.frontend.threads import as_this_thread
from fxvae.options import Options
from fxvae.runtime.observation import Observation
from fxvae.support._torch.modules import modules_of, parameters_of
from fxvae.support.trees import map_tensors, tensors_in
from fxvae.workers.controller import Controller
from fxvae.workers.queue import Queue


class ControlledMethod(SplitMethod):
    """A split method whose calls take turns in a queue, and record no gradients."""

    def __init__(
        self,
        owner: Any,
        name: str,
        options: Options,
        report: Callable[[Observation], None],
        controller: Controller,
        queue: Queue,
    ) -> None:
        super().__init__(owner, name, controller.taking_over(options), report)
        self._controller, self._queue = controller, queue
        #: Keeps the weights on the workers that hooks offload or cast here between two calls.
        self._offloaded: object = None

    def submit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Future[Any]:
        """Queue a call that another thread makes as this one would."""
        self.__signature__.bind(*args, **kwargs)
        # The caller goes on, and may well write its next latents into the same memory.
        args, kwargs = map_tensors(Tensor.clone, (args, kwargs))
        tensors = *tensors_in((args, kwargs)), first_weight(models_of(self.owner))
        known = *(x.device for x in tensors), self._controller.device
        devices = (device for device in known if device and device.type not in ("cpu", "meta"))
        call = partial(self._call, args, kwargs)
        return self._queue.submit(as_this_thread(call, next(devices, None)))

    @torch.compiler.disable(recursive=True)  # type: ignore[untyped-decorator]
    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_removed or is_without_values():
            return self.unsplit(*args, **kwargs)
        if in_split_call():
            return super()._call(args, kwargs)
        sources: list[Tensor] = []
        if torch.is_grad_enabled():
            weights = parameters_of(modules_of(models_of(self.owner)))
            sources = [*tensors_in((args, kwargs)), *weights]

        def without_backward(step: Callable[[], Any]) -> Any:
            with self._queue.turn(), torch.no_grad():
                result = step()
            return refusing_backward(result, sources, CONTROLLER_HAS_NO_BACKWARD)

        result = without_backward(partial(super()._call, args, kwargs))
        return resumed_by(without_backward, result) if inspect.isgenerator(result) else result

    @contextmanager
    def _splitting(self, seen: Observation, audit: Audit) -> Iterator[LoadedModel]:
        with self._queue.turn():
            with super()._splitting(seen, audit) as model:
                yield model
                loaded = self._controller.weights_in_use() if model.has_hooks else None
            self._offloaded = loaded - self._controller.weights_in_use() if loaded else None


class FollowerMethod(MethodWrapper):
    """Replaces a method on a rank that serves a leader, and refuses to be called."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner, name)
        self.__signature__ = signature_of(self.unsplit)
        self._is_removed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_removed or is_without_values() or torch.compiler.is_dynamo_compiling():
            return self.call_unsplit(*args, **kwargs)
        raise self._refusal()

    def streamer(self, dim: int) -> Any:
        raise self._refusal()

    def frames(self, *_: object) -> Any:
        raise self._refusal()

    def remove(self) -> None:
        self._is_removed = True

    def _refusal(self) -> GroupError:
        return GroupError(
            f'With inputs="leader", only the first rank calls {self._name}. Every other rank calls '
            "handle.serve()."
        )
