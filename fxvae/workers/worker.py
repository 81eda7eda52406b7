"""A worker's loop: it loads and runs the controller's programs, and replies to each request."""

from __future__ import annotations

import queue
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fxvae.driver.partitioned import CapturedGraph
from fxvae.driver.plan import plan_graph
from fxvae.errors import FxvaeWarning, MismatchError, MissingRankError
from fxvae.ir.digest import plan_digest
from fxvae.options import WORKER_OPTIONS, Options
from fxvae.options.choices import Choices
from fxvae.runtime.free_memory import free_memory
from fxvae.runtime.graphs.device_graph import Step, Turn, Turns
from fxvae.runtime.loading import Loaded, compile_part
from fxvae.runtime.observation import Observation, observing, record
from fxvae.runtime.rng import Generators
from fxvae.runtime.switches import switched
from fxvae.runtime.sync.devices import identity_of
from fxvae.runtime.sync.failures import failure_of, rank_failure
from fxvae.runtime.sync.recovery import is_lost_connection
from fxvae.runtime.sync.store_exchange import LONGEST_COMPILE
from fxvae.targets.bound_weights import BoundWeights, Reading, weight_fingerprints
from fxvae.targets.donation import Donated
from fxvae.workers import custom_ops
from fxvae.workers.caller_ops import ask_controller
from fxvae.workers.group import Dense, Groups, Names, Rendezvous
from fxvae.workers.link import TICK, Link, Message, listen
from fxvae.workers.wire import decode, decode_program

#: These may take longer than ``timeout``, as they wait for no other rank.
_SLOW = ("define", "offer", "load")


class _Weight(NamedTuple):
    tensor: Tensor
    fingerprint: int
    #: Whether it belongs to this process's own model, and so might be changed there.
    is_borrowed: bool


@dataclass
class _Program:
    loaded: Loaded
    #: The inputs that each run broadcasts.
    data: Mapping[int, Dense]
    weights: BoundWeights | None = None


class Worker:
    """Each kind of request has a method ``_on_<kind>``, which returns the header of the reply.

    ``options`` has this rank's compiler. ``own_weights`` gives the tensors that it may use in place
    of the controller's, where the two are equal.
    """

    def __init__(
        self,
        link: Link,
        rendezvous: Rendezvous,
        options: Options,
        own_weights: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        self._link, self._rendezvous = link, rendezvous
        self._options, self._own_weights = options, own_weights
        self._device = torch.device("cpu")
        self._groups: Groups | None = None
        #: Programs, weights and shards, by the number of the controller's handle.
        self._held: dict[int, Any] = {}
        #: The last run's outputs, until the controller has fetched them.
        self._outputs: Sequence[Tensor] = ()
        #: The programs among those, and the samples of the last run, which are yet to be captured.
        self._programs = WeakValueDictionary[int, _Program]()
        self._samples: Sequence[Turn] = ()
        #: The controller's call that is being served, and its reading of the last run's weights.
        self._call: int | None = None
        self._reading: Reading | None = None
        #: The plans of this call so far, and of the last one that ran any.
        self._seen = self.last = Observation()
        self._requests = queue.SimpleQueue[Message | None]()
        self._answers = queue.SimpleQueue[Message | None]()
        #: The request that is being served and since when, and what the last sign has told.
        self._serving: tuple[str, float] | None = None
        self._signed_at, self._collectives = 0.0, 0
        self._is_closed = False
        self._reader = listen({rendezvous.ranks[0]: link}, self._hear, self._sign)

    def serve(self) -> None:
        """Answer requests until the controller says goodbye or dies."""
        if self._is_closed:
            return
        token = ask_controller.set(self._ask_controller)
        try:
            with torch.inference_mode(False), torch.no_grad():
                while (request := self._requests.get()) and request.header["kind"] != "goodbye":
                    self._answer(*request)
            if request is None and not self._is_closed:
                message = f"The leader has died, so rank {self._rendezvous.rank} stops serving."
                warnings.warn(message, FxvaeWarning, stacklevel=3)
        finally:
            ask_controller.reset(token)
            self.close()
            self._leave()

    def close(self) -> None:
        self._is_closed = True
        self._link.end()
        self._reader.join(self._rendezvous.timeout)

    # The link's thread calls these.

    def _hear(self, _: int, message: Message | None) -> None:
        kind = message.header["kind"] if message else None
        if kind in (None, "abort") and (groups := self._groups):
            groups.abort()
        if kind in (None, "abort", "op"):
            self._answers.put(message if kind == "op" else None)
        if kind != "op":
            self._requests.put(message)

    def _sign(self) -> None:
        """Tell the controller that this worker is alive, and whether it has made progress."""
        serving, groups, now = self._serving, self._groups, time.monotonic()
        if serving and now - self._signed_at >= TICK:
            before, self._collectives = self._collectives, groups.collectives if groups else 0
            is_slow = serving[0] in _SLOW and now - serving[1] < LONGEST_COMPILE
            self._link.send(
                {"kind": "sign", "has_progressed": is_slow or before != self._collectives}
            )
            self._signed_at = now

    # The serving thread calls the rest.

    def _answer(self, header: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
        kind = header["kind"]
        if kind == "abort":
            return self._leave()
        # A request may be the last to read what it frees.
        inputs = [self._held.get(number) for number in header.get("inputs", ())]
        for number in header["free"]:
            self._held.pop(number, None)
        if header.get("call") != self._call:
            self._call, self._reading, self._outputs = header.get("call"), None, ()
            self._samples = ()
            self._seen = Observation()
        if kind == "free":
            return None
        self._serving = kind, time.monotonic()
        try:
            with switched(self._device, header.get("switches", {})):
                reply = getattr(self, f"_on_{kind}")(header, tensors, inputs) or {}
        except Exception as error:
            is_lost = self._groups.is_lost if self._groups else kind == "join"
            reply = {**failure_of(error), "is_lost": is_lost, "is_echo": is_lost_connection(error)}
        self._serving = None
        programs = self._programs.items()
        ready = {n: graph.readiness for n, each in programs for graph in each.loaded.device_graphs}
        common = {"kind": "reply", "number": header["number"], "readiness": ready}
        return self._link.send({**reply, **common})

    def _on_ready(self, header: Any, tensors: Sequence[Tensor], _: Any) -> Any:
        self._leave()
        self._device = self._device_of_type(header["device"])
        torch.get_device_module(self._device).set_device(self._device)
        return {"identity": identity_of(self._device)}

    def _on_join(self, header: Any, *_: Any) -> None:
        def is_given_up() -> bool:  # Before any op, the only answer is an abort or the link's end.
            return not self._answers.empty()

        self._groups = Groups(self._rendezvous, Names(*header["names"]), self._device, is_given_up)

    def _on_define(self, header: Any, tensors: Sequence[Tensor], _: Any) -> None:
        own, _ = custom_ops.describe(decode(["op", header["op"]], self._device), self._device.type)
        if own["digest"] != header["digest"]:
            raise MismatchError("its kernel, or a setting that it reads, is not the leader's")

    def _on_offer(self, header: Any, *_: Any) -> Any:
        """Find each weight in this process's own model, or else make room for it."""
        offered = [(n, decode(form, self._device), found) for n, form, found in header["weights"]]
        forms = {form for _, form, _ in offered}
        own = [x.detach() for x in self._own_weights() if x.untyped_storage().nbytes()]
        own = [x for x in own if Dense.of(x) in forms]
        keys = zip(map(Dense.of, own), weight_fingerprints(own), strict=True)
        equal = dict(zip(keys, own, strict=True))
        for number, form, fingerprint in offered:
            x = equal.get((form, fingerprint))
            self._held[number] = _Weight(
                form.empty() if x is None else x, fingerprint, x is not None
            )
        return {
            "lacking": [number for number, _, _ in offered if not self._held[number].is_borrowed]
        }

    def _on_weights(self, header: Any, _: Any, inputs: Sequence[_Weight]) -> None:
        for x, _, is_borrowed in inputs:
            self._joined.receive("inputs", Dense.of(x), None if is_borrowed else x)

    def _on_load(self, header: Any, constants: Sequence[Tensor], inputs: list[Any]) -> Any:
        own = self._options.plain(*WORKER_OPTIONS)
        choices = Choices.parse(header["choices"])
        options = replace(Options.parse(header["options"]), **own, choices=choices)
        options = options.op_by_op() if header["is_op_by_op"] else options
        program = decode_program(header["program"], constants, self._device)
        group, data = self._joined.computing, decode(header["data"], self._device)
        graph = CapturedGraph(
            program, options, role=header["role"], graph_break=header["graph_break"]
        )
        planned = plan_graph(graph, group.size)
        given = (x.tensor if isinstance(x, _Weight) else x for x in inputs)
        examples = [data[i].empty().zero_() if i in data else x for i, x in enumerate(given)]
        loaded = _Program(compile_part(planned, group, examples), data)
        self._held[header["handle"]] = self._programs[header["handle"]] = loaded
        return {"plan": plan_digest(planned.plan)}

    def _on_run(self, header: Any, _: Any, inputs: list[Any]) -> Any:
        groups, generators = self._joined, Generators(self._device)
        with ExitStack() as stack:
            with groups.in_step():
                program: _Program = self._held[header["handle"]]
                loaded, weights = program.loaded, [x for x in inputs if isinstance(x, _Weight)]
                inputs[:] = (x.tensor if isinstance(x, _Weight) else x for x in inputs)
                reading = stack.enter_context(self._read(program, weights))
                turns = [x.propose().agreeing_on(header["step"]) for x in loaded.device_graphs]
            for place, form in program.data.items():
                inputs[place] = groups.receive("inputs", form)
            with observing(self._seen):
                record(loaded.planned)
            self.last = self._seen
            with Turns(turns), groups.running(loaded):
                for place in loaded.planned.captured.donated:
                    inputs[place] = Donated(inputs[place])
                if header["random"]:
                    stack.enter_context(generators.drawing_from(header["random"]))
                if not reading.bound.is_frozen:
                    reading.start()
                outputs: list[Any] = list(loaded.run(*inputs))
                drawn = generators.state() if header["random"] else None
        self._check_borrowed(reading, weights)
        self._samples = [turn for turn in turns if turn.step is Step.SAMPLE]
        for place, number in header["staying"]:
            self._held[number], outputs[place] = outputs[place], None
        if not self._rendezvous.controller_computes:
            self._outputs = outputs
            groups.wait_for_device()  # The controller's device then never waits for this one.
        return {"random": drawn}

    def _on_capture(self, header: Any, *_: Any) -> Any:
        return {"doubt": "".join(turn.doubt_after(header["stage"]) for turn in self._samples)}

    def _on_conclude(self, header: Any, *_: Any) -> None:
        samples, self._samples = self._samples, ()
        for turn in samples:
            turn.conclude(header["doubt"])

    def _on_copy(self, header: Any, _: Any, inputs: Sequence[Tensor]) -> None:
        self._held.update(zip(header["to"], [x.clone() for x in inputs], strict=True))

    def _on_memory(self, *_: Any) -> Any:
        return {"free": free_memory(self._device, len(self._rendezvous.computing))}

    def _on_fetch(self, header: Any, *_: Any) -> None:
        outputs, self._outputs = self._outputs, ()
        if self._rendezvous.rank == self._rendezvous.computing[0]:
            for place, form in decode(header["outputs"], self._device).items():
                self._joined.send("results", outputs[place], form)

    def _read(self, program: _Program, weights: Sequence[_Weight]) -> Reading:
        """Read the weights once for a call. Only if some are borrowed may they change here."""
        tensors = [x.tensor for x in weights]
        if self._reading and self._reading.bound.holds(tensors, ()):
            return self._reading
        if program.weights is None or not program.weights.holds(tensors, ()):
            is_frozen = program.loaded.planned.options.weight_cache == "frozen"
            is_borrowing = any(x.is_borrowed for x in weights)
            program.weights = BoundWeights(tensors, (), is_frozen or not is_borrowing)
        # Nothing is repeated here. The run is void unless the weights are what the controller has.
        last = program.weights.last
        is_expected = last is not None and last.contents == [x.fingerprint for x in weights]
        reading = Reading(program.weights, tensors, (), may_assume=is_expected)
        if weights:
            self._reading = reading
        return reading

    def _check_borrowed(self, reading: Reading, weights: Sequence[_Weight]) -> None:
        if reading.bound.is_frozen or reading.verified().contents == [
            x.fingerprint for x in weights
        ]:
            return
        with self._joined.in_step():
            raise MismatchError(
                "A weight has changed on this rank, and not on the leader. The next call uses "
                "a copy of the leader's."
            )

    def _ask_controller(self, number: int, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        self._link.send({"kind": "op", "op": number}, operands)
        try:
            answer = self._answers.get(timeout=self._rendezvous.timeout)
        except queue.Empty:
            answer = None
        if answer is None:
            with self._joined.in_step():
                raise MissingRankError("The leader has not answered.")
        if "failure" in answer.header:
            raise rank_failure([answer.header], answer.header["failure"])
        return answer.tensors

    def _device_of_type(self, kind: str) -> torch.device:
        """Return the device of this rank's own model, or else the current one."""
        devices = (x.device for x in self._own_weights() if x.device.type == kind)
        return next(devices, None) or torch.empty(0, device=kind).device

    @property
    def _joined(self) -> Groups:
        if self._groups is None:
            raise MissingRankError("This rank has left the process group.")
        return self._groups

    def _leave(self) -> None:
        """End the session, and free all that it has held."""
        groups, self._groups = self._groups, None
        self._held, self._reading, self._outputs, self._samples = {}, None, (), ()
        while not self._answers.empty():
            self._answers.get()
        if groups:
            groups.leave()
