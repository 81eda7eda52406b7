"""Runs a long clip through the chunks of a short one, so that start-up does not grow with it.

Dynamo would trace every pass of the model's loop over frames. Here a rehearsal shows that the long
clip only makes more passes, and a snapshot of the model's settings stands in for Dynamo's guards.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxvae.capture.sharded import ShardedTensor
from fxvae.capture.strides import Strided
from fxvae.integrations.clips import SHORT, Call, Clips, Recorded
from fxvae.integrations.holders import models_of, modules_of
from fxvae.ir.metadata import type_of
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.runtime.chunked import Cursor, dense
from fxvae.streaming.chunks import Chunk
from fxvae.support._torch.modules import has_hooks
from fxvae.support.snapshot import Snapshot
from fxvae.support.trees import map_tensors, tensors_in
from fxvae.targets import choose_compiler, frees_donations

#: A clip of up to this many chunks is traced whole, which is then as quick.
_MOST_TRACED = 4
#: The frames that a model's loop may take in each pass.
_STRIDES = (1, 2, 4, 8, 16)
_PLAIN = (type(None), bool, int, float, str, Enum, torch.dtype, Tensor)


class _Script(NamedTuple):
    """What all calls of one kind and length have in common."""

    recorded: Recorded
    chunks: Sequence[Chunk]
    #: What such a call returns, in meta tensors.
    result: Any


class Replay:
    """One call on a long clip."""

    def __init__(self, script: _Script, call: Call, snapshot: Snapshot, options: Options) -> None:
        self._recorded, self.chunks, self._result = script
        self._inputs = [*call.tensors, *script.recorded.weights(snapshot)]
        self._is_whole = options.output == "all"

    def run(self) -> Any:
        cursor = Cursor(
            allocate=self._allocate if self._is_whole else partial(dense, self.chunks[0])
        )
        outputs = iter(self._recorded.function(self.chunks, self._inputs, cursor))
        return map_tensors(lambda _: next(outputs), self._result)

    def _allocate(self, types: Sequence[TensorType]) -> list[Tensor]:
        """Make results that lie and share memory as they would on one device."""
        buffers: dict[torch.UntypedStorage, Tensor] = {}
        found = []
        for like, type_ in zip(tensors_in(self._result), types, strict=True):
            if (storage := like.untyped_storage()) not in buffers:
                count = storage.nbytes() // type_.dtype.itemsize
                buffers[storage] = torch.empty(count, dtype=type_.dtype, device=type_.device)
            found.append(Strided.of(like).view_of(buffers[storage]).detach())
        return found


def find_replay(clips: Clips, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Replay | None:
    """Return how to replay a call. None if it must be traced whole."""
    if (call := Call.of(args, kwargs)) is None or not _may_replay(clips, call):
        return None
    snapshot = clips.snapshot()
    settings = snapshot.key()

    def find() -> _Script | None:
        try:
            return _find(clips, call, settings)
        except Exception:  # Such as from code that needs values. Dynamo can run that.
            return None

    script = clips.remembered(("replay", settings, call.kind, call.frames), find)
    return script and Replay(script, call, snapshot, clips.options)


def _may_replay(clips: Clips, call: Call) -> bool:
    """Whether nothing that is quick to see speaks against a replay."""
    options, tensors = clips.options, call.tensors
    modules = modules_of(models_of(clips.owner))
    if call.frames <= _MOST_TRACED or not any(isinstance(each, nn.Conv3d) for each in modules):
        return False
    # A limit must also cover the whole result, of which no chunk's plan knows.
    if options.memory_limit or options.strategy != "exact" or options.shapes != "generic":
        return False
    weights = (weight for module in modules for weight in module.parameters(recurse=False))
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*tensors, *weights)):
        return False
    is_plain = all(isinstance(x, _PLAIN) and not isinstance(x, ShardedTensor) for x in call.leaves)
    frees = frees_donations(options, choose_compiler(options, tensors[0].device))
    return is_plain and frees and not has_hooks(modules)


def _find(clips: Clips, call: Call, settings: Hashable) -> _Script | None:
    whole = clips.rehearse(call, call.frames)
    for stride in _STRIDES:
        first = stride + call.frames % stride
        count = 1 + (call.frames - first) // stride
        if count <= _MOST_TRACED:
            return None
        other = SHORT + (count == SHORT)
        short = clips.rehearse(call, first + (other - 1) * stride)
        if short.ops == whole.ops:  # It has no loop, and so takes no longer to trace.
            return None
        if whole.repeats(short, abs(count - other)):
            recorded = clips.record(call, [first, *[stride] * (SHORT - 1)], settings)
            if recorded.chunks.cycle is None:
                return None
            script = _Script(recorded, list(map(recorded.chunks.at, range(count))), whole.result)
            return script if _has_shapes_of_result(script) else None
    return None


def _has_shapes_of_result(script: _Script) -> bool:
    expected, dims = tensors_in(script.result), script.chunks[0].dims
    lengths = (
        sum(type_of(chunk.program.outputs[i]).shape[dim] for chunk in script.chunks)
        for i, dim in enumerate(dims)
    )
    return [x.shape[dim] for x, dim in zip(expected, dims, strict=True)] == list(lengths)
