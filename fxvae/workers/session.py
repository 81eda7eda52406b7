"""A controller's workers as the ranks of its calls, from joining them until a failure."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fxvae.cost.work import unsplit_work
from fxvae.driver.partitioned import CapturedGraph
from fxvae.errors import FxvaeError, InputError, MismatchError, MissingRankError
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import TORCHS
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.partition.rules.custom import local_ops
from fxvae.runtime.devices import on_threads
from fxvae.runtime.executable import Executable
from fxvae.runtime.free_memory import free_memory
from fxvae.runtime.graphs.policy import impurity
from fxvae.runtime.loading import (
    ControlledGroup,
    Loaded,
    compile_part,
    generators_of,
    load,
    peak_of,
    plan_aloud,
)
from fxvae.runtime.progress import Progress
from fxvae.runtime.sync.devices import identity_of, refuse_shared
from fxvae.support._torch.dispatch import OpOverload, as_plain_tensor
from fxvae.support.buffers import tensor_of
from fxvae.support.group_info import GroupInfo
from fxvae.support.once import warn_once
from fxvae.support.trees import leaves
from fxvae.workers.caller_ops import with_caller_ops
from fxvae.workers.channel import Channel
from fxvae.workers.custom_ops import describe
from fxvae.workers.group import Groups, Names
from fxvae.workers.link import TICK
from fxvae.workers.pool import Pool
from fxvae.workers.program import REMOTE, STATE_LOST, RemoteProgram, copy_shards
from fxvae.workers.relay import Relay
from fxvae.workers.weights import RemoteWeights

E = TypeVar("E", bound=Executable)
T = TypeVar("T")

#: NCCL needs the collectives of all communicators in one order. So one call at a time uses an
#: accelerator, whichever controller of this process makes it.
_launch_order = threading.Lock()


class Session(ControlledGroup):
    """Programs, weights and shards stay on the workers for as long as their session lasts."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(None, 0, len(pool.rendezvous.computing))
        self.channel = Channel(pool)
        self.weights = RemoteWeights(self.channel)
        self._pool, self._device = pool, pool.device
        self._lock, self._calls, self._call = threading.Lock(), itertools.count(1), 0
        #: The digest of each op of the user's as the workers have it. None if they cannot.
        self._ops: dict[OpOverload, str | None] = {}

    def check_state(self) -> None:
        if self.channel.failure:
            raise InputError(STATE_LOST)

    def call(
        self, find: Callable[[Sequence[Any]], E], inputs: Sequence[Any]
    ) -> tuple[E, Sequence[Tensor], int]:
        with self._lock:
            self._call = next(self._calls)
            if any(self._ops.values()):
                self._do(self._update_ops)
            # After Ctrl-C the caller may move its weights, while the channel's thread reads them.
            inputs = [x.detach() if type(x) is nn.Parameter else _alias(x) for x in inputs]
            executable = find(inputs)
            is_inference = torch.is_inference_mode_enabled()
            run = partial(self._run, executable, inputs, is_inference)
            if not (progress := Progress.current()).listeners:
                return executable, self._do(run), self._call
            relay = Relay(self.channel, progress.tell)
            with progress.reporting(executable.device, relay):
                outputs = relay.wait(self.channel.submit(self._call, self._joined(run)))
            return executable, outputs, self._call

    def load(self, graph: CapturedGraph, inputs: Sequence[Tensor]) -> Loaded:
        """Send a graph to the workers, and plan and compile it here while they do."""
        # The steps of a script hand each other shards, so none of them may stay behind.
        is_step = graph.role in ("band", "end") and self._device is not None
        if not self._is_for_workers(graph.program) and not is_step:
            options = replace(graph.options, grid=None, max_ranks=None)
            return load(replace(graph, options=options), GroupInfo(), inputs)
        assert self._device
        for op in local_ops(graph.program) - self._ops.keys():
            if op.namespace not in TORCHS:
                self._provide(op)
        provided = [op for op, digest in self._ops.items() if digest]
        program, ops = with_caller_ops(graph.program, self._device, provided)
        graph = replace(graph, program=program, options=replace(graph.options, output="first"))
        remote = RemoteProgram(self.channel, self.weights, graph, ops)
        with on_threads(self._pool.threads):
            sent = self.channel.submit(self._call, self._joined(partial(remote.send, inputs)))
            planned, own = plan_aloud(graph, self), None
            self.channel.wait(sent)
            if self._pool.rendezvous.controller_computes and self.channel.groups:
                own = compile_part(planned, self.channel.groups.computing, inputs)
            # This launches nothing, so other controllers may go on while the workers compile.
            confirm = partial(remote.confirm, planned, own)
            self.channel.wait(self.channel.submit(self._call, confirm))
        return Loaded(
            run=remote,
            device=program.device,
            facts={},
            schedule=(),
            generators=generators_of(program),
            nodes=len(program.graph.nodes),
            is_pure=not impurity(program.graph),
            peak=peak_of(planned.plan, range(self.size)),
            planned=planned,
        )

    def copy_state(self, state: Sequence[Tensor]) -> list[Tensor]:
        return copy_shards(self.channel, state)

    def free_memory(self) -> float:
        if (device := self._device) is None:
            return free_memory(torch.device("cpu"))
        with self._lock:
            self._call = next(self._calls)
            replies = self._do(partial(self.channel.ask, "memory", {})).values()
        own = [free_memory(device, self.size)] if self._pool.rendezvous.controller_computes else []
        return min([*own, *(reply.header["free"] for reply in replies)])

    def _is_for_workers(self, program: Program) -> bool:
        """Whether a program uses the ranks' device. One that only does sums on the CPU does not."""
        types = leaves([info_of(node).type for node in program.graph.nodes], TensorType)
        devices = {type_.device for type_ in types} - {torch.device("cpu")}
        is_beside_ranks = torch.accelerator.is_available()
        if self._device:
            is_beside_ranks = self._device.type != "cpu"
        if is_beside_ranks and not devices and not unsplit_work(program):
            return False
        for device in devices or [torch.device("cpu")]:
            if device.type == "meta":
                raise InputError("The calling process needs the model's weights, not meta tensors.")
            self._device = self._device or device
            if device != self._device:
                raise InputError(
                    f"The model is on {device}, but this process works on {self._device}, the "
                    f'first of its devices. Move it there, as with .to("{self._device}").'
                )
        return True

    def _do(self, work: Callable[[], T]) -> T:
        return self.channel.wait(self.channel.submit(self._call, self._joined(work)))

    def _joined(self, work: Callable[[], T]) -> Callable[[], T]:
        """Wrap work for the channel's thread, to run in the groups and on this thread's stream.

        It ends once the device has done what it launched.
        """
        device = self._device
        if device is None:
            return work
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device.index)

        def run() -> T:
            if self.channel.groups is None:
                self._join(device)
            if stream is None:
                return work()
            assert self.channel.groups
            with self._launching(), stream, self.channel.groups.completing():
                return work()

        return run

    def _join(self, device: torch.device) -> None:
        channel, rendezvous = self.channel, self._pool.rendezvous
        torch.get_device_module(device).set_device(device)
        if self._pool.threads:  # That holds for this thread. The caller's own are restored later.
            torch.set_num_threads(self._pool.threads)
        # No abort reaches a communicator that is opening, so all must be there before any begins.
        replies = channel.ask("ready", {"device": device.type}, self._pool.greeting)
        theirs = {rank: reply.header["identity"] for rank, reply in replies.items()}
        refuse_shared({rendezvous.rank: identity_of(device), **theirs})
        with self._launching():  # Joining launches a collective, and changes the environment.
            channel.send("join", {"names": (names := Names.unused(rendezvous.ranks))})
            try:
                channel.groups = Groups(rendezvous, names, device, lambda: bool(channel.failure))
            except Exception as error:
                channel.fail(partial(MissingRankError, f"The ranks could not connect: {error}"))
                raise
        channel.note_progress()

    @contextmanager
    def _launching(self) -> Iterator[None]:
        while not _launch_order.acquire(timeout=TICK):  # Its holder has a watchdog of its own.
            self.channel.note_progress()
        try:
            yield
        finally:
            _launch_order.release()

    def _run(
        self, executable: Executable, inputs: Sequence[Any], is_inference: bool
    ) -> Sequence[Tensor]:
        """Run a call, and return once every worker has answered."""
        with torch.inference_mode(is_inference), torch.no_grad():
            outputs = executable.run(*inputs)
        self.channel.settle()
        return outputs

    def _provide(self, op: OpOverload) -> None:
        """Give the workers a local op, or else leave it to this process."""
        with on_threads(self._pool.threads):
            try:
                self._do(partial(self._define, op))
            except FxvaeError as error:
                if self.channel.failure:
                    raise
                self._ops[op] = None
                message = f"{op} runs in the calling process alone, on gathered tensors: {error}"
                warn_once(f"workers lack {op}", message)

    def _define(self, op: OpOverload) -> None:
        assert self._device
        description, pickled = describe(op, self._device.type)
        if description["digest"] != self._ops.get(op):
            tensors = [tensor_of(pickled)] if self._pool.takes_pickles else []
            self.channel.ask("define", {**description, "op": str(op)}, tensors)
            self._ops[op] = description["digest"]

    def _update_ops(self) -> None:
        for op in [op for op, digest in self._ops.items() if digest]:
            try:
                self._define(op)
            except FxvaeError as error:
                message = f"{op} has changed, and the workers cannot follow: {error}\n{_FROM_NOW}"
                self.channel.fail(partial(MismatchError, message))
                raise


_FROM_NOW = "From the next call on, it runs in the calling process."


def _alias(x: Any) -> Any:
    return x if not isinstance(x, Tensor) or hasattr(x, REMOTE) else as_plain_tensor(x).detach()
