"""Finds the chunks for the next piece of a stream, and proves that they are the model's.

A stream has no last frame, so the proof is made for a clip that is longer than the stream so far,
and again for one twice as long when the stream gets there.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fxvae.capture.dry_run import DryRun
from fxvae.chunking.chunks import NotCausal
from fxvae.frontend.clip_call import ClipCall
from fxvae.frontend.clips import SHORT, Clips, FrameLoop, Recorded, Sample

#: The first proof is for a clip of this many frames.
_LEAST = 32
#: So many frames show all that a pass does, from the first to one that repeats.
_FEW = SHORT // 2
_BY_FRAME = FrameLoop()
#: The second is for loops that take several frames at once. It is worth recording in a long stream.
_SAMPLES = Sample(), Sample(_LEAST, step=8)


class Proof(NamedTuple):
    recorded: Recorded
    #: How many frames it holds for.
    frames: int
    #: Whether those frames repeat the passes of a short clip. Otherwise each was recorded.
    repeats: bool
    #: What the method returns, with blanks for its tensors.
    result: Any


class Prover:
    """Proves the pieces of one clip in turn."""

    def __init__(self, clips: Clips) -> None:
        self.clips = clips
        #: Where no guard can keep it: the last proof, the state, and the key of a short dry run.
        self._unguarded: tuple[Proof, str, str] | None = None

    def prove(
        self, call: ClipCall, start: int, before: Recorded | None
    ) -> tuple[Proof, Sequence[Tensor]]:
        """Return a proof for the piece that follows ``start`` frames, and the model's weights.

        Those frames have gone through the chunks of ``before``. If the model would now compute them
        in another way, the state that they have left is of no use, and this raises ``NotCausal``.
        """
        stop = start + call.frames
        frames = max(_LEAST, 1 << (stop - 1).bit_length())
        try:
            proof, weights = self._for_clip(call, frames)
            if proof.frames < stop:
                proof, weights = self._for_clip(call, 2 * frames)
            _check_start(proof.recorded, before, start)
        except NotCausal:
            # It may repeat one pass up to the end of this piece, and depart from that only later.
            proof, weights = self._for_clip(call, max(stop, SHORT))
            if not proof.repeats:
                raise
            _check_start(proof.recorded, before, start)
        return proof, weights

    def _for_clip(self, call: ClipCall, frames: int) -> tuple[Proof, Sequence[Tensor]]:
        clips = self.clips
        key, state = ("stream", call.kind, frames), clips.sandbox.state()
        if found := clips.guard.find(key, call, state):
            return found.value, found.weights
        if self._unguarded and (self._unguarded[0].frames, self._unguarded[1]) == (frames, state):
            # A long dry run for each piece would take ever more time, so a short one stands in.
            short = clips.dry_run(call, _FEW).run
            if short.key == self._unguarded[2]:
                return self._unguarded[0], short.weights
        outcome = clips.dry_run(call, frames)
        run = outcome.run
        known = clips.memo.made((key, run.key), partial(self._new_proof, call, frames, run))
        proof = known._replace(result=run.result)
        if not clips.guard.keep(key, proof, call, frames, outcome, _BY_FRAME.fewest):
            short = clips.dry_run(call, _FEW).run
            is_alike = list(map(id, short.weights)) == list(map(id, run.weights))
            self._unguarded = (proof, outcome.state, short.key) if is_alike else None
        return proof, run.weights

    def _new_proof(self, call: ClipCall, frames: int, run: DryRun) -> Proof:
        clips = self.clips
        for sample in _SAMPLES if frames > _LEAST else _SAMPLES[:1]:
            if recorded := clips.repeating(call, _BY_FRAME, run, frames, sample):
                return Proof(recorded, frames, True, run.result)
        short = clips.record(call, _BY_FRAME, SHORT, clips.dry_run(call, SHORT).run)
        recorded = clips.record(call, _BY_FRAME, frames, run)
        if not recorded.chunks.extends(short.chunks):
            raise NotCausal("what it does with a frame depends on the length of the clip")
        # Near the end of a clip, a chunk leaves out state that only later ones would read.
        return Proof(recorded, frames if recorded.chunks.cycle else frames // 2, False, run.result)


def _check_start(now: Recorded, before: Recorded | None, frames: int) -> None:
    if before is None or before is now:
        return
    if any(now.chunks.at(i).key != before.chunks.at(i).key for i in range(frames)):
        raise NotCausal(
            "the model would now compute its earlier frames in another way: it has been changed, "
            "moved or cast, or it treats a longer clip differently"
        )
