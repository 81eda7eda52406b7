"""Decodes a video piece by piece, as its latent frames arrive."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fxvae.chunking.chunks import NotCausal
from fxvae.errors import InputError
from fxvae.frontend.clip_call import ClipCall
from fxvae.frontend.clips import Clips, Recorded
from fxvae.frontend.derivatives import refusing_backward
from fxvae.frontend.sandbox import Unfit
from fxvae.frontend.stream_proof import Proof, Prover
from fxvae.ir.types import TensorType
from fxvae.runtime.chunked import STATE_LOST, Cursor
from fxvae.runtime.sync.consistency import sync_call
from fxvae.runtime.sync.groups import find_group
from fxvae.support.once import warn_once
from fxvae.support.trees import map_tensors

_CHANNEL_KEYS = ("latent_channels", "z_dim", "z_channels")
_NO_DERIVATIVES = "A stream computes no derivatives. To train, decode whole clips."

#: Sets up one call of the model, and yields the arguments as its method would get them.
Calling = Callable[[Sequence[Any], Mapping[str, Any]], AbstractContextManager[Any]]


class _Clip(NamedTuple):
    """What the pieces so far have fixed."""

    first: str
    kind: Hashable
    recorded: Recorded


class Stream:
    """One clip that is being decoded. :meth:`Handle.stream` makes it, and ``with`` closes it.

    Joined, its pieces equal the decode of the whole clip. Ranks that all call must call alike.
    """

    def __init__(self, clips: Callable[[], Clips], title: str, dim: int, calling: Calling) -> None:
        self._clips, self._title, self._dim, self._calling = clips, title, dim, calling
        self._cursor, self._is_closed = Cursor(), False
        self._clip: _Clip | None = None
        self._prover = Prover(clips())
        self._lock = threading.Lock()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def decode(self, latent_frames: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Decode the next one or more latent frames, and return what ``decode`` would for them.

        Only the number of frames may differ from the first piece. Any other piece is refused, and
        the stream stays as it was.
        """
        options = self._clips().options
        with self._lock, self._calling((latent_frames, *args), kwargs) as bound:
            with torch.no_grad():
                try:
                    call = self._checked(*bound)
                    proof, weights = self._prove(call)
                except Exception:  # The piece may be wrong on this rank alone.
                    with sync_call(find_group(options.group), options.timeout):
                        raise
                cursor, recorded = self._cursor if self._clip else Cursor(), proof.recorded
                positions = range(cursor.chunks, cursor.chunks + call.frames)
                inputs = [*call.tensors, *weights]
                chunks = list(map(recorded.chunks.at, positions))
                outputs = iter(recorded.function(chunks, inputs, cursor))
            first = self._clip.first if self._clip else _spelled(call)
            self._clip, self._cursor = _Clip(first, call.kind, recorded), cursor
            result = map_tensors(lambda _: next(outputs), proof.result)
            return refusing_backward(result, inputs, _NO_DERIVATIVES)

    def reset(self) -> None:
        """Begin a new clip, which may have another size."""
        with self._lock:
            self._clip, self._cursor, self._prover = None, Cursor(), Prover(self._clips())

    def close(self) -> None:
        """Free the state. The stream takes no more pieces."""
        self._is_closed = True
        self.reset()

    @property
    def state_bytes(self) -> int:
        """What this rank keeps for the next piece. For a leader, the first one that computes."""
        return sum(each.nbytes() for each in {x.untyped_storage() for x in self._cursor.state})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def try_model(self, model: Any, like: Tensor) -> None:
        """Refuse a model at once, if its config says what latents to try it on."""
        config = getattr(model, "config", None)
        channels = next(filter(None, (getattr(config, key, None) for key in _CHANNEL_KEYS)), None)
        if not (isinstance(channels, int) and isinstance(model, nn.Module) and self._dim == -3):
            return
        latents = like.new_empty(1, channels, 1, 8, 8)
        try:
            with torch.no_grad(), self._calling([latents], {}) as bound:
                if call := ClipCall.of(*bound):
                    self._clips().check_causal(call)
        except (Unfit, TypeError) as error:  # It may only want another size, or more arguments.
            if not any(isinstance(each, nn.Conv3d) for each in model.modules()):
                raise InputError(f"{self._title} cannot stream, as it takes no video.") from error
        except NotCausal as reason:
            raise self._refusal(reason) from None

    def is_flat(self, latents: Tensor) -> bool:
        """Whether such latents can be streamed to their end, with a state that does not grow."""
        with suppress(InputError), torch.no_grad(), self._calling([latents], {}) as bound:
            if call := ClipCall.of(*bound, dim=self._dim):
                return bool(self._prover.prove(call, 0, None)[0].recorded.chunks.cycle)
        return False

    def _checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ClipCall:
        """Return the call for a piece, if this stream can take it."""
        if self._is_closed:
            raise InputError("This stream is closed. Open another with handle.stream().")
        if self._cursor.identity is None:
            raise InputError(STATE_LOST)
        call = ClipCall.of(args, kwargs, dim=self._dim)
        if call is None or not call.frames:
            raise InputError(
                f"A stream takes one or more latent frames along dim {self._dim}, as in "
                "[batch, channels, frames, height, width]."
            )
        if self._clip and call.kind != self._clip.kind:
            raise InputError(
                f"This stream began with {self._clip.first}, and this piece is {_spelled(call)}. "
                "Only the number of frames may differ, under the same autocast. To begin another "
                "clip, call reset()."
            )
        return call

    def _prove(self, call: ClipCall) -> tuple[Proof, Sequence[Tensor]]:
        """Find the chunks for a piece. Nothing of the stream's state changes."""
        if self._prover.clips is not self._clips():
            self._prover = Prover(self._clips())
        start, before = (self._cursor.chunks, self._clip.recorded) if self._clip else (0, None)
        try:
            proof, weights = self._prover.prove(call, start, before)
        except NotCausal as reason:
            if start:
                raise InputError(
                    f"This stream cannot go on after {start} frames, as {reason}. Undo any change "
                    "to the model, or call reset() to begin another clip."
                ) from reason.__cause__
            if isinstance(reason, Unfit):
                message = f"{self._title} fails on a clip like {_spelled(call)}: {reason}"
                raise InputError(message) from reason.__cause__
            raise self._refusal(reason) from None
        if proof.recorded.chunks.cycle is None:
            warn_once(
                f"growing stream {self._title}",
                f"No two frames of {self._title} do the same, as where it attends to all earlier "
                "ones. Its stream is exact, but its state grows, and each frame is planned anew.",
            )
        return proof, weights

    def _refusal(self, reason: NotCausal) -> InputError:
        return InputError(f"{self._title} cannot stream exactly, as {reason}. Decode whole clips.")


def _spelled(call: ClipCall) -> str:
    return ", ".join(
        f"{TensorType.of(x)} on {x.device}" if isinstance(x, Tensor) else repr(x)
        for x in call.leaves
    )
