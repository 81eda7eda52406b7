"""One call on one rank: agree on it, compile if it is new, and run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.errors import FxvaeWarning
from fxvae.ir.digest import digest
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.runtime.plan_cache import Plans
from fxvae.runtime.rng import Generators
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.call_order import Origin, Traffic, have_raced
from fxvae.runtime.sync.consistency import Advice, CallSync, Facts, sync_call, syncs_started
from fxvae.runtime.sync.devices import connect
from fxvae.runtime.sync.groups import find_group, require_backend
from fxvae.runtime.sync.recovery import Exchange
from fxvae.runtime.sync.unread import Unread, find_unread
from fxvae.runtime.sync.values import Named, Values
from fxvae.support._torch.dispatch import version_of, without_autocast
from fxvae.support.group_info import GroupInfo
from fxvae.targets import Runner

#: Each rank may choose these for itself. All other options must be equal.
_OWN_OPTIONS = frozenset(("group", "compiler", "compiler_options", "timeout"))
#: Between graph breaks, a graph counts as a whole plan from this many nodes on. A function may
#: have hundreds of small ones, and must not lose its first before it has reached its last.
_NODES_OF_A_PLAN = 1000

_SAME_CALL = Advice(
    "Every rank must make the same calls in the same order, with the same options and the same "
    "whole input. If only the values differ, seed all ranks alike.",
    waiver='Or pass inputs="broadcast" to use those of the first rank.',
)
_SAME_CALL_IN_PARTS = Advice(
    "Every rank must make the same calls in the same order, with the same options and the same "
    "whole input. This function has a graph break, and the code around it runs on each rank's own "
    "tensors and generators: seed all ranks alike.",
    waiver='No broadcast reaches those. If values differ only by rounding, pass inputs="trust".',
)
_SAME_MODEL = Advice(
    "Every rank must hold the same weights and settings, run the same versions of the code, and "
    "pass the same arguments under the same autocast."
)
_SAME_REQUEST = Advice(
    "Only equal values show that the ranks hold the same request, whatever the option inputs says."
)
_UNKNOWN_ORDER = (
    'Under inputs="broadcast", the ranks call from different threads with different values, so '
    "nothing shows that they hold the same request. Each gets the result of the first rank's. Keep "
    "the order of calls the same on every rank, as by calling from one thread."
)


@dataclass(frozen=True)
class Executable:
    """This rank's compiled graph, and what it takes to run it with the others."""

    run: Runner
    device: torch.device
    #: What the graphs of all ranks must have in common, such as the digest of their plan.
    facts: Facts
    #: Its collectives, in order. Without them, an error in the graph costs the process group.
    schedule: Sequence[Exchange]
    #: None if it draws no random numbers.
    generators: Generators | None
    #: The size of its program, or 0 if dropping it would free nothing.
    nodes: int = field(default=0, kw_only=True)


E = TypeVar("E", bound=Executable)


@dataclass(frozen=True)
class _Kept(Generic[E]):
    executable: E
    #: For each input in which the ranks have differed.
    unread: dict[int, Unread | None]


@contextmanager
def whole_call(options: Options) -> Iterator[None]:
    """Wrap all of a call that does more than run graphs, such as take a lock or load weights.

    The ranks then know of calls that overlap, and of a rank that runs out of memory before its
    first graph. Entering never waits.
    """
    team, held = find_group(options.group), syncs_started()
    if team.group is None:
        yield
        return
    with Traffic.of(team.group).calling():
        try:
            yield
        except torch.OutOfMemoryError:
            if syncs_started() > held:
                raise
            with sync_call(team, options.timeout):
                raise


class Dispatcher(Generic[E]):
    """Makes the calls of one function, and keeps an executable for each kind of call.

    ``weights`` names the inputs that are weights, by position. ``is_part`` says that other code
    runs before or after the function, on tensors that nobody has broadcast.
    """

    def __init__(self, options: Options, weights: Mapping[int, str], is_part: bool = False) -> None:
        self._options, self._is_part = options, is_part
        self._inputs = "check" if is_part and options.inputs == "broadcast" else options.inputs
        self._advice = _SAME_CALL_IN_PARTS if is_part else _SAME_CALL
        self._facts = {
            f"the option {option.name}": repr(getattr(options, option.name))
            for option in fields(options)
            if option.name not in _OWN_OPTIONS
        } | {"the option grid": str(options.grid or "auto"), "a graph break": str(is_part)}
        self._weights = {place: f"the weights {name}" for place, name in weights.items()}
        self._checked_weights = {} if self._inputs == "trust" else self._weights
        self._kept = Plans[_Kept[E]]()
        #: Where the weights lay and how often they were written, and their digest at that time.
        self._known_weights: tuple[Hashable, str] = None, ""
        self._has_warned = False

    def __call__(
        self,
        team: GroupInfo,
        key: Hashable,
        inputs: Sequence[Tensor],
        build: Callable[[Sequence[Tensor]], E],
        trace: Callable[[], Program] | None = None,
    ) -> tuple[E, Sequence[Tensor]]:
        """Return the executable for ``key``, and its results.

        ``trace`` gives the program. It is called if the ranks' values differ, to learn whether the
        elements that differ are read.
        """
        key = team, key
        if team.group is None or team.size == 1:
            executable = (self._kept.get(key) or self._keep(key, build(inputs), {})).executable
            with torch.no_grad(), without_autocast():
                return executable, executable.run(*inputs)

        traffic = Traffic.of(team.group)
        with traffic.calling(), sync_call(team, self._options.timeout) as meeting:
            kept = self._kept.get(key)
            unread = kept.unread if kept else {}
            values = Values(meeting, inputs, self._unread_elements(trace, unread))
            places = [i for i in range(len(inputs)) if i not in self._weights]
            names = (
                ["the input"] if len(places) == 1 else [f"input {n}" for n in range(len(places))]
            )
            facts = self._facts | {
                f"the dtype and shape of {name}": f"{TensorType.of(x)} ({x.device.type})"
                for name, x in zip(names, (inputs[i] for i in places), strict=True)
            }
            data = {i: f"the values of {name}" for i, name in zip(places, names, strict=True)}
            sent = [i for i in places if self._inputs == "broadcast" and inputs[i].numel()]

            note = (
                self._model_digest(kept, inputs),
                self._summary(values, data, inputs),
                traffic.origin(),
            )
            model_digests, summaries, origins = zip(
                *meeting.agree(facts, self._advice, note), strict=True
            )
            if len(set(summaries)) > 1:
                values.agree(data, self._advice)
            if kept is None or None in model_digests or len(set(model_digests)) > 1:
                connect(meeting, team, _device_of(inputs))
                with heartbeat.compiling():
                    kept = kept or self._keep(key, build(_with_blanks(inputs, sent)), unread)
                    self._agree_on_model(meeting, values, kept.executable, inputs)

            outputs = values.with_own_copies(_run(meeting, team, kept.executable, inputs, sent))
            if self._inputs != "check" and any(origin["is_threaded"] for origin in origins):
                # Last, so as to know of every call that has begun meanwhile.
                self._agree_on_request(values, data, meeting.share(traffic.origin()))
            return kept.executable, outputs

    def _keep(self, key: Hashable, executable: E, unread: dict[int, Unread | None]) -> _Kept[E]:
        kept = _Kept(executable, unread)
        whole = _NODES_OF_A_PLAN if self._is_part else 1
        self._kept.keep(key, kept, share=min(executable.nodes / whole, 1))
        return kept

    def _unread_elements(
        self, trace: Callable[[], Program] | None, known: dict[int, Unread | None]
    ) -> Callable[[int], Unread | None]:
        """A look-up of each input's unread elements, which adds what it finds to ``known``."""
        if trace is None or self._options.strategy != "exact":  # Margins make another program.
            return lambda _: None
        program = cache(trace)

        def unread(place: int) -> Unread | None:
            if place not in known:
                known[place] = find_unread(program(), place)
            found = known[place]
            # A rank can put its own copies only into results that it gets whole.
            return None if found and found.copies and self._options.output != "all" else found

        return unread

    def _summary(self, values: Values, data: Named, inputs: Sequence[Tensor]) -> str:
        """A digest of the data. Unless it is the same on all ranks, they compare their values."""
        if self._inputs == "check":
            return digest(values.fingerprints(data))
        if self._inputs == "trust" and self._is_part:
            # The user can vouch for the arguments, but not for draws between two graphs.
            devices = dict.fromkeys(inputs[i].device for i in data)
            return digest(Generators(device).state() for device in devices)
        return ""

    def _weight_versions(self, inputs: Sequence[Tensor]) -> Hashable:
        return tuple((inputs[i].data_ptr(), version_of(inputs[i])) for i in self._checked_weights)

    def _model_digest(self, kept: _Kept[E] | None, inputs: Sequence[Tensor]) -> str | None:
        """One digest for the executable and the weights. None if either is new."""
        stamp, weights = self._known_weights
        if kept is None or stamp != self._weight_versions(inputs):
            return None
        return digest([kept.executable.facts, weights])

    def _agree_on_model(
        self, meeting: CallSync, values: Values, executable: E, inputs: Sequence[Tensor]
    ) -> None:
        weights = self._checked_weights
        own = digest(values.fingerprints(weights))
        self._known_weights = self._weight_versions(inputs), own
        programs, found = zip(*meeting.share([digest([executable.facts]), own]), strict=True)
        if len(set(programs)) > 1:
            meeting.agree({**executable.facts, **values.facts(weights)}, _SAME_MODEL)
        if len(set(found)) > 1:
            values.agree(weights, _SAME_MODEL)

    def _agree_on_request(self, values: Values, data: Named, origins: Sequence[Origin]) -> None:
        """Where values are not checked and threads call, look for ranks with different requests.

        A pool that takes one request at a time must pass, though its ranks may use other workers,
        and may differ in their values as much as the option ``inputs`` allows.
        """
        if self._inputs == "trust":
            if have_raced(origins):
                values.agree({**data, **self._weights}, _SAME_REQUEST)
            elif not values.are_near(data):
                values.agree(data, _SAME_REQUEST)
        elif self._options.output != "first":  # The first rank always gets what it asked for.
            first, *others = origins
            may_differ = any(o["is_threaded"] and o["thread"] != first["thread"] for o in others)
            if have_raced(origins):
                values.agree(data, _SAME_REQUEST)
            elif may_differ and not values.are_near(data) and not self._has_warned:
                self._has_warned = True
                warnings.warn(_UNKNOWN_ORDER, FxvaeWarning, stacklevel=2)


def _run(
    meeting: CallSync,
    team: GroupInfo,
    executable: Executable,
    inputs: Sequence[Tensor],
    sent: Sequence[int],
) -> Sequence[Tensor]:
    """Run the graph, with the first rank's inputs in the places ``sent``."""
    if sent:
        require_backend(team, executable.device)
    drawing = _first_ranks_draws(meeting, team, executable.generators)
    broadcasts = (Exchange("broadcast", torch.uint8, [inputs[i].nbytes], []) for i in sent)
    collectives = meeting.collectives(executable.device, (*broadcasts, *executable.schedule))
    with collectives, drawing, torch.no_grad(), without_autocast():
        used = _with_blanks(inputs, sent)
        for i in sent:
            used[i].copy_(_first_ranks(inputs[i], team, executable.device))
        return executable.run(*used)


def _device_of(inputs: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in inputs if not x.is_cpu), torch.device("cpu"))


def _with_blanks(inputs: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
    """New tensors for a broadcast to fill, as it must not write to the caller's."""
    return [torch.empty_like(x) if i in places else x for i, x in enumerate(inputs)]


def _first_ranks(x: Tensor, team: GroupInfo, device: torch.device) -> Tensor:
    buffer = torch.empty(x.shape, dtype=x.dtype, device=device)
    if team.rank == 0:
        buffer.copy_(x)
    dist.broadcast(buffer.view(-1).view(torch.uint8), group=team.group, group_src=0)
    return buffer


def _first_ranks_draws(
    meeting: CallSync, team: GroupInfo, generators: Generators | None
) -> AbstractContextManager[None]:
    if generators is None:
        return nullcontext()
    return generators.drawing_from(meeting.share(None if team.rank else generators.state())[0])
