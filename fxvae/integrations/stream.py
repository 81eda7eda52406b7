"""Decodes a video piece by piece, as its latent frames arrive."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from fxvae.errors import FxvaeError, InputError, OptionError
from fxvae.integrations.clips import SHORT, Call, Clips, Recorded
from fxvae.ir.types import TensorType
from fxvae.runtime.chunked import Cursor
from fxvae.runtime.sync.consistency import sync_call
from fxvae.runtime.sync.groups import find_group
from fxvae.streaming.chunks import NotCausal
from fxvae.support.once import warn_once
from fxvae.support.snapshot import Snapshot
from fxvae.support.trees import map_tensors

#: A clip of this many latent frames must be decoded as a short one is.
_LONG = 32
_CHANNEL_KEYS = ("latent_channels", "z_dim", "z_channels")

#: Sets up one call of the model, and yields the arguments as its method would get them.
Calling = Callable[[Sequence[Any], Mapping[str, Any]], AbstractContextManager[Any]]


class Stream:
    """One clip that is being decoded. :meth:`Handle.stream` makes it, and ``with`` closes it.

    Joined, its pieces equal the decode of the whole clip. All ranks must make the same calls.
    """

    def decode(self, latent_frames: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Decode the next one or more latent frames, and return what ``decode`` would for them.

        Only the number of frames may differ from the first piece. Any other piece is refused, and
        the stream stays as it was.
        """
        raise NotImplementedError

    def reset(self) -> None:
        """Begin a new clip, which may have another size."""
        raise NotImplementedError

    def close(self) -> None:
        """Free the state. The stream takes no more pieces."""
        raise NotImplementedError

    @property
    def state_bytes(self) -> int:
        """What this rank keeps for the next piece."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass
class _Clip:
    """What the first piece has fixed."""

    first: str
    kind: Hashable
    snapshot: Snapshot
    recorded: Recorded


class LocalStream(Stream):
    """This rank's side of a stream."""

    def __init__(self, clips: Clips, title: str, dim: int, calling: Calling) -> None:
        if clips.options.strategy != "exact":
            raise OptionError('A stream is exact, so it cannot take strategy="overlap".')
        self._clips, self._title, self._dim, self._calling = clips, title, dim, calling
        self._cursor, self._is_closed = Cursor(), False
        self._clip: _Clip | None = None
        self._lock = threading.Lock()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def decode(self, latent_frames: Any, /, *args: Any, **kwargs: Any) -> Any:
        options = self._clips.options
        with self._lock, torch.no_grad(), self._calling((latent_frames, *args), kwargs) as bound:
            try:
                call, clip, weights = self._prepare(*bound)
            except Exception:  # The piece may be wrong on this rank alone.
                with sync_call(find_group(options.group), options.timeout):
                    raise
            cursor = self._cursor if self._clip else Cursor()
            positions = range(cursor.chunks, cursor.chunks + call.frames)
            chunks = list(map(clip.recorded.chunks.at, positions))
            outputs = iter(clip.recorded.function(chunks, [*call.tensors, *weights], cursor))
            self._clip, self._cursor = clip, cursor
            return map_tensors(lambda _: next(outputs), clip.recorded.result)

    def reset(self) -> None:
        with self._lock:
            self._clip, self._cursor = None, Cursor()

    def close(self) -> None:
        self._is_closed = True
        self.reset()

    @property
    def state_bytes(self) -> int:
        return sum(each.nbytes() for each in {x.untyped_storage() for x in self._cursor.state})

    def try_model(self, model: Any, like: torch.Tensor) -> None:
        """Refuse a model at once, if its config says what latents to try it on."""
        config = getattr(model, "config", None)
        channels = next(filter(None, (getattr(config, key, None) for key in _CHANNEL_KEYS)), None)
        if not (isinstance(channels, int) and isinstance(model, nn.Module) and self._dim == -3):
            return
        try:
            with (
                torch.no_grad(),
                self._calling([like.new_empty(1, channels, 1, 8, 8)], {}) as bound,
            ):
                if call := Call.of(*bound):
                    self._record(call, self._clips.snapshot(), SHORT)
        except (_Unfit, TypeError) as error:  # It may only want another size, or more arguments.
            if not any(isinstance(each, nn.Conv3d) for each in model.modules()):
                raise InputError(f"{self._title} cannot stream, as it takes no video.") from error

    def is_flat(self, latents: torch.Tensor) -> bool:
        """Whether such latents can be streamed, with a state that does not grow."""
        with suppress(InputError), torch.no_grad(), self._calling([latents], {}) as bound:
            call = Call.of(*bound, dim=self._dim)
            return bool(call and self._find(call, self._clips.snapshot()).chunks.cycle)
        return False

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Call, _Clip, list[torch.Tensor]]:
        """Check a piece, and record what it needs. Nothing of the stream's state changes."""
        if self._is_closed:
            raise InputError("This stream is closed. Open another with handle.stream().")
        if self._cursor.identity is None:
            raise InputError(
                "An earlier piece failed half way, so the state of this stream is lost. Call "
                "reset() on every rank, and begin the clip again."
            )
        call = Call.of(args, kwargs, dim=self._dim)
        if call is None or not call.frames:
            raise InputError(
                f"A stream takes one or more latent frames along dim {self._dim}, as in "
                "[batch, channels, frames, height, width]."
            )
        if (clip := self._clip) is None:
            snapshot = self._clips.snapshot()
            clip = _Clip(_spelled(call), call.kind, snapshot, self._find(call, snapshot))
        elif call.kind != clip.kind:
            raise InputError(
                f"This stream began with {clip.first}, and this piece is {_spelled(call)}. Only "
                "the number of frames may differ, under the same autocast. To begin another clip, "
                "call reset()."
            )
        if clip.recorded.chunks.cycle is None:
            warn_once(
                f"growing stream {self._title}",
                f"No two frames of {self._title} do the same, as where it attends to all earlier "
                "ones. Its stream is exact, but its state grows, and each frame is planned anew.",
            )
        while not clip.recorded.chunks.reaches(self._cursor.chunks + call.frames):
            longer = 2 * len(clip.recorded.chunks.chunks)
            clip.recorded = self._extended(call, clip.snapshot, clip.recorded, longer)
        weights = clip.recorded.weights(clip.snapshot)
        if list(map(TensorType.of, weights)) != clip.recorded.weight_types:
            raise InputError(
                "The model has been moved or cast since this stream began. Undo that, or call "
                "reset() to begin another clip."
            )
        return call, clip, weights

    def _find(self, call: Call, snapshot: Snapshot) -> Recorded:
        def find() -> Recorded:
            short = self._record(call, snapshot, SHORT)
            with suppress(Exception):  # A rehearsal is only the quicker of two proofs.
                few, many = (self._clips.rehearse(call, frames) for frames in (SHORT, _LONG))
                if short.chunks.cycle and (few.ops == many.ops or few.repeats(many, _LONG - SHORT)):
                    return short
            return self._extended(call, snapshot, short, _LONG)

        return self._clips.remembered(("stream", snapshot.key(), call.kind), find)

    def _extended(self, call: Call, snapshot: Snapshot, short: Recorded, frames: int) -> Recorded:
        longer = self._record(call, snapshot, frames)
        if not longer.chunks.extends(short.chunks):
            raise self._refusal("what it does with a frame depends on the length of the clip")
        return longer

    def _record(self, call: Call, snapshot: Snapshot, frames: int) -> Recorded:
        try:
            return self._clips.record(call, [1] * frames, snapshot.key())
        except NotCausal as reason:
            raise self._refusal(str(reason)) from None
        except FxvaeError:
            raise
        except Exception as error:  # Models refuse a shape with errors of every class.
            raise _Unfit(f"{self._title} fails on a clip like {_spelled(call)}: {error}") from error

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{self._title} cannot stream exactly, as {reason}. Decode whole clips.")


class _Unfit(InputError):
    """The model has raised an error of its own."""


def _spelled(call: Call) -> str:
    return ", ".join(
        f"{TensorType.of(x)} on {x.device}" if isinstance(x, torch.Tensor) else repr(x)
        for x in call.leaves
    )
