"""A schedule: the calls that run a graph, with the place in memory of each tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from fxvae.support.trees import leaves
from fxvae.targets.schedule.kernel import Kernel, Launch
from fxvae.targets.schedule.views import Storage, View


@dataclass(frozen=True)
class ScheduledCall:
    """One call. A storage that is new among its arguments is allocated before it."""

    #: A :class:`Launch`, or what to call.
    action: Any
    #: With a :class:`View` in place of each tensor.
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: For a call that allocates its own results: a view or None, or a tuple of those.
    returns: Any = None
    #: For a copy, whether its destination already holds values.
    overwrites: bool = False

    @cached_property
    def arguments(self) -> list[Storage]:
        return _storages((list(self.args), self.kwargs))

    @cached_property
    def returned(self) -> list[Storage]:
        return _storages(self.returns)


@dataclass(frozen=True)
class Schedule:
    inputs: Sequence[View]
    constants: Mapping[Storage, Tensor]
    steps: Sequence[ScheduledCall]
    outputs: Sequence[View]
    #: The storages of inputs that are freed after their last use, as if they were the call's own.
    donated: Sequence[Storage] = ()
    #: The kernel of each node that is fused, by the node's name. Only reports read this.
    kernels: Mapping[str, Kernel] = field(default_factory=dict)

    @property
    def launches(self) -> list[Launch]:
        return [step.action for step in self.steps if isinstance(step.action, Launch)]

    def lifetimes(self) -> dict[Storage, range]:
        """The steps during which each storage of the call's own is needed, by its first step.

        Those of the outputs reach one past the last step.
        """
        given = {*(view.storage for view in self.inputs), *self.constants} - {*self.donated}
        used = [[*step.arguments, *step.returned] for step in self.steps]
        lives = dict.fromkeys(self.donated, range(1))
        for time, storages in enumerate([*used, _storages(list(self.outputs))]):
            for storage in storages:
                if storage not in given:
                    first = lives[storage].start if storage in lives else time
                    lives[storage] = range(first, time + 1)
        return lives


def _storages(tree: Any) -> list[Storage]:
    return list(dict.fromkeys(view.storage for view in leaves(tree, View)))
