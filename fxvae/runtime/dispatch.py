"""Makes one call on one rank: checks it against the other ranks, compiles it if new, runs it.

On an accelerator a warm call waits for nothing before its launches. It assumes that the weights are
as they were, and that the ranks' inputs are equal. If the hash then says otherwise, all ranks make
the call again, and this time wait for it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fxvae.errors import InputError
from fxvae.ir.program import Program
from fxvae.options import Options
from fxvae.runtime.cache import PLANS, Budget, Cache
from fxvae.runtime.choosing import Source, agree_on_records, current_source
from fxvae.runtime.executable import Executable, with_receive_buffers
from fxvae.runtime.fitting import Attempts, Fit
from fxvae.runtime.graphs.device_graph import Step, Turn, Turns
from fxvae.runtime.loading import ControlledGroup
from fxvae.runtime.progress import Progress, one_call
from fxvae.runtime.refusals import falls_back
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.call_order import CallTracker
from fxvae.runtime.sync.checks import CallChecks, Wishes
from fxvae.runtime.sync.consistency import sync_call, syncs_started
from fxvae.runtime.sync.devices import connect
from fxvae.runtime.sync.groups import find_group
from fxvae.runtime.sync.unread import Unread, find_unread
from fxvae.runtime.sync.values import Values
from fxvae.support._torch.autograd import has_tangent
from fxvae.support._torch.dispatch import as_plain_tensor, with_torch_function, without_autocast
from fxvae.support.group_info import GroupInfo
from fxvae.support.local_mesh import connect_mesh
from fxvae.targets.bound_weights import BoundWeights, Reading

#: Between graph breaks, a graph counts as a whole plan in the cache from this many nodes on. A
#: function may have hundreds of small graphs, and its last must not evict its first.
_NODES_OF_A_PLAN = 1000

_NO_STATE: Mapping[int, str] = {}

E = TypeVar("E", bound=Executable)


@dataclass
class _BoundCall(Generic[E]):
    """All that the calls of one kind have in common."""

    #: None until it has been compiled.
    executable: E | None = None
    weights: BoundWeights | None = None
    #: The unread elements of each input in which the ranks have differed, and in what program.
    unread: dict[int, Unread | None] = field(default_factory=dict)
    program: Program | None = None


class Call(NamedTuple, Generic[E]):
    """One call, as this rank makes it."""

    group: GroupInfo
    #: Equal for calls that may share an executable.
    key: Hashable
    inputs: Sequence[Any]
    #: Compiles the executable if there is none, under options that may have gained a memory limit.
    build: Callable[[Options, Sequence[Tensor]], E]
    #: Gives the program. If the ranks' values differ, that shows whether those are read.
    trace: Callable[[], Program] | None = None
    #: Identifies the inputs of which each rank has its own part, by position.
    state: Mapping[int, str] = _NO_STATE
    #: Whether its inputs are still as they were once it has run.
    may_repeat: bool = True
    #: Whether ``memory_limit="auto"`` applies, so that it is made again if memory runs out.
    may_fit: bool = False


class _Terms(NamedTuple):
    """How to make one attempt at a call."""

    #: Whether it may read the hash late.
    may_assume: bool
    #: What ``memory_limit="auto"`` stands for, and what finds that.
    limit: int | None = None
    attempts: Attempts | None = None
    #: Whether the compiler has refused the graph.
    is_op_by_op: bool = False

    def key(self, call: Call[Any]) -> Hashable:
        return call.group, call.key, self.limit, self.is_op_by_op

    def waiting(self) -> _Terms:
        return self._replace(may_assume=False)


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
        self._options, self._weights = options, list(weights)
        self._checks = CallChecks(options, weights, has_graph_break)
        self._caches = WeakKeyDictionary[Source, Cache[_BoundCall[E]]]()
        self._fits = Cache[Fit](Budget())
        self._refused = Cache[bool](Budget())
        self._nodes_of_a_plan = _NODES_OF_A_PLAN if has_graph_break else 1

    @one_call()
    def __call__(self, call: Call[E]) -> Outcome[E]:
        group = call.group
        if isinstance(group, ControlledGroup):
            attempt = self._through_controller
        else:
            attempt = self._with_peers if group.size > 1 else self._alone
        kind, attempts = (group, call.key), None
        terms = _Terms(call.may_repeat, is_op_by_op=bool(self._refused.get(kind)))
        if call.may_fit and self._options.memory_limit == "auto":
            # Trials lie in memory side by side, so a shortage says nothing of later calls.
            key = kind, current_source().trial is None
            attempts = Attempts(self._fits, key, group, partial(device_of, call.inputs))
            terms = terms._replace(limit=attempts.first_limit(), attempts=attempts)
        while True:
            try:
                outcome = attempt(call, terms)
            except Exception as error:
                if not terms.is_op_by_op and falls_back(error, self._options):
                    outcome = terms._replace(is_op_by_op=self._refused.put(kind, True))
                elif attempts is None:
                    raise
                else:
                    outcome = terms._replace(limit=attempts.limit_after(error, terms.limit))
            if isinstance(outcome, Outcome):
                return outcome
            terms = outcome

    @property
    def _cache(self) -> Cache[_BoundCall[E]]:
        """The calls that were planned with the present choices. A trial's evict no others."""
        source = current_source()
        if (cache := self._caches.get(source)) is None:
            cache = self._caches[source] = Cache(PLANS if source.trial is None else Budget())
        return cache

    # Each of these returns the outcome, or else the terms on which to make the call again.

    def _alone(self, call: Call[E], terms: _Terms) -> Outcome[E] | _Terms:
        bound = self._bound(call, terms)
        with self._reading(call, terms, bound) as reading:
            executable = self._executable(call, terms, bound, call.inputs)
            turns = Turns(graph.propose() for graph in executable.device_graphs)
            reporting = Progress.current().reporting(executable.device)
            with turns, reporting, torch.no_grad(), without_autocast():
                outputs = executable.run(*call.inputs)
            turns.capture_samples(lambda doubt: [doubt])
            return terms.waiting() if reading.was_wrong() else Outcome(executable, outputs, 0)

    def _through_controller(self, call: Call[E], terms: _Terms) -> Outcome[E] | _Terms:
        assert isinstance(call.group, ControlledGroup)
        bound = self._bound(call, terms)
        with self._reading(call, terms, bound) as reading:
            outcome = call.group.call(partial(self._executable, call, terms, bound), call.inputs)
            return terms.waiting() if reading.was_wrong() else Outcome(*outcome)

    def _with_peers(self, call: Call[E], terms: _Terms) -> Outcome[E] | _Terms:
        group, inputs, checks = call.group, call.inputs, self._checks
        assert group.process_group
        tracker = CallTracker.of(group.process_group)
        with tracker.calling(), sync_call(group, self._options.timeout) as sync:
            sync.will_retry = terms.attempts is not None
            bound = self._bound(call, terms)
            values = Values(sync, inputs, partial(self._unread, call, bound), call.state)
            broadcast = checks.broadcast_inputs(values)
            with self._reading(call, terms, bound, checks.hashed_inputs(values)) as reading:
                executable = bound.executable and self._executable(call, terms, bound, inputs)
                proposed = [x.propose() for x in executable.device_graphs] if executable else []
                wishes = Wishes(
                    steps=[turn.step for turn in proposed],
                    memory_limit=terms.limit,
                    is_threaded=tracker.is_threaded,
                    has_listener=bool(Progress.current().listeners),
                    is_op_by_op=terms.is_op_by_op,
                )
                facts = executable.facts if executable else None
                agreed = checks.check_call(values, reading, facts, wishes)
                if agreed.other_limit:
                    return terms._replace(limit=agreed.other_limit)
                if agreed.op_by_op_differs:
                    return terms._replace(is_op_by_op=True)
                if executable is None or agreed.steps is None:
                    connect(sync, group, device := device_of(inputs))
                    agree_on_records(sync, group, device)
                    if device.type == "cpu":
                        connect_mesh(group.process_group, sync.share)
                    with heartbeat.compiling():
                        received = with_receive_buffers(inputs, broadcast)
                        executable = self._executable(call, terms, bound, received)
                        checks.check_model(values, reading, executable.facts)

                turns = Turns(map(Turn.agreeing_on, proposed, agreed.steps or ()))
                reporting = (
                    Progress.current().with_peers(
                        executable.device, sync, group, self._options.timeout
                    )
                    if agreed.has_listener
                    else nullcontext()
                )
                with turns, reporting:
                    outputs = executable.run_in_group(sync, group, inputs, broadcast)
                if Step.SAMPLE in (agreed.steps or ()):
                    with sync.collectives(executable.device):
                        turns.capture_samples(sync.share)
                outputs = values.with_own_copies(outputs, executable.sharded)
                if agreed.is_threaded:  # Last, to know of every call that has begun meanwhile.
                    checks.check_request(values, tracker.origin())
                number = sync.last.number if sync.last else 0
                data = None if agreed.has_compared_data else reading.of_data()
                sync.last_words = [(reading.was_wrong(), data)]
        is_right = all(words == [False, data] for words in sync.last_words)
        return Outcome(executable, outputs, number) if is_right else terms.waiting()

    def _bound(self, call: Call[E], terms: _Terms) -> _BoundCall[E]:
        refuse_tangents(call.inputs)
        return self._cache.get(terms.key(call)) or _BoundCall()

    def _reading(
        self, call: Call[E], terms: _Terms, bound: _BoundCall[E], data: Sequence[Tensor] = ()
    ) -> Reading:
        weights = [call.inputs[place] for place in self._weights if place not in call.state]
        if (known := bound.weights) is None or not known.holds(weights, data):
            known = BoundWeights(weights, data, self._options.weight_cache == "frozen")
            bound.weights = known
        is_pure = bound.executable is not None and bound.executable.is_pure
        may_assume = terms.may_assume and is_pure and not any(bound.unread.values())
        return Reading(known, weights, data, may_assume)

    def _executable(
        self, call: Call[E], terms: _Terms, bound: _BoundCall[E], inputs: Sequence[Any]
    ) -> E:
        """Return the executable, compiled if it is new. Raise if it is predicted not to fit."""
        key, is_new = terms.key(call), bound.executable is None
        if is_new:  # Another thread may have compiled it while this one waited for the controller.
            bound = self._cache.get(key) or bound
        if bound.executable is None:
            options = replace(self._options, memory_limit=terms.limit or self._options.memory_limit)
            options = options.op_by_op() if terms.is_op_by_op else options
            with with_torch_function():
                bound.executable = call.build(options, list(map(as_plain_tensor, inputs)))
            self._cache.put(key, bound, min(bound.executable.nodes / self._nodes_of_a_plan, 1))
        if terms.attempts:
            terms.attempts.admit(bound.executable, terms.limit, is_new)
        return bound.executable

    def _unread(self, call: Call[E], bound: _BoundCall[E], place: int) -> Unread | None:
        """Return the elements of an input that the program never reads, if the ranks may differ."""
        if call.trace is None or self._options.strategy != "exact":  # Its program differs.
            return None
        if place not in bound.unread:
            bound.program = bound.program or call.trace()
            bound.unread[place] = find_unread(bound.program, place)
        found = bound.unread[place]
        # A rank can put its own copies only into results that are replicated.
        return None if found and found.copies and self._options.output != "all" else found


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
