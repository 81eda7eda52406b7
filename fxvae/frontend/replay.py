"""Runs a long clip through the chunks of a short one, so that start-up does not grow with it.

Dynamo would trace every pass of the model's loop over frames. Here a dry run shows that the long
clip only makes more passes, and a guard says for how long that holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxvae.capture.dry_run import Blank, DryRun
from fxvae.capture.strides import Strided
from fxvae.chunking.bands.clip import Clip, FrameAxis
from fxvae.chunking.chunks import Chunk, NotCausal
from fxvae.driver.clips import plan_clip
from fxvae.driver.fit import Plans, fit
from fxvae.frontend.chunk_size import MOST_PASSES, largest_join
from fxvae.frontend.clip_call import ClipCall, is_plain_argument
from fxvae.frontend.clips import SHORT, Clips, FrameLoop, Recorded, Sample
from fxvae.frontend.derivatives import records_gradients
from fxvae.frontend.sandbox import Sandbox
from fxvae.frontend.stream_proof import Prover
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.runtime.cache import Cache
from fxvae.runtime.choosing import with_choices
from fxvae.runtime.chunked import Cursor, dense
from fxvae.support._torch.modules import parameters_of
from fxvae.support.group_info import GroupInfo
from fxvae.support.trees import map_tensors, tensors_in

#: A clip of up to this many passes is traced whole, which is then as quick.
_MOST_TRACED = 4
#: The frames that a model's loop may take in each pass.
_STRIDES = (1, 2, 4, 8, 16)
#: A model's own tiles are a loop each. Traced whole, they can go to ranks one by one.
_SAMPLE = Sample(most_loops=1)
_TRAINS = "the call records gradients"


class ReplayPlan(NamedTuple):
    """What all calls with one dry run have in common."""

    recorded: Recorded
    passes: FrameLoop
    chunks: Sequence[Chunk]


class Traced(NamedTuple):
    """A call that is not replayed."""

    #: Why not. None where a replay would gain nothing, as for a picture or a short clip.
    reason: str | None = None

    @property
    def remarks(self) -> list[str]:
        return [f"The clip is traced whole, as {self.reason}."] if self.reason else []


@dataclass(frozen=True)
class Replay:
    """One call on a long clip."""

    plan: ReplayPlan
    #: What the call returns, with blanks for its tensors.
    result: Any
    inputs: Sequence[Tensor]
    call: ClipCall
    #: Runs the model's code again, for a check.
    sandbox: Sandbox
    #: Lines for the call's explanation.
    remarks: Sequence[str] = ()

    def joined(self, memo: Cache[Any], room: float = math.inf, most: int = MOST_PASSES) -> Replay:
        """Return this with up to ``most`` repeating passes in each chunk, within ``room`` bytes."""
        chunks, cycle = self.plan.chunks, self.plan.recorded.chunks.cycle
        if not (room and cycle and len(cycle) == 1 and len(chunks) > cycle.start):
            return self
        chunk, dim = chunks[cycle.start], self.call.dim
        key = "joined", chunk.key, room, most
        joined, passes = memo.made(key, partial(largest_join, chunk, dim, room, most))
        # What is left over runs pass by pass, so that no length needs a program of its own.
        count = (len(chunks) - cycle.start) // passes
        if passes == 1 or not count:
            return self
        chunks = [*chunks[: len(chunks) - count * passes], *[joined] * count]
        remark = f"The clip runs in chunks of up to {passes} passes, also in the unsplit figures."
        return replace(self, plan=self.plan._replace(chunks=chunks), remarks=[remark])

    def plan_for(self, world_size: int, options: Options) -> Plans:
        """Plan each chunk and then its delivery, for ranks that are not real."""
        clip = Clip(self.plan.chunks, FrameAxis(0, self.call.dim))
        options = with_choices(options, clip.chunks[0].program, GroupInfo(size=world_size))
        return fit(plan_clip(clip, world_size, options, is_report=True))

    def run(self, options: Options) -> Any:
        chunks = self.plan.chunks
        allocate = self._allocate if options.output == "all" else partial(dense, chunks[0])
        function = self.plan.recorded.function
        return self.returning(function(chunks, self.inputs, Cursor(allocate=allocate)))

    def returning(self, outputs: Sequence[Tensor]) -> Any:
        """Return what the call returns, with these tensors in it."""
        remaining = iter(outputs)
        return map_tensors(lambda _: next(remaining), self.result)

    def step_through(
        self, run: Callable[[int, Sequence[Any]], Sequence[Any]], inputs: Sequence[Any]
    ) -> list[Any]:
        """Pass each chunk to ``run``, and then each delivery. Return the outputs of the clip.

        ``run`` takes the number of a step, as ``plan_for`` counts them, and its inputs. It alone
        looks into the state, which so need not be tensors. The ``inputs`` may be FX proxies.
        """
        clip, *others = inputs
        dims, dim = self.plan.chunks[0].dims, self.call.dim
        state: list[Any] = []
        pieces, start = [], 0
        for number, chunk in enumerate(self.plan.chunks):
            stop = start + type_of(chunk.program.inputs[0]).shape[dim]
            frames = aten.contiguous.default(aten.slice.Tensor(clip, dim, start, stop))
            outputs = run(2 * number, [frames, *others, *(state[i] for i in chunk.reads)])
            kept = outputs[len(dims) : len(chunk.program.outputs)]
            state, start = [*(state[i] for i in chunk.carries), *kept], stop
            pieces.append(outputs[: len(dims)])
        delivered = [run(2 * number + 1, each) for number, each in enumerate(pieces)]
        return [aten.cat.default([each[i] for each in delivered], d) for i, d in enumerate(dims)]

    def _allocate(self, types: Sequence[TensorType]) -> list[Tensor]:
        """Make results that lie and share memory as they would on one device."""
        blanks = [x for x in tensors_in(self.result) if isinstance(x, Blank)]
        buffers: dict[int | str, Tensor] = {}
        for x, type_ in zip(blanks, types, strict=True):
            if x.storage_id not in buffers:
                stop = max(Strided.of(y).stop for y in blanks if y.storage_id == x.storage_id)
                count = -(-stop // type_.dtype.itemsize)
                buffers[x.storage_id] = torch.empty(count, dtype=type_.dtype, device=type_.device)
        return [Strided.of(x).view_of(buffers[x.storage_id]).detach() for x in blanks]


def find_replay(
    clips: Clips,
    modules: Sequence[nn.Module],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    obstacle: Callable[[], str | None],
    *,
    keeps: bool,
) -> Replay | Traced:
    """Return how to make a call. ``obstacle`` may give the caller's own reason against a replay.

    With ``keeps``, the model and the guard are set up for later calls.
    """
    if (call := _long_clip(modules, args, kwargs)) is None:
        return Traced()
    if reason := obstacle() or _obstacle(clips.options, modules, call):
        return Traced(reason)
    key, state = ("replay", call.kind, call.frames), clips.sandbox.state()
    if found := clips.guard.find(key, call, state):
        known, result = found.value
        replay = Replay(known, result, [*call.tensors, *found.weights], call, clips.sandbox)
        return Traced(_TRAINS) if records_gradients(replay.inputs) else replay
    # Tracing whole is always right, so a refusal needs no guard. It stands until a change shows.
    traced: Traced | None = clips.memo.get((key, state))
    if traced is not None:
        return traced
    try:
        outcome = clips.dry_run(call, call.frames)
        run = outcome.run
        if records_gradients(run.weights):
            return Traced(_TRAINS)
        plan = clips.memo.made(("plan", run.key), lambda: _plan(clips, call, run))
    except NotCausal as refusal:
        plan = Traced(str(refusal))
    if isinstance(plan, Traced):
        clips.memo.put((key, clips.sandbox.state()), plan)
        return plan
    if keeps:
        outcome.add_attributes()
        with suppress(NotCausal):  # The next call finds those attributes, and may then differ.
            following = clips.dry_run(call, call.frames) if outcome.additions else outcome
            if following.run.key == run.key and not following.additions:
                value = plan, following.run.result
                clips.guard.keep(key, value, call, call.frames, following, plan.passes.fewest)
    return Replay(plan, run.result, [*call.tensors, *run.weights], call, clips.sandbox)


def find_stream(
    clips: Clips, modules: Sequence[nn.Module], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Replay | None:
    """Return a replay that takes one frame at a time, as a stream does, if the model is causal.

    It needs no loop in the model's code, and is for calls that record no gradients.
    """
    call = _long_clip(modules, args, kwargs)
    if call is None or clips.options.strategy != "exact" or _obstacle_among(call):
        return None
    key = "no stream", call.kind, call.frames
    if clips.memo.get((key, clips.sandbox.state())):
        return None
    with suppress(NotCausal):
        proof, weights = Prover(clips).for_clip(call, FrameLoop(), call.frames)
        chunks = list(map(proof.recorded.chunks.at, range(call.frames)))
        if proof.recorded.chunks.cycle and _fill(chunks, proof.result):
            plan = ReplayPlan(proof.recorded, proof.passes, chunks)
            return Replay(plan, proof.result, [*call.tensors, *weights], call, clips.sandbox)
    clips.memo.put((key, clips.sandbox.state()), True)
    return None


def _long_clip(
    modules: Sequence[nn.Module], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> ClipCall | None:
    has_video_layers = any(issubclass(kind, nn.Conv3d) for kind in set(map(type, modules)))
    call = ClipCall.of(args, kwargs) if has_video_layers else None
    return call if call and call.frames > _MOST_TRACED else None


def obstacle_in(options: Options) -> str | None:
    """Return why these options rule out a replay, if they do."""
    if options.strategy != "exact" or options.shapes != "generic":
        return 'a replay needs strategy="exact" and shapes="generic"'
    return None


def _obstacle(options: Options, modules: Sequence[nn.Module], call: ClipCall) -> str | None:
    """Return what rules out a replay, if that shows without running the model's code."""
    if reason := obstacle_in(options):
        return reason
    if records_gradients([*call.tensors, *parameters_of(modules)]):
        return _TRAINS
    return _obstacle_among(call)


def _obstacle_among(call: ClipCall) -> str | None:
    """Return which of a call's arguments rules out a replay, if one does."""
    odd = [x for x in call.leaves if not is_plain_argument(x)]
    if odd and isinstance(odd[0], Tensor):
        return "an argument is sharded, or comes from a transform such as vmap"
    return f"it has an argument of type {type(odd[0]).__name__}" if odd else None


def _plan(clips: Clips, call: ClipCall, whole: DryRun) -> ReplayPlan | Traced:
    """Find the passes of the model's loop."""
    other = clips.dry_run(call, SHORT + (call.frames == SHORT)).run
    if len(other.ops) == len(whole.ops):  # It has no loop, or few passes.
        return Traced()
    for stride in _STRIDES:
        passes = FrameLoop(stride + call.frames % stride, stride)
        count = 1 + (call.frames - passes.first) // stride
        if count <= _MOST_TRACED:
            break
        if recorded := clips.repeating(call, passes, whole, count, _SAMPLE):
            chunks = list(map(recorded.chunks.at, range(count)))
            if _fill(chunks, whole.result):
                return ReplayPlan(recorded, passes, chunks)
    return Traced(f"no loop over its frames repeats one pass more than {_MOST_TRACED} times")


def _fill(chunks: Sequence[Chunk], result: Any) -> bool:
    """Whether the chunks make just the frames that the result has."""
    expected, dims = tensors_in(result), chunks[0].dims
    lengths = (
        sum(type_of(chunk.program.outputs[i]).shape[dim] for chunk in chunks)
        for i, dim in enumerate(dims)
    )
    return [x.shape[dim] for x, dim in zip(expected, dims, strict=True)] == list(lengths)
