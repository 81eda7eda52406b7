"""Makes one call on one rank: checks it against the other ranks, compiles it if new, runs it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fxvae.errors import InputError
from fxvae.ir.fingerprint import hashing_weights_once
from fxvae.ir.program import Program
from fxvae.options import Options
from fxvae.runtime.cache import PLANS, Cache
from fxvae.runtime.executable import Executable, with_receive_buffers
from fxvae.runtime.loading import ControlledGroup
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.call_order import CallTracker
from fxvae.runtime.sync.checks import CallChecks
from fxvae.runtime.sync.consistency import sync_call, syncs_started
from fxvae.runtime.sync.devices import connect
from fxvae.runtime.sync.groups import find_group
from fxvae.runtime.sync.unread import Unread, find_unread
from fxvae.runtime.sync.values import Values
from fxvae.support._torch.autograd import has_tangent
from fxvae.support._torch.dispatch import as_plain_tensor, with_torch_function, without_autocast
from fxvae.support.group_info import GroupInfo

#: Between graph breaks, a graph counts as a whole plan in the cache from this many nodes on. A
#: function may have hundreds of small graphs, and its last must not evict its first.
_NODES_OF_A_PLAN = 1000

_NO_STATE: Mapping[int, str] = {}

E = TypeVar("E", bound=Executable)


@dataclass(frozen=True)
class _CacheEntry(Generic[E]):
    executable: E
    #: The unread elements of each input in which the ranks have differed.
    unread: dict[int, Unread | None]


class Outcome(NamedTuple, Generic[E]):
    executable: E
    outputs: Sequence[Tensor]
    #: Tells this call from all others on the group, and is the same on every rank.
    number: int


@contextmanager
def whole_call(options: Options) -> Iterator[None]:
    """Wrap all of a call that does more than run graphs, such as take a lock or load weights.

    The ranks then know of calls that overlap, and of a rank that runs out of memory before its
    first graph. Entering never waits.
    """
    group, started = find_group(options.group), syncs_started.get()
    if group.process_group is None:
        yield
        return
    with CallTracker.of(group.process_group).calling():
        try:
            yield
        except torch.OutOfMemoryError:
            if syncs_started.get() > started:
                raise
            with sync_call(group, options.timeout):
                raise


class Dispatcher(Generic[E]):
    """Makes the calls of one function, and caches an executable for each kind of call.

    The arguments are those of :class:`CallChecks`.
    """

    def __init__(
        self, options: Options, weights: Mapping[int, str], has_graph_break: bool = False
    ) -> None:
        self._options = options
        self._checks = CallChecks(options, weights, has_graph_break)
        self._cache = Cache[_CacheEntry[E]](PLANS)
        self._nodes_of_a_plan = _NODES_OF_A_PLAN if has_graph_break else 1

    @hashing_weights_once()
    def __call__(
        self,
        group: GroupInfo,
        key: Hashable,
        inputs: Sequence[Any],
        build: Callable[[Sequence[Tensor]], E],
        trace: Callable[[], Program] | None = None,
        state: Mapping[int, str] = _NO_STATE,
    ) -> Outcome[E]:
        """Return the executable for ``key``, and its results. ``build`` compiles a missing one.

        ``trace`` gives the program. It is called if the ranks' values differ, to learn whether the
        elements that differ are read. ``state`` identifies the inputs of which each rank has its
        own part, by position.
        """
        key = group, key
        if group.process_group is None or group.size == 1:
            refuse_tangents(inputs)
            find = partial(self._find, key, build)
            if isinstance(group, ControlledGroup):
                return Outcome(*group.call(find, inputs))
            executable = find(inputs)
            with torch.no_grad(), without_autocast():
                return Outcome(executable, executable.run(*inputs), 0)

        tracker, checks = CallTracker.of(group.process_group), self._checks
        with tracker.calling(), sync_call(group, self._options.timeout) as sync:
            refuse_tangents(inputs)
            entry = self._cache.get(key)
            unread, model = (entry.unread, entry.executable.facts) if entry else ({}, None)
            values = Values(sync, inputs, self._unread_elements(trace, unread), state)
            broadcast = checks.broadcast_inputs(values)
            is_same_model, origins = checks.check_call(values, model, tracker.origin())
            if entry is None or not is_same_model:
                connect(sync, group, device_of(inputs))
                with heartbeat.compiling():
                    if entry is None:
                        executable = _built(build, with_receive_buffers(inputs, broadcast))
                        entry = self._add(key, executable, unread)
                    checks.check_model(values, entry.executable.facts)

            outputs = entry.executable.run_in_group(sync, group, inputs, broadcast)
            outputs = values.with_own_copies(outputs, entry.executable.sharded)
            if any(origin["is_threaded"] for origin in origins):
                # Last, so as to know of every call that has begun meanwhile.
                checks.check_request(values, tracker.origin())
            return Outcome(entry.executable, outputs, sync.last.number if sync.last else 0)

    def _find(
        self, key: Hashable, build: Callable[[Sequence[Tensor]], E], inputs: Sequence[Any]
    ) -> E:
        return (self._cache.get(key) or self._add(key, _built(build, inputs), {})).executable

    def _add(
        self, key: Hashable, executable: E, unread: dict[int, Unread | None]
    ) -> _CacheEntry[E]:
        share = min(executable.nodes / self._nodes_of_a_plan, 1)
        return self._cache.put(key, _CacheEntry(executable, unread), share)

    def _unread_elements(
        self, trace: Callable[[], Program] | None, known: dict[int, Unread | None]
    ) -> Callable[[int], Unread | None]:
        """Return a look-up of each input's unread elements, which caches them in ``known``."""
        if trace is None or self._options.strategy != "exact":  # Its program differs.
            return lambda _: None
        program = cache(trace)

        def unread(place: int) -> Unread | None:
            if place not in known:
                known[place] = find_unread(program(), place)
            found = known[place]
            # A rank can put its own copies only into results that are replicated.
            return None if found and found.copies and self._options.output != "all" else found

        return unread


def _built(build: Callable[[Sequence[Tensor]], E], inputs: Sequence[Tensor]) -> E:
    with with_torch_function():
        return build(list(map(as_plain_tensor, inputs)))


def refuse_tangents(inputs: Iterable[Any]) -> None:
    """Raise if an input is a dual tensor of forward mode, whose tangent a graph would drop."""
    if has_tangent(inputs):
        raise InputError(
            "A split call has no forward-mode derivative, and one of its inputs or weights has a "
            "tangent. Use backward, or call the model unsplit."
        )


def device_of(args: Sequence[object]) -> torch.device:
    """Return the device of a call. A graph for an accelerator may also take scalars on the CPU."""
    devices = (x.device for x in args if isinstance(x, Tensor) and not x.is_cpu)
    return next(devices, torch.device("cpu"))
