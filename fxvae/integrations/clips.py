"""Records a method on a short clip, and cuts that into chunks which serve a clip of any length."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxvae.capture.direct import record
from fxvae.capture.rehearsal import Rehearsal, rehearse
from fxvae.capture.subclasses import unwrapped
from fxvae.errors import CaptureError
from fxvae.integrations.holders import models_of, modules_of
from fxvae.ir.metadata import type_of
from fxvae.ir.types import TensorType
from fxvae.options import Options
from fxvae.partition.registry import has_rule
from fxvae.runtime import plan_cache
from fxvae.runtime.chunked import ChunkedFunction, Clip
from fxvae.runtime.modes import apply_mode
from fxvae.runtime.sync import heartbeat
from fxvae.streaming.chunks import Chunks, NotCausal, cut_into_chunks
from fxvae.support._torch.dispatch import tree_flatten, tree_unflatten
from fxvae.support.progress import announce
from fxvae.support.snapshot import Path, Snapshot, unchanged
from fxvae.support.trees import tensors_in

T = TypeVar("T")

#: The chunks of a short clip. Wan's fourth is the first that repeats, and its state lasts for two.
SHORT = 8


@dataclass(frozen=True)
class Call:
    """The arguments of a call, the first tensor of which has frames along ``dim``."""

    leaves: list[Any]
    structure: Any
    dim: int

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any], *, dim: int = -3) -> Call | None:
        leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
        first = next((x for x in leaves if isinstance(x, Tensor)), None)
        if first is None or first.ndim < 4 or not -first.ndim <= dim < first.ndim:
            return None
        return Call(leaves, structure, dim % first.ndim)

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self.leaves if isinstance(x, Tensor)]

    @property
    def frames(self) -> int:
        return self.tensors[0].shape[self.dim]

    def with_frames(self, frames: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return arguments for another length. Their tensors are all distinct, and blank."""
        blanks = iter([type_.empty() for type_ in self.types(frames)])
        leaves = [next(blanks) if isinstance(x, Tensor) else x for x in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return args, kwargs

    def types(self, frames: int) -> list[TensorType]:
        first, *others = map(TensorType.of, self.tensors)
        shape = *first.shape[: self.dim], frames, *first.shape[self.dim + 1 :]
        return [replace(first, shape=shape), *others]

    @property
    def kind(self) -> Hashable:
        """Equal for calls that differ only in their values and their length."""
        device = self.tensors[0].device.type
        casts = device != "meta" and torch.is_autocast_enabled(device)
        others = repr([x for x in self.leaves if not isinstance(x, Tensor)])
        autocast = casts and torch.get_autocast_dtype(device)
        return self.structure, self.dim, *self.types(0), others, autocast


@dataclass(frozen=True)
class Recorded:
    """A call on a short clip, as chunks."""

    chunks: Chunks
    function: ChunkedFunction
    #: What it returned, with a fake tensor in place of each result.
    result: Any
    #: Each weight, as its path in a snapshot and its number within that tensor, or else as itself.
    sources: Sequence[tuple[Path, int] | Tensor]
    weight_types: Sequence[TensorType]

    def weights(self, snapshot: Snapshot) -> list[Tensor]:
        """Return the weights as they are now. Offloading replaces them for each call."""
        return [
            x if isinstance(x, Tensor) else unwrapped([snapshot.tensor(x[0])])[x[1]]
            for x in self.sources
        ]


class Clips:
    """The recordings of one method of ``owner``, as many as the process keeps plans."""

    def __init__(
        self, method: Callable[..., Any], owner: Any, options: Options, mode: str = "default"
    ) -> None:
        self.options, self._mode = options, mode
        self._method, self.owner = method, owner
        self._known: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def snapshot(self) -> Snapshot:
        with self._lock:  # Another thread may be recording.
            return Snapshot(self._owners())

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what ``make`` gave for ``key``, which must hold the key of a snapshot."""
        with self._lock:
            if key in self._known:
                found: T = self._known.pop(key)
            else:
                with heartbeat.compiling():
                    found = make()
            self._known[key] = found
            # Each size has a short recording, and a verdict for each way that it is used.
            for oldest in list(self._known)[: -2 * plan_cache.limit()]:
                del self._known[oldest]
            return found

    def clear(self) -> None:
        with self._lock:
            self._known.clear()

    def rehearse(self, call: Call, frames: int) -> Rehearsal:
        with self._lock, unchanged(self._owners()):
            return rehearse(self._method, *call.with_frames(frames))

    def record(self, call: Call, lengths: Sequence[int], settings: Hashable) -> Recorded:
        """Return the chunks of a clip that comes in ``lengths``, or raise ``NotCausal``."""
        key = "recording", settings, call.kind, *lengths
        return self.remembered(key, lambda: self._record(call, lengths))

    def _record(self, call: Call, lengths: Sequence[int]) -> Recorded:
        announce("tracing")
        args, kwargs = call.with_frames(sum(lengths))
        with unchanged(self._owners()) as before:
            try:
                recording = record(self._method, args, kwargs, has_rule, models_of(self.owner))
            except CaptureError as error:
                raise NotCausal(str(error).rstrip(".")) from None
            is_stateful = before.has_changed() or self._differs_next_time(call, lengths, before)
        if not recording.outputs or len(tensors_in(recording.result)) != len(recording.outputs):
            raise NotCausal("it returns something other than frames")
        program, count = recording.program, len(call.tensors)
        convolutions = program.graph.find_nodes(
            op="call_function", target=torch.ops.aten.convolution.default
        )
        for x, weight in (map(type_of, node.all_input_nodes[:2]) for node in convolutions):
            if x.dtype != weight.dtype:
                raise NotCausal(f"it would convolve {x} with weights of {weight}")
        paths = {
            id(x): (path, number)
            for path, tensor in before.tensors.items()
            for number, x in enumerate(unwrapped([tensor]))
        }
        weights, names = recording.inputs[count:], [node.name for node in program.inputs]
        chunks = cut_into_chunks(program, 0, call.dim, lengths)
        if is_stateful:
            raise NotCausal("it changes the model's own state, which a later call may read")
        options = apply_mode(self.options, self._mode, program.device)
        return Recorded(
            chunks,
            ChunkedFunction(options, Clip(0, call.dim), dict(list(enumerate(names))[count:])),
            recording.result,
            [paths.get(id(x), x) for x in weights],
            list(map(TensorType.of, weights)),
        )

    def _differs_next_time(self, call: Call, lengths: Sequence[int], before: Snapshot) -> bool:
        """Whether the attributes that a first call has added matter to a second."""
        if (after := Snapshot(self._owners())).values == before.values:
            return False
        second = rehearse(self._method, *call.with_frames(sum(lengths[:2])))
        has_changed = after.has_changed()
        before.restore()
        return has_changed or second.ops != self.rehearse(call, sum(lengths[:2])).ops

    def _owners(self) -> list[Any]:
        modules = modules_of(models_of(self.owner))
        return modules if self.owner in modules else [self.owner, *modules]
