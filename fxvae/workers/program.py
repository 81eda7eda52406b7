"""A program that the workers have loaded, as a function that the controller calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxvae.driver.partitioned import CapturedGraph, PartitionedProgram
from fxvae.errors import InputError, MismatchError
from fxvae.ir.digest import plan_digest
from fxvae.runtime.executable import Executable
from fxvae.runtime.rng import Generators
from fxvae.support.messages import listed
from fxvae.targets.donation import Donated
from fxvae.workers.caller_ops import CallerOp
from fxvae.workers.channel import Channel, Remote
from fxvae.workers.group import Dense, Groups
from fxvae.workers.switches import switches
from fxvae.workers.weights import RemoteWeights
from fxvae.workers.wire import encode, encode_program

#: The attribute of the controller's own shard that holds the handle to the workers' shards.
REMOTE = "_fxvae_remote"
STATE_LOST = (
    "The workers that held this state have ended or failed. Reset it, as with a stream's reset(), "
    "and begin the clip again."
)


class RemoteProgram:
    """Each input is a weight, a shard that the workers hold, or data that a run broadcasts.

    An output that stays on the workers comes back as the controller's own shard, which is a meta
    tensor if it does not compute. Only the channel's thread may call the methods.
    """

    def __init__(
        self,
        channel: Channel,
        weights: RemoteWeights,
        graph: CapturedGraph,
        ops: Sequence[CallerOp],
    ) -> None:
        self._channel, self._weights, self._graph = channel, weights, graph
        self._remote, self._ops = Remote(channel), ops  # The workers can ask for those while alive.
        self._is_random = graph.program.is_random
        self._data: dict[int, Dense] = {}
        self._own: Executable | None = None
        self._outputs: list[Dense] = []
        self._staying: Sequence[int] = ()

    def send(self, inputs: Sequence[Tensor]) -> None:
        """Have the workers plan and compile the program. Donated inputs may be left out."""
        graph, numbers = self._graph, self._numbers(inputs)
        self._data = {i: Dense.of(x) for i, x in enumerate(inputs) if numbers[i] is None}
        program, constants = encode_program(graph.program)
        header = {
            "handle": self._remote.number,
            "program": program,
            "options": graph.options.plain(),
            "role": graph.role,
            "inputs": numbers,
            "data": encode(self._data),
            "switches": switches(self._groups.device),
        }
        self._channel.send("load", header, constants)

    def confirm(self, planned: PartitionedProgram, own: Executable | None) -> None:
        """Wait until the workers have compiled the same plan. ``own`` is the controller's part."""
        plan, program = planned.plan, planned.plan.program
        replies, digest = self._channel.settle(), plan_digest(plan)
        if others := [rank for rank, reply in replies.items() if reply.header["plan"] != digest]:
            raise MismatchError(
                f"{listed('rank', others).capitalize()} made another plan of the same program. "
                "Every rank must run the same versions of fxvae and torch."
            )
        pairs = zip(plan.outputs, program.dim_orders, strict=True)
        self._own, self._outputs = own, [Dense(buffer.on(0), order) for buffer, order in pairs]
        # The next chunk reads all that a chunk returns, even what is replicated.
        self._staying = sorted(
            program.sharded_outputs if planned.role == "chunk" else plan.shard_specs
        )

    def __call__(self, *given: Any) -> Sequence[Tensor]:
        channel, groups = self._channel, self._groups
        inputs = [x.take() if isinstance(x, Donated) else x for x in given]
        numbers = self._numbers(inputs)
        # Let go of the donated handles, so that this request already frees those that were last.
        donated = self._graph.program.donated
        inputs = [Donated(x.detach()) if i in donated else x for i, x in enumerate(inputs)]
        staying = {place: Remote(channel) for place in self._staying}
        random = Generators(groups.device).state() if self._is_random else None
        header = {
            "handle": self._remote.number,
            "inputs": numbers,
            "staying": [(place, remote.number) for place, remote in staying.items()],
            "random": random,
            "switches": switches(groups.device),
        }
        channel.send("run", header)
        for place, form in self._data.items():
            groups.send("inputs", inputs[place], form)
        if self._own:
            with groups.running(self._own):
                outputs = list(self._own.run(*inputs))
        else:
            outputs = self._fetch(random)
        for place, remote in staying.items():
            outputs[place] = outputs[place].detach()
            setattr(outputs[place], REMOTE, remote)
        return outputs

    @property
    def _groups(self) -> Groups:
        assert self._channel.groups
        return self._channel.groups

    def _fetch(self, random: list[str] | None) -> list[Tensor]:
        """Get the outputs from the first worker, once all workers have finished."""
        channel, groups, forms = self._channel, self._groups, self._outputs
        outputs = [x.empty("meta" if i in self._staying else None) for i, x in enumerate(forms)]
        wanted = {place: form for place, form in enumerate(forms) if place not in self._staying}
        if not (wanted or random):
            return outputs
        first, *_ = channel.settle().values()
        # Another thread may have drawn meanwhile, and must not draw the same again.
        if random and (generators := Generators(groups.device)).state() == random:
            generators.set(first.header["random"])
        channel.send("fetch", {"outputs": encode(wanted)})
        for place, form in wanted.items():
            groups.receive("results", form, outputs[place])
        return outputs

    def _numbers(self, inputs: Sequence[Tensor]) -> list[int | None]:
        """Return the number of each input on the workers, or None for data."""
        program, is_frozen = self._graph.program, self._graph.options.weight_cache == "frozen"
        remotes = {i: getattr(x, REMOTE) for i, x in enumerate(inputs) if hasattr(x, REMOTE)}
        if any(remote.channel is not self._channel for remote in remotes.values()):
            raise InputError(STATE_LOST)
        found = self._weights.remotes([inputs[place] for place in program.weights], is_frozen)
        remotes |= dict(zip(program.weights, found, strict=True))
        return [remotes[i].number if i in remotes else None for i in range(len(inputs))]
