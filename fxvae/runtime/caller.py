"""One call on one rank: agree on it, compile if it is new, and run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae._torch.dispatch import version_of, without_autocast
from fxvae.options import Options
from fxvae.plan.digest import digest
from fxvae.program import TensorType
from fxvae.runtime import pulse
from fxvae.runtime.agreement import Facts, Meeting, meet
from fxvae.runtime.fingerprint import fingerprints
from fxvae.runtime.groups import Team
from fxvae.runtime.randomness import Generators
from fxvae.runtime.wire import Exchange
from fxvae.targets import Runner

#: Each rank may choose these for itself. All other options must be equal.
_OWN_OPTIONS = frozenset(("group", "compiler", "compiler_options", "timeout"))

_SAME_CALL = (
    "Every rank must pass the same options, and the same whole input. If only the values differ, "
    'seed all ranks alike, or pass inputs="broadcast" to use those of the first rank.'
)
_SAME_CALL_IN_PARTS = (
    "Every rank must pass the same options, and the same whole input. This function has a graph "
    "break, and the code around it runs on each rank's own tensors and generators, which no "
    "broadcast reaches: seed all ranks alike. If the values then differ only by rounding, pass "
    'inputs="trust".'
)
_SAME_MODEL = (
    "Every rank must hold the same weights and settings, run the same versions of the code, and "
    "pass the same arguments under the same autocast."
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


E = TypeVar("E", bound=Executable)


class Caller(Generic[E]):
    """Makes the calls of one function, and keeps an executable for each kind of call.

    ``weights`` names the inputs that are weights, by position. ``is_part`` says that other code
    runs before or after the function, on tensors that nobody has broadcast.
    """

    def __init__(self, options: Options, weights: Mapping[int, str], is_part: bool = False) -> None:
        self._timeout = options.timeout
        self._inputs = "check" if is_part and options.inputs == "broadcast" else options.inputs
        self._may_hide_noise = is_part and options.inputs == "trust"
        self._advice = _SAME_CALL_IN_PARTS if is_part else _SAME_CALL
        self._options = {
            f"the option {field.name}": repr(getattr(options, field.name))
            for field in fields(options)
            if field.name not in _OWN_OPTIONS
        } | {"the option grid": str(options.grid or "auto"), "a graph break": str(is_part)}
        self._weights = weights
        self._executables: dict[Hashable, E] = {}
        #: Where the weights lay and how often they were written, and their digest at that time.
        self._known_weights: tuple[Hashable, str] = None, ""

    def __call__(
        self,
        team: Team,
        key: Hashable,
        inputs: Sequence[Tensor],
        build: Callable[[Sequence[Tensor]], E],
    ) -> tuple[E, Sequence[Tensor]]:
        """Return the executable for ``key``, and its results."""
        key = team, key
        if team.size == 1:
            if key not in self._executables:
                self._executables[key] = build(inputs)
            with torch.no_grad(), without_autocast():
                return self._executables[key], self._executables[key].run(*inputs)

        with meet(team, self._timeout) as meeting:
            places = [i for i in range(len(inputs)) if i not in self._weights]
            seals = self._agree_on_call(
                meeting, [inputs[i] for i in places], self._seal(key, inputs)
            )
            sent = [i for i in places if self._inputs == "broadcast" and inputs[i].numel()]
            if None in seals or len(set(seals)) > 1:
                with pulse.compiling():
                    if key not in self._executables:
                        self._executables[key] = build(_with_blanks(inputs, sent))
                    self._agree_on_model(meeting, key, inputs)

            executable = self._executables[key]
            drawing = _first_ranks_draws(meeting, team, executable.generators)
            broadcasts = (Exchange("broadcast", torch.uint8, [inputs[i].nbytes], []) for i in sent)
            collectives = meeting.collectives(
                executable.device, (*broadcasts, *executable.schedule)
            )
            with collectives, drawing, torch.no_grad(), without_autocast():
                used = _with_blanks(inputs, sent)
                for i in sent:
                    used[i].copy_(_first_ranks(inputs[i], team, executable.device))
                return executable, executable.run(*used)

    def _agree_on_call(
        self, meeting: Meeting, data: Sequence[Tensor], seal: str | None
    ) -> list[str | None]:
        """Compare the options and the data, and return the seal of each rank."""
        names = ["the input"] if len(data) == 1 else [f"input {i}" for i in range(len(data))]
        facts = self._options | {
            f"the dtype and shape of {name}": f"{TensorType.of(x)} ({x.device.type})"
            for name, x in zip(names, data, strict=True)
        }
        if self._inputs == "check":
            facts |= _named("the values of", names, fingerprints(data))
        seals = meeting.agree(facts, self._advice, aside=seal)
        if self._may_hide_noise:  # The user can vouch for the arguments, but not for such draws.
            states = digest(
                Generators(device).state() for device in dict.fromkeys(x.device for x in data)
            )
            if len(set(meeting.share(states))) > 1:
                meeting.agree(_named("the values of", names, fingerprints(data)), self._advice)
        return seals

    def _checked_weights(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        if self._inputs == "trust":
            return {}
        return {name: inputs[i] for i, name in self._weights.items()}

    def _stamp(self, inputs: Sequence[Tensor]) -> Hashable:
        return tuple((x.data_ptr(), version_of(x)) for x in self._checked_weights(inputs).values())

    def _seal(self, key: Hashable, inputs: Sequence[Tensor]) -> str | None:
        """One digest for the executable and the weights. None if either is new."""
        stamp, weights = self._known_weights
        if key not in self._executables or stamp != self._stamp(inputs):
            return None
        return digest([self._executables[key].facts, weights])

    def _agree_on_model(self, meeting: Meeting, key: Hashable, inputs: Sequence[Tensor]) -> None:
        weights = self._checked_weights(inputs)
        found = fingerprints(list(weights.values()))
        self._known_weights = self._stamp(inputs), digest(found)
        # Names depend on how a rank reached the model, so they only serve to word the error.
        if len(set(meeting.share(self._seal(key, inputs)))) > 1:
            named = _named("the weights", weights, found)
            meeting.agree({**self._executables[key].facts, **named}, _SAME_MODEL)


def _named(subject: str, names: Iterable[str], found: Sequence[str]) -> dict[str, str]:
    pairs = zip(names, found, strict=True)
    return {f"{subject} {name}": f"fingerprint {fingerprint}" for name, fingerprint in pairs}


def _with_blanks(inputs: Sequence[Tensor], places: Sequence[int]) -> list[Tensor]:
    """New tensors for a broadcast to fill, as it must not write to the caller's."""
    return [torch.empty_like(x) if i in places else x for i, x in enumerate(inputs)]


def _first_ranks(x: Tensor, team: Team, device: torch.device) -> Tensor:
    buffer = torch.empty(x.shape, dtype=x.dtype, device=device)
    if team.rank == 0:
        buffer.copy_(x)
    dist.broadcast(buffer.view(-1).view(torch.uint8), group=team.group, group_src=0)
    return buffer


def _first_ranks_draws(
    meeting: Meeting, team: Team, generators: Generators | None
) -> AbstractContextManager[None]:
    if generators is None:
        return nullcontext()
    return generators.drawing_from(meeting.share(None if team.rank else generators.state())[0])
