"""Runs one request on all ranks. Only the queue's thread calls this."""

from __future__ import annotations

import atexit
import os
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae.errors import InputError, MismatchError, RankFailedError
from fxvae.frontend.models import first_weight, models_of
from fxvae.frontend.offloading import weights_in_place
from fxvae.runtime.observation import record_elsewhere
from fxvae.runtime.rng import Generators
from fxvae.workers import wire
from fxvae.workers.group import LONGEST_START, leave
from fxvae.workers.link import Message
from fxvae.workers.mirror import Changes, Original
from fxvae.workers.modes import Modes, in_thread_modes
from fxvae.workers.part import Action, Part, Returned
from fxvae.workers.team import Team
from fxvae.workers.workers import Workers


class Leader:
    """Leads the ranks of a job."""

    def __init__(
        self, vae: Any, methods: Sequence[str], options: Mapping[str, Any], team: Team
    ) -> None:
        self._vae, self._methods, self._options = vae, methods, options
        self._adopt(team)
        self._original = Original(vae, reads_weights=options.get("weight_cache") != "frozen")
        self._computes = team.seat.rank in team.seat.ranks
        self._part: Part | None = None
        self._is_joined = False
        self._requests = 0
        #: The streams and generators that nobody refers to any more. Any thread may add one.
        self.dropped: deque[int] = deque()

    def run(
        self, action: Action, args: Sequence[Any], kwargs: Mapping[str, Any], modes: Modes
    ) -> Returned:
        """Return what the ranks give. For something that they open, the value is its number."""
        arguments, tensors, leaves = wire.pack_call((tuple(args), dict(kwargs)))
        self._requests += 1
        with weights_in_place(models := models_of(self._vae)):
            home = first_weight(models).device
            self._prepare(home)
            generators = Generators(home)
            header = {
                "kind": "call",
                "request": self._requests,
                "action": action,
                "arguments": arguments,
                "modes": modes,
                "device": home.type,
                "random": generators.state(),
                "dropped": [self.dropped.popleft() for _ in range(len(self.dropped))],
                "answerer": self._team.seat.ranks[0],
            }
            own = partial(self._perform, header, args, kwargs) if self._computes else None
            returned, replies = self._team.ask(header, tensors, own)
        if returned is None:
            reply = replies[self._team.seat.ranks[0]]
            returned = _received(reply, leaves, home)
            self._original.note_stored(reply.header["stored"])
            # Another thread may have drawn meanwhile, and must not draw the same again.
            if reply.header["random"] and generators.state() == header["random"]:
                generators.set(reply.header["random"])
        return Returned(self._requests, "opened") if returned.status == "opened" else returned

    def close(self) -> None:
        self._dismiss()
        self._leave_group()

    def _adopt(self, team: Team) -> None:
        """A team is also dismissed when its leader is garbage, and when Python exits."""
        self._team = team
        self._dismiss = weakref.finalize(self, _dismiss, team, os.getpid())
        atexit.register(self._dismiss)  # Before the default group ends, which may wait for them.

    def _perform(self, header: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Returned:
        assert self._part
        self._part.drop(header["dropped"])
        try:
            with in_thread_modes(header["modes"]):
                return self._part.perform(header["request"], header["action"], args, kwargs)
        finally:
            self._original.note_call()

    def _prepare(self, home: torch.device) -> None:
        """Bring the followers up to date, and into a group."""
        self._send(self._original.changes(), home)
        self._join()

    def _send(self, changes: Changes, home: torch.device) -> None:
        if changes.listing:
            _, replies = self._team.ask({"kind": "changes", "listing": changes.listing})
            wanted = sorted(
                {tuple(x) for reply in replies.values() for x in reply.header["wanted"]}
            )
            header = {"kind": "contents", "wanted": wanted, "device": home.type}
            self._team.ask(header, changes.contents(wanted))
        self._original.sent(changes)

    def _join(self) -> None:
        team = self._team
        if self._is_joined and not team.has_lost_group and (not self._part or self._part.is_usable):
            return
        self._leave_group()
        name = f"fxvae-{secrets.token_hex(8)}"

        def join() -> None:
            self._part = Part(self._vae, self._methods, self._options, team.seat, name, team.gone)
            team.group = self._part.group

        team.ask(
            {"kind": "join", "name": name}, (), join if self._computes else None, LONGEST_START
        )
        self._is_joined, team.has_lost_group = True, False

    def _leave_group(self) -> None:
        part, self._part, self._is_joined = self._part, None, False
        self._team.group = None
        if part:
            part.close()


class Parent(Leader):
    """Leads workers of its own. It can give them new code, and replace them."""

    _team: Workers

    def __init__(
        self,
        vae: Any,
        methods: Sequence[str],
        options: Mapping[str, Any],
        start: Callable[[], Workers],
    ) -> None:
        super().__init__(vae, methods, options, start())
        self._start = start
        self._has_given_model = self._needs_workers = False

    def run(
        self, action: Action, args: Sequence[Any], kwargs: Mapping[str, Any], modes: Modes
    ) -> Returned:
        if self._needs_workers:
            self.close()
            self._adopt(self._start())
            self._has_given_model = False
        try:
            with _on_threads(self._team.threads if self._computes else None):
                return super().run(action, args, kwargs, modes)
        except MismatchError as error:
            self._has_given_model = False
            error.add_note(
                "The workers do not see changes to a class or to a global variable. The next call "
                "copies the model to them again."
            )
            raise
        finally:
            # A death between two calls is reported by the next, so that it never goes unseen.
            self._needs_workers = self._team.has_reported_end

    def _prepare(self, home: torch.device) -> None:
        if self._computes and home != self._team.devices[0]:
            raise InputError(
                f"The model is on {home}, but this process computes on {self._team.devices[0]}, "
                f'the first of its devices. Move it there, as with .to("{self._team.devices[0]}").'
            )
        changes = self._original.changes()
        if self._has_given_model and not changes.has_new_code:
            try:
                self._send(changes, home)
            except (InputError, RankFailedError):  # They lack a class, or a tensor's subclass.
                self._has_given_model = False
        if not self._has_given_model or changes.has_new_code:
            self._has_given_model = False
            self._leave_group()
            self._team.give(self._vae, self._methods, self._options, home)
            self._original.sent(changes)
            self._has_given_model = True
        self._join()


def _dismiss(team: Team, process: int) -> None:
    if os.getpid() == process:  # A forked child has no say.
        team.close()
        if team.group:
            leave(team.group)


def _received(reply: Message, given: Sequence[Any], home: torch.device) -> Returned:
    """Unpack the answer of a follower, and repeat its writes to the arguments."""
    header, written = reply.header, reply.header["written"]
    for number, contents in zip(written, reply.tensors, strict=False):
        wire.overwrite(given[number], contents)
    if header["was_split"] is not None:
        record_elsewhere(header["was_split"])
    devices = (x.device for x in given if isinstance(x, Tensor))
    device = next(devices, torch.device("cpu") if home.type == "meta" else home)
    place = wire.Placement(header["device"], device)
    value, _ = wire.unpack_call(header["result"], reply.tensors[len(written) :], place)
    return Returned(value, header["status"])


@contextmanager
def _on_threads(count: int | None) -> Iterator[None]:
    with ExitStack() as undo:
        if count and count != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield
