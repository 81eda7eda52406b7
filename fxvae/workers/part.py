"""One rank's part in a leader's requests. The leader, if it computes, runs the same code."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from fxvae.errors import InputError
from fxvae.frontend.methods import SplitMethod
from fxvae.workers.group import Seat, is_usable, leave


class Action(NamedTuple):
    """What to do with a method, given by name, or with what an earlier request has opened."""

    verb: Literal["call", "stream", "piece", "reset", "state_bytes", "send", "close"]
    target: str | int


class Returned(NamedTuple):
    """A call's value, or a note that it has opened a generator or a stream, or has ended one."""

    value: Any = None
    status: Literal["value", "opened", "ended"] = "value"


class Part:
    """A rank's split methods on one process group, with its open streams and generators."""

    def __init__(
        self,
        vae: Any,
        methods: Iterable[str],
        options: Mapping[str, Any],
        seat: Seat,
        name: str,
        gone: Callable[[], Set[int]],
    ) -> None:
        self.group: dist.ProcessGroup = seat.join(name, gone)
        options = {"output": "first", **options, "group": self.group}
        self._methods = {name: SplitMethod(vae, name, options, is_led=True) for name in methods}
        #: By the number of the request that opened each.
        self._opened: dict[int, Any] = {}

    @property
    def is_usable(self) -> bool:
        return is_usable(self.group)

    def perform(
        self, number: int, action: Action, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Returned:
        verb, target = action
        if isinstance(target, str):
            method = self._methods[target]
            result = method.stream(*args) if verb == "stream" else method(*args, **kwargs)
            if verb == "call" and not inspect.isgenerator(result):
                return Returned(result)
            self._opened[number] = result
            return Returned(status="opened")
        if verb == "close":
            self.drop([target])
            return Returned()
        if (opened := self._opened.get(target)) is None:
            raise InputError("The ranks have been restarted, and have lost this clip. Begin again.")
        match verb:
            case "piece":
                return Returned(opened.decode(*args, **kwargs))
            case "reset":
                return Returned(opened.reset())
            case "state_bytes":
                return Returned(opened.state_bytes)
        try:
            return Returned(opened.send(*args))
        except StopIteration as end:
            del self._opened[target]
            return Returned(end.value, "ended")

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if opened := self._opened.pop(number, None):
                opened.close()

    def close(self) -> None:
        self.drop(list(self._opened))
        for method in self._methods.values():
            method.remove()
        leave(self.group)
