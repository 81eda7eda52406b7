"""A program that the workers have loaded, as a function that the controller calls."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from operator import call
from typing import Any, NamedTuple

from torch import Tensor

from fxvae.driver.partitioned import CapturedGraph, PartitionedProgram
from fxvae.errors import InputError, MismatchError
from fxvae.ir.digest import plan_digest
from fxvae.runtime.executable import Executable
from fxvae.runtime.graphs.device_graph import Step, Turn, Turns, first_doubt, warn_of
from fxvae.runtime.rng import Generators
from fxvae.runtime.switches import switches
from fxvae.support.messages import listed
from fxvae.targets.bound_weights import assumed_stamp, verified_stamp
from fxvae.targets.donation import Donated, peek, taken
from fxvae.workers.caller_ops import CallerOp
from fxvae.workers.channel import Channel, Remote
from fxvae.workers.group import Dense, Groups
from fxvae.workers.weights import RemoteWeights
from fxvae.workers.wire import encode, encode_program

#: The attribute of the controller's own shard that holds the handle to the workers' shards.
REMOTE = "_fxvae_remote"
STATE_LOST = (
    "The workers that held this state have ended or failed. Reset it, as with a stream's reset(), "
    "and begin the clip again."
)


class _Shard(Remote):
    #: The controller's part, as the very object that its graph has returned.
    own: Tensor

    def around(self, own: Tensor) -> Tensor:
        """Return an alias of the controller's part, which carries this handle."""
        self.own, alias = own, own.detach()
        setattr(alias, REMOTE, self)
        return alias


def copy_shards(channel: Channel, state: Sequence[Tensor]) -> list[Tensor]:
    """Have all ranks copy some state."""
    shards, copies = [getattr(x, REMOTE) for x in state], [_Shard(channel) for _ in state]
    if any(shard.channel is not channel for shard in shards):
        raise InputError(STATE_LOST)
    channel.ask("copy", {"inputs": [x.number for x in shards], "to": [x.number for x in copies]})
    own = [shard.own.clone() for shard in shards]
    return [copy.around(x) for copy, x in zip(copies, own, strict=True)]


class _Weights(NamedTuple):
    """The weights of a program on the workers, as of a stamp."""

    stamp: object
    #: The workers free a weight when nothing else refers to its handle.
    handles: Sequence[weakref.ref[Remote]]
    numbers: list[int]
    #: The same numbers, at their places among the program's inputs.
    by_place: list[int | None]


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
        activations = graph.program.activations
        self._weight_places = graph.program.weights
        self._other_places = [place for place, is_data in enumerate(activations) if is_data]
        self._known = _Weights(None, [], [], [None] * len(activations))
        #: The weights and switches of the last run, for which the workers' graphs hold.
        self._site: object = None

    def send(self, inputs: Sequence[Tensor]) -> None:
        """Have the workers plan and compile the program. Donated inputs may be left out."""
        graph, (_, numbers) = self._graph, self._numbers(inputs)
        self._data = {i: Dense.of(x) for i, x in enumerate(inputs) if numbers[i] is None}
        program, constants = encode_program(graph.program)
        header = {
            "handle": self._remote.number,
            "program": program,
            "options": graph.options.plain(),
            "choices": graph.options.choices.plain(),
            "role": graph.role,
            "graph_break": graph.graph_break,
            "is_op_by_op": graph.options.compiler == "eager",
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
        # Later steps read all that a chunk or a band keeps, even what is replicated.
        self._staying = sorted(
            program.sharded_outputs if planned.role in ("chunk", "band") else plan.shard_specs
        )

    def __call__(self, *given: Any) -> Sequence[Tensor]:
        channel, groups, inputs = self._channel, self._groups, list(given)
        weights, numbers = self._numbers(inputs)
        # Let go of the donated handles, so that this request already frees those that were last.
        for place in self._graph.program.donated:
            inputs[place] = Donated(getattr(taken(inputs[place]), REMOTE).own)
        staying = {place: _Shard(channel) for place in self._staying}
        random = Generators(groups.device).state() if self._is_random else None
        settings = switches(groups.device)
        step, turns = self._agree((weights, settings))
        header = {
            "handle": self._remote.number,
            "inputs": numbers,
            "staying": [(place, remote.number) for place, remote in staying.items()],
            "random": random,
            "switches": settings,
            "step": step,
        }
        channel.send("run", header)
        for place, form in self._data.items():
            groups.send("inputs", inputs[place], form)
        if self._own:
            with Turns(turns), groups.running(self._own):
                outputs = list(self._own.run(*inputs))
        else:
            outputs = self._fetch(random)
        if step is Step.SAMPLE:
            self._capture(turns, settings)
        for place, remote in staying.items():
            outputs[place] = remote.around(outputs[place])
        return outputs

    def _agree(self, site: object) -> tuple[Step, list[Turn]]:
        """Choose the step that all ranks' device graphs can take, and return this rank's turns."""
        own = [graph.propose() for graph in self._own.device_graphs] if self._own else []
        is_same, self._site = site == self._site, site
        theirs = self._channel.readiness(self._remote.number) if is_same else Step.RUN
        step = Step(min([theirs, *(turn.step for turn in own)]))
        return step, [turn.agreeing_on(step) for turn in own]

    def _capture(self, turns: Sequence[Turn], settings: Mapping[str, Any]) -> None:
        """Have all ranks capture the run that they have just sampled."""
        channel = self._channel

        def doubts_after(stage: str) -> list[str]:
            channel.send("capture", {"stage": stage, "switches": settings})
            own = [turn.doubt_after(stage) for turn in turns]
            return own + [reply.header["doubt"] for reply in channel.settle().values()]

        doubt = first_doubt(doubts_after)
        for turn in turns:
            turn.conclude(doubt)
        channel.ask("conclude", {"doubt": doubt})
        warn_of(doubt)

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

    def _numbers(self, inputs: Sequence[Any]) -> tuple[list[int], list[int | None]]:
        """Return the weights' numbers on the workers, and each input's, which is None for data."""
        stamp, handles, weights, known = self._known
        if self._weight_places and (assumed_stamp() != stamp or None in map(call, handles)):
            is_frozen = self._graph.options.weight_cache == "frozen"
            found = self._weights.remotes([inputs[i] for i in self._weight_places], is_frozen)
            weights, known = [remote.number for remote in found], list(known)
            for place, number in zip(self._weight_places, weights, strict=True):
                known[place] = number
            self._known = _Weights(verified_stamp(), list(map(weakref.ref, found)), weights, known)
        numbers = known[: len(inputs)]
        for place in (place for place in self._other_places if place < len(inputs)):
            if remote := getattr(peek(inputs[place]), REMOTE, None):
                if remote.channel is not self._channel:
                    raise InputError(STATE_LOST)
                numbers[place] = remote.number
        return weights, numbers
