"""Plans and runs the chunks of a clip in turn. Their state stays sharded in between."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fxvae.chunking.bands.clip import Clip, FrameAxis, ShardSpecs
from fxvae.chunking.chunks import Chunk
from fxvae.cost.memory import ClipMemory
from fxvae.driver.clips import in_turn, plan_clip, with_state
from fxvae.driver.fit import fit, may_need_script
from fxvae.driver.partitioned import PartitionedProgram, Role
from fxvae.errors import InputError
from fxvae.ir.digest import digest
from fxvae.ir.metadata import type_of
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.report.summary import GraphFacts, warn_of_plan
from fxvae.runtime.choosing import with_choices
from fxvae.runtime.dispatch import Call, Dispatcher
from fxvae.runtime.executable import Executable
from fxvae.runtime.loading import Loaded, copy_state, for_group, load, load_script
from fxvae.runtime.observation import record, report_progress
from fxvae.runtime.scripts import Allocate, ScriptRunner
from fxvae.runtime.switches import planned_switch
from fxvae.runtime.sync.failures import lacks_memory
from fxvae.runtime.sync.groups import find_group
from fxvae.runtime.sync.recovery import Collective
from fxvae.support._torch.modes import without_function_modes
from fxvae.support.group_info import GroupInfo
from fxvae.targets.donation import Donated

STATE_LOST = (
    "An earlier piece failed or was interrupted half way, so the state of this stream is lost. "
    "Call reset() on every rank, and begin the clip again."
)


@dataclass
class Cursor:
    """How far a clip has come, and this rank's share of the state there."""

    chunks: int = 0
    state: list[Tensor] = field(default_factory=list)
    shard_specs: ShardSpecs = ()
    #: Names the state, alike on all ranks. None while it is half updated.
    identity: str | None = "the start of a clip"
    #: Given only for a whole clip, whose state is not needed afterwards.
    allocate: Allocate | None = None
    #: During :meth:`backed_up`: what copies the state, the copy, and the identity of that.
    _copy: Callable[[Sequence[Tensor]], list[Tensor]] | None = None
    _backup: list[Tensor] | None = None
    _identity: str | None = None

    def begin(self) -> None:
        """Mark the state as half updated. The call may be a repeat, or a retry."""
        if not self.chunks:
            self.state = []
        elif self.identity is None and self._backup is None:  # A call that was given up has run on.
            raise InputError(STATE_LOST)
        elif self._copy:
            if self._backup is not None:
                self._restore()
            copy, self._copy = self._copy, None  # If it finds no room, a retry goes without.
            self._backup, self._copy = copy(self.state), copy
        self.identity = None

    @contextmanager
    def backed_up(self, copy: Callable[[Sequence[Tensor]], list[Tensor]]) -> Iterator[None]:
        """Wrap a call, which then keeps the state that it began with if memory runs out."""
        self._copy, self._identity = copy, self.identity
        try:
            yield
        except Exception as error:
            if self._backup is not None and lacks_memory(error):
                self._restore()
            raise
        finally:
            self._copy = self._backup = None

    def _restore(self) -> None:
        self.state, self.identity, self._backup = self._backup or [], self._identity, None

    def advance(self, chunk: Chunk, run: Callable[..., Sequence[Tensor]]) -> list[Donated]:
        """Give the state away to a chunk, take its new state, and return its pieces of results."""
        donated = [Donated(self.state[i]) for i in chunk.reads]
        self.state = [self.state[i] for i in chunk.carries]
        outputs = run(*donated)
        self.state += outputs[len(chunk.dims) : len(chunk.program.outputs)]
        return list(map(Donated, outputs[: len(chunk.dims)]))


@dataclass(frozen=True)
class _Sequence(Executable):
    #: Each chunk and then its delivery, or else one script.
    parts: Sequence[Loaded]
    #: The order in which those run.
    steps: Sequence[int]
    shard_specs: ShardSpecs
    #: The plans of each chunk and its delivery, also where one script runs in their place.
    plans: Sequence[PartitionedProgram]
    summary: GraphFacts

    def collectives(self) -> Sequence[Collective]:
        return list(chain.from_iterable(self.parts[step].collectives() for step in self.steps))


#: Programs that some sequence still runs. Recordings of one model at one size share them.
_compiled: WeakValueDictionary[Hashable, Loaded] = WeakValueDictionary()


class ChunkedFunction:
    """Runs any number of chunks as one call of the ranks.

    ``weights`` names those inputs. ``report`` is told of the last chunk of each call.
    """

    def __init__(
        self,
        options: Options,
        clip: FrameAxis,
        weights: Mapping[int, str],
        report: Callable[[GraphFacts], None],
    ) -> None:
        self._options, self._clip, self._report = options, clip, report
        self._dispatcher = Dispatcher[_Sequence](options, weights)

    @without_function_modes()
    def __call__(
        self, chunks: Sequence[Chunk], inputs: Sequence[Tensor], cursor: Cursor
    ) -> Sequence[Tensor]:
        """Return the results for the frames in ``inputs``, and move ``cursor`` past them."""
        assert cursor.identity
        group = find_group(self._options.group)
        clip = Clip(chunks, self._clip, cursor.shard_specs, is_whole=bool(cursor.allocate))
        key = *(chunk.key for chunk in chunks), clip.shard_specs, clip.is_whole, planned_switch()
        build = partial(self._build, clip, group)
        state = {len(inputs): cursor.identity}
        may_retry = self._options.memory_limit == "auto"
        with cursor.backed_up(partial(copy_state, group)) if may_retry else nullcontext():
            built, outputs, call = self._dispatcher(
                Call(
                    group,
                    key,
                    [*inputs, cursor],
                    build,
                    state=state,
                    may_repeat=not cursor.chunks,
                    may_fit=True,
                )
            )
        cursor.chunks, cursor.shard_specs = cursor.chunks + len(chunks), built.shard_specs
        cursor.identity = f"the state after {cursor.chunks} frames, of call {call}"
        for planned in built.plans:
            record(planned)
        self._report(built.summary)
        return outputs

    def _build(
        self, clip: Clip, group: GroupInfo, options: Options, inputs: Sequence[Any]
    ) -> _Sequence:
        chunks, parts = clip.chunks, list[Loaded]()
        options = with_choices(options, chunks[0].program, group)
        if any(may_need_script(chunk.program, options) for chunk in dict.fromkeys(chunks)):
            fitted = fit(plan_clip(clip, group.size, for_group(options, group)))
            if fitted[0].script:
                return _scripted(fitted, group, inputs[:-1])
            options = fitted[0].options

        def plan(
            program: Program, key: Hashable, specs: ShardSpecs, role: Role
        ) -> PartitionedProgram:
            given = self._with_frames(inputs[:-1], program, 0) if role == "chunk" else []
            strides = (x.stride() for x in given)
            key = key, specs, group, repr(options), planned_switch(), *strides
            if (part := _compiled.get(key)) is None:
                # Any other program runs once in a clip, and is not worth the memory of a graph.
                repeats = any(program is x.program and _keeps_its_state(x) for x in chunks)
                own = options if repeats else replace(options, device_graphs=False)
                graph = with_state(program, specs, role, own)
                part = _compiled[key] = load(graph, group, given)
            parts.append(part)
            return part.planned

        plans, after = in_turn(chunks, clip.shard_specs, plan)
        steps, memory = list(range(len(parts))), ClipMemory.of([each.plan for each in plans], 0)
        if memory.is_late:
            steps = steps[::2] + steps[1::2]
        return _Sequence(
            run=partial(self._run, chunks, parts, steps, group.rank),
            device=parts[0].device,
            facts={name: digest(part.facts[name] for part in parts) for name in parts[0].facts},
            schedule=[exchange for step in steps for exchange in parts[step].schedule],
            generators=None,
            peak=lambda: memory.peak,
            is_pure=all(part.is_pure for part in parts),
            device_graphs=list(dict.fromkeys(x for part in parts for x in part.device_graphs)),
            parts=parts,
            steps=steps,
            shard_specs=after,
            plans=[replace(plans[0], clip=clip), *plans[1:]],
            summary=parts[-2].summary,
        )

    def _run(
        self,
        chunks: Sequence[Chunk],
        parts: Sequence[Loaded],
        steps: Sequence[int],
        rank: int,
        *inputs: Any,
    ) -> Sequence[Tensor]:
        """Run the ``parts`` in the order of ``steps``."""
        *given, cursor = inputs
        dims, deliveries = chunks[0].dims, [part.planned.plan for part in parts[1::2]]
        types = [
            _joined([p.outputs[i].on(rank) for p in deliveries], d) for i, d in enumerate(dims)
        ]
        pieces: deque[list[Donated]] = deque()
        results: Sequence[Tensor] = ()
        start, written = 0, [0] * len(dims)
        cursor.begin()
        for done, step in enumerate(steps):
            report_progress(done, len(steps))
            chunk, run = chunks[step // 2], parts[step].run
            if step % 2 == 0:
                own = self._with_frames(given, chunk.program, start)
                start += own[self._clip.place].shape[self._clip.dim]
                pieces.append(cursor.advance(chunk, partial(run, *own)))
                if cursor.allocate and step == len(parts) - 2:
                    cursor.state.clear()
            elif len(chunks) == 1:
                return run(*pieces.popleft())[: len(dims)]
            else:
                results = results or (cursor.allocate or partial(dense, chunk))(types)
                for i, piece in enumerate(run(*pieces.popleft())[: len(dims)]):
                    results[i].narrow(dims[i], written[i], piece.shape[dims[i]]).copy_(piece)
                    written[i] += piece.shape[dims[i]]
        return results

    def _with_frames(self, inputs: Sequence[Tensor], program: Program, start: int) -> list[Tensor]:
        """Return the inputs with only the frames of one chunk."""
        place, dim = self._clip
        type_ = type_of(program.inputs[place])
        frames = type_.empty().copy_(inputs[place].narrow(dim, start, type_.shape[dim]))
        return [frames if i == place else x for i, x in enumerate(inputs)]


def _scripted(
    plans: Sequence[PartitionedProgram], group: GroupInfo, inputs: Sequence[Tensor]
) -> _Sequence:
    """Load the script that runs in place of some chunks."""
    warn_of_plan(plans[-2])
    loaded = load_script(plans, group, inputs)
    runner = loaded.run
    assert isinstance(runner, ScriptRunner)
    script = runner.planned.script

    def run(*inputs: Any) -> Sequence[Tensor]:
        *given, cursor = inputs
        cursor.begin()
        table, cursor.state = dict(zip(script.before, cursor.state, strict=True)), []
        results = runner.run(given, table, cursor.allocate)
        cursor.state = [table[slot] for slot in script.after]
        return results

    return _Sequence(
        run=run,
        device=loaded.device,
        facts=loaded.facts,
        schedule=loaded.schedule,
        generators=None,
        peak=loaded.peak,
        is_pure=loaded.is_pure,
        parts=[loaded],
        steps=[0],
        shard_specs=runner.planned.state,
        plans=[loaded.planned, *plans[1:]],
        summary=GraphFacts.of(plans[-2]),
    )


def _keeps_its_state(chunk: Chunk) -> bool:
    """Whether a chunk adds as much to the state as it drops, as one that repeats must."""
    program = chunk.program
    read = zip(chunk.reads, sorted(program.donated), strict=True)
    dropped = (program.inputs[place] for slot, place in read if slot not in chunk.carries)
    added = program.outputs[len(chunk.dims) :]
    return sum(type_of(x).nbytes for x in dropped) == sum(type_of(x).nbytes for x in added)


def _joined(pieces: Sequence[TensorType], dim: int) -> TensorType:
    shape, length = pieces[0].shape, sum(piece.shape[dim] for piece in pieces)
    return replace(pieces[0], shape=(*shape[:dim], length, *shape[dim + 1 :]))


def dense(chunk: Chunk, types: Sequence[TensorType]) -> list[Tensor]:
    """Allocate results, each by itself."""
    return [
        torch.empty_permuted(type_.shape, order, dtype=type_.dtype, device=type_.device)
        for type_, order in zip(types, chunk.program.dim_orders, strict=False)
    ]
