"""A follower's loop: it does what the leader asks, and replies to each request."""

from __future__ import annotations

import queue
import threading
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from fxvae.errors import FxvaeWarning, InputError
from fxvae.frontend.models import first_weight, models_of
from fxvae.frontend.offloading import weights_in_place
from fxvae.runtime.observation import Observation, observing
from fxvae.runtime.rng import Generators
from fxvae.runtime.sync import heartbeat
from fxvae.support._torch.dispatch import version_of
from fxvae.workers import wire
from fxvae.workers.group import Seat
from fxvae.workers.link import Link, Message
from fxvae.workers.mirror import Update, stored_on
from fxvae.workers.modes import in_process_modes, in_thread_modes
from fxvae.workers.part import Action, Part
from fxvae.workers.replies import error_reply

_DONE = Message({})


class Follower:
    """Each kind of request has a method ``_on_<kind>``, which returns the reply."""

    def __init__(
        self, link: Link, seat: Seat, vae: Any, methods: Sequence[str], options: Mapping[str, Any]
    ) -> None:
        self._link, self._seat = link, seat
        self._vae, self._methods, self._options = vae, methods, options
        self._requests: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._number = 0
        #: The number of a request, and the ranks that have left it.
        self._left: tuple[int, Set[int]] = 0, frozenset()
        self._is_over = threading.Event()
        self._is_closed = False
        self._part: Part | None = None
        self._update: Update | None = None
        self.last = Observation()
        link.listen(self._hear)

    def serve(self) -> None:
        if self._is_over.is_set() and self._requests.empty():
            return
        threading.Thread(target=self._beat, name="fxvae-signs", daemon=True).start()
        try:
            while (request := self._requests.get()) and request.header["kind"] != "goodbye":
                self._answer(request)
                del request  # It holds tensors, and the next may be long in coming.
            if request is None and not self._is_closed:
                message = f"The leader has died, so rank {self._seat.rank} stops serving."
                warnings.warn(message, FxvaeWarning, stacklevel=3)
        finally:
            self.close()
            self._leave_group()

    def close(self) -> None:
        self._is_closed = True
        self._link.close()

    def _answer(self, request: Message) -> None:
        self._number = request.header["number"]
        try:
            reply = getattr(self, f"_on_{request.header['kind']}")(*request)
            self._link.send({**reply.header, "number": self._number}, reply.tensors)
        except Exception as error:
            self._link.send({**error_reply(error), "number": self._number})

    def _hear(self, message: Message | None) -> None:
        if message and message.header["kind"] == "left":
            # Several threads send these, so an earlier and shorter one may come last.
            notice = message.header["number"], frozenset(message.header["ranks"])
            self._left = max(self._left, notice, key=lambda each: (each[0], len(each[1])))
            return
        self._requests.put(message)
        if message is None:
            self._is_over.set()

    def _gone(self) -> Set[int]:
        if self._is_over.is_set():
            return {*self._seat.ranks} - {self._seat.rank}
        number, ranks = self._left
        return ranks if number >= self._number else frozenset()

    def _beat(self) -> None:
        while not self._is_over.wait(heartbeat.INTERVAL):
            if heartbeat.is_compiling():
                self._link.send({"is_compiling": True})

    def _leave_group(self) -> None:
        if part := self._part:
            self._part = None
            part.close()

    def _on_join(self, header: Any, _: Sequence[Tensor]) -> Message:
        self._leave_group()
        self._part = Part(
            self._vae, self._methods, self._options, self._seat, header["name"], self._gone
        )
        return _DONE

    def _on_changes(self, header: Any, _: Sequence[Tensor]) -> Message:
        with weights_in_place(models_of(self._vae)):
            self._update = Update(self._vae, header["listing"])
        return Message({"wanted": self._update.wanted})

    def _on_contents(self, header: Any, tensors: Sequence[Tensor]) -> Message:
        update, self._update = self._update, None
        assert update
        with weights_in_place(models_of(self._vae)):
            received = dict(zip(map(tuple, header["wanted"]), tensors, strict=True))
            update.apply(received, wire.Placement(header["device"], self._device()))
        return _DONE

    def _on_call(self, header: Any, tensors: Sequence[Tensor]) -> Message:
        with weights_in_place(models_of(self._vae)):
            if header["answerer"] != self._seat.rank:
                return self._perform(header, tensors)
            with stored_on(self._vae) as stored:
                reply = self._perform(header, tensors)
        return Message({**reply.header, "stored": stored}, reply.tensors)

    def _perform(self, header: Any, tensors: Sequence[Tensor]) -> Message:
        assert self._part
        self._part.drop(header["dropped"])
        modes, action = header["modes"], Action(*header["action"])
        place = wire.Placement(header["device"], self._device())
        if place.ours.type != "cpu":
            torch.accelerator.set_device_index(place.ours.index)
        given, leaves = wire.unpack_call(header["arguments"], tensors, place)
        tree = repr(wire.Packer(takes_objects=True).pack(given))
        before = [_stamp(leaf) for leaf in leaves]
        generators = Generators(place.ours)
        is_alike = place.theirs == place.ours.type
        state = header["random"] if is_alike else generators.state()
        with (
            in_process_modes(modes),
            in_thread_modes(modes),
            generators.drawing_from(state),
            observing(seen := Observation()),
        ):
            returned = self._part.perform(header["request"], action, *given)
            drawn = generators.state()
        self.last = seen if seen.explanation else self.last
        if header["answerer"] != self._seat.rank:
            return _DONE
        if repr(wire.Packer(takes_objects=True).pack(given)) != tree:
            raise InputError(
                "This method changes a list or an object among its arguments, which the leader "
                "would not see. Split a method that calls it, or let the leader compute."
            )
        written = [i for i, leaf in enumerate(leaves) if _stamp(leaf) != before[i]]
        result, contents, _ = wire.pack_call(returned.value)
        reply = {
            "result": result,
            "status": returned.status,
            "device": place.ours.type,
            "written": written,
            "random": drawn if is_alike and drawn != state else None,
            "was_split": seen.was_split if seen.explanation else None,
        }
        return Message(reply, [*(wire.contents_of(leaves[i]) for i in written), *contents])

    def _device(self) -> torch.device:
        return first_weight(models_of(self._vae)).device


def _stamp(leaf: Tensor | torch.Generator) -> object:
    return version_of(leaf) if isinstance(leaf, Tensor) else leaf.get_state().tolist()
