"""Runs a program through fxvae, and compares each call with that of an eager twin."""

import itertools
import traceback
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch

import fxvae
from fxvae.runtime.chunked import ChunkedFunction
from tests.fuzz.changes.programs import RESET, WAYS, Call, Change

GOOD = ("equal", "refused")
_TOLERANCE = 1e-4


class Verdict(NamedTuple):
    #: One of `GOOD`, or what went wrong.
    kind: str
    detail: str
    #: How many calls were made, and how many of those ran as chunks. See `summary`.
    counts: Counter

    @property
    def is_fault(self):
        return self.kind not in GOOD


class Expected(NamedTuple):
    #: Any one of these is right.
    results: list
    #: What the hooks saw.
    seen: list


class EagerError(Exception):
    """The program is at fault, as it fails without fxvae."""


@torch.no_grad()
def compare(program):
    counts = Counter()
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = run_eagerly(program)
        except Exception as error:
            raise EagerError(str(program)) from error
        try:
            with program.loaded() as scope:
                return Verdict(*_run(program, scope, expected, counts), counts)
        except Exception as error:
            return Verdict(type(error).__name__, traceback.format_exc(-3), counts)
        finally:
            torch.compiler.reset()


def summary(counts):
    """Tracing every clip whole is exact too, and so is refusing every piece. This shows either."""
    return (
        f"{counts['replayed']} of {counts['long']} calls on long clips were replayed, and "
        f"{counts['streamed']} of {counts['stream']} pieces were streamed. After a change: "
        f"{counts['replayed after a change']} of {counts['long after a change']}, and "
        f"{counts['streamed after a change']} of {counts['stream after a change']}."
    )


def run_eagerly(program):
    """Return what is `Expected` of each call, by its place among the steps."""
    expected = {}
    with program.loaded() as scope:
        scope["decode"] = scope["vae"].decode
        scope["stream"] = stream = _EagerStream(scope["vae"])
        for place, step in enumerate(program.steps):
            if isinstance(step, Change):
                exec(step.code, scope)
                continue
            start = stream.frames
            result, seen = _call(program, step, scope)
            expected[place] = Expected([result], seen)
            if program.way == "stream":
                whole = _decode_whole(program, place, scope)
                expected[place].results.append(whole[:, :, start : stream.frames])
    return expected


class _EagerStream:
    """Runs the model's loop frame by frame, so that a change applies from the next frame on."""

    def __init__(self, vae):
        self._vae = vae
        self.reset()

    def reset(self):
        self._past, self.frames = None, 0

    def decode(self, z):
        if self._past is None:
            self._past = torch.zeros_like(z[:, :, :1])
        start, results = self.frames, []
        self.frames += z.shape[2]
        for i, frame in enumerate(z.split(1, 2), start):
            self._past, y = self._vae.step(self._past, frame, i, self.frames)
            results.append(self._vae.finish(y))
        return torch.cat(results, 2)


def _decode_whole(program, place, scope):
    """Decode the whole clip that a piece belongs to, with the model as it is now."""
    earlier, later = (
        list(itertools.takewhile(lambda step: step != RESET, steps))
        for steps in (reversed(program.steps[:place]), program.steps[place:])
    )
    pieces = [step for step in (*reversed(earlier), *later) if isinstance(step, Call)]
    vae = scope["vae"]
    buffers = [x.clone() for x in vae.buffers()]  # A batch norm in training writes to its own.
    whole = vae.decode(torch.cat([eval(piece.latents, scope) for piece in pieces], 2))
    for x, saved in zip(vae.buffers(), buffers, strict=True):
        x.copy_(saved)
    return whole


def _call(program, call, scope):
    scope["seen"].clear()
    result = eval(f"{WAYS[program.way][1]}({call.latents})", scope)
    return result, list(scope["seen"])


def _run(program, scope, expected, counts):
    """Return the kind of verdict, and its detail."""
    way, outcome = program.way, ("equal", "")
    must_stream = all(reading.streams for reading in program.readings)
    has_changed = has_changed_in_clip = is_refused = False
    with _counting_chunked_calls() as chunked:
        try:
            exec(WAYS[way][0], scope)
        except fxvae.FxvaeError as error:
            if way != "stream" or must_stream:
                raise
            return "refused", str(error)
        for place, step in enumerate(program.steps):
            if isinstance(step, Change):
                exec(step.code, scope)
                has_changed, has_changed_in_clip = True, step != RESET
                is_refused = is_refused and step != RESET
                continue
            if is_refused:  # The twin has gone on with this clip.
                continue
            suffixes = ("", " after a change") if has_changed else ("",)
            counts.update(way + suffix for suffix in suffixes)
            before = chunked.call_count
            try:
                result, seen = _call(program, step, scope)
            except fxvae.FxvaeError as error:
                if way != "stream" or (must_stream and not has_changed_in_clip):
                    raise
                outcome, is_refused = ("refused", str(error)), True
                continue
            if chunked.call_count > before:
                word = "streamed" if way == "stream" else "replayed"
                counts.update(word + suffix for suffix in suffixes)
            if difference := _difference(result, seen, expected[place]):
                return "wrong value", f"On {step.latents}, {difference}"
    return outcome


def _counting_chunked_calls():
    run = ChunkedFunction.__call__
    return mock.patch.object(ChunkedFunction, "__call__", autospec=True, side_effect=run)


def _difference(result, seen, expected):
    if not any(_is_close(result, each) for each in expected.results):
        sums = " or ".join(dict.fromkeys(f"{each.sum():.4f}" for each in expected.results))
        return f"the result sums to {result.sum():.4f}, and eager's to {sums}."
    if len(seen) != len(expected.seen) or not all(map(_is_close, seen, expected.seen)):
        return f"the hooks saw {seen}, and eager's saw {expected.seen}."
    return None


def _is_close(actual, wanted):
    if (type(actual), actual.shape, actual.dtype) != (torch.Tensor, wanted.shape, wanted.dtype):
        return False
    return not actual.is_meta and torch.allclose(actual, wanted, _TOLERANCE, _TOLERANCE)
