"""How an autoencoder's latent shapes map to its pixel shapes.

Configs state their scales under many names, or wrongly, or not at all. So the scales are measured,
by decoding small latents: on the meta device, that takes neither weights nor arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxvae.capture.dry_run import dry_run
from fxvae.cli.models.conventions import decoder, encoder
from fxvae.cli.models.loading import ModelSource
from fxvae.errors import InputError
from fxvae.frontend.sandbox import Sandbox

_CHANNEL_KEYS = ("vq_embed_dim", "latent_channels", "z_dim", "z_channels", "encoder_hidden_size")

# Latent frames to try, since some models refuse a short video.
_LENGTHS = (1, 4, 8)
# More frames than any encoder takes in one chunk.
_MOST_PADDING = 32


class Shapes:
    """The shapes that one model takes and gives."""

    def __init__(self, model: Any) -> None:
        key = next((key for key in _CHANNEL_KEYS if model.config.get(key)), None)
        if key is None:
            raise InputError(f"{type(model).__name__} is no autoencoder of images or videos.")
        self.latent_channels: int = model.config[key]
        #: The model that is measured. It may have no weights.
        self.model = model
        self._decoded: dict[tuple[int, ...], torch.Size | Exception] = {}

        side = 16 if model.device.type == "meta" else 8
        image, videos = (side, side), [(length, side, side) for length in _LENGTHS]
        has_time = any(isinstance(module, nn.Conv3d) for module in model.modules())
        for size in (*videos, image) if has_time else (image, *videos):
            pixels = self._decode(size)
            if isinstance(pixels, torch.Size) and len(pixels) == len(size) + 2:
                break
        else:
            reason = next(iter(self._decoded.values()))
            raise InputError(f"{type(model).__name__} decodes neither images nor videos: {reason}")
        self._probe: tuple[int, ...] = size
        #: Whether tensors have a frame axis, as some models of still images also want.
        self.has_frames = len(size) == 3
        self.pixel_channels: int = pixels[1]
        #: Pixels per latent pixel, along the height and along the width.
        self.scale: int = pixels[-1] // size[-1]

    @classmethod
    def of(cls, source: ModelSource) -> Shapes:
        skeleton = source.skeleton(torch.float32)
        try:
            return cls(skeleton)
        except InputError:  # A decoder that samples, or reads its values, needs real tensors.
            return cls(source.load(torch.float32, torch.device("cpu")))

    def latent_shape(self, width: int, height: int, frames: int | None) -> tuple[int, ...]:
        """Return the shape of one latent that decodes to exactly this size."""
        if width % self.scale or height % self.scale:
            nearest = (max(1, round(side / self.scale)) * self.scale for side in (width, height))
            raise InputError(
                f"{width}x{height} is no multiple of this model's scale, {self.scale}. "
                f"The nearest size that is: {'x'.join(map(str, nearest))}."
            )
        area = (height // self.scale, width // self.scale)
        if not self.has_frames:
            if frames not in (None, 1):
                raise InputError(
                    f"This model is for still images, and cannot make {frames} frames."
                )
            return (1, self.latent_channels, *area)
        length = self._probe[0] if frames is None else self._latent_frames(frames)
        if frames is not None and (made := self.video_frames(length)) != frames:
            nearest_counts = filter(None, [self.video_frames(length - 1), made])
            raise InputError(
                f"This model cannot make {frames} frames. "
                f"The nearest that it can: {' or '.join(map(str, nearest_counts))}."
            )
        return (1, self.latent_channels, length, *area)

    def pixel_shape(self, width: int, height: int, frames: int | None) -> tuple[int, ...]:
        """Return the shape of the smallest image or video of the model's that holds this size."""
        area = [math.ceil(side / self.scale) * self.scale for side in (height, width)]
        if not self.has_frames:
            return (1, self.pixel_channels, *area)
        frames = frames or self.video_frames(self._probe[0])
        least = self.video_frames(self._latent_frames(frames))
        # An encoder may want a longer video than its decoder gives, and drop what is left over.
        for length in range(least, least + _MOST_PADDING):
            if self._frames_kept(length) >= frames:
                return (1, self.pixel_channels, length, *area)
        return (1, self.pixel_channels, least, *area)  # The encoder will say what it objects to.

    def video_frames(self, latent_frames: int) -> int:
        """Return how many frames that many latent frames decode to; 0 if the model refuses."""
        if latent_frames < 1:
            return 0
        pixels = self._decode((latent_frames, *self._probe[1:]))
        return pixels[2] if isinstance(pixels, torch.Size) else 0

    def estimated_frames(self, latent_frames: int) -> int:
        """Like :meth:`video_frames`, from short clips alone. Measuring a long one takes minutes."""
        start = self._probe[0]
        if latent_frames <= start + 4:
            return self.video_frames(latent_frames)
        return self.video_frames(start) + int((latent_frames - start) * self._rate())

    def _rate(self) -> float:
        """Return the frames that each further latent frame adds."""
        start = self._probe[0]
        return (self.video_frames(start + 4) - self.video_frames(start)) / 4

    def _latent_frames(self, frames: int) -> int:
        """Return the fewest latent frames that decode to at least ``frames``.

        Most models are linear in time, and the first guess is right. Those that work in chunks
        (CogVideoX gives 1, 8, 9, 16, 17 frames) are a few steps away from it.
        """
        start = self._probe[0]
        first = self.video_frames(start)
        length = start
        if frames > first:
            rate = self._rate()
            if rate <= 0:
                raise InputError(f"This model cannot make {frames} frames, only {first}.")
            length += math.ceil((frames - first) / rate)
        for _ in range(frames):  # A latent frame is worth at least one frame.
            if self.video_frames(length) >= frames:
                break
            length += 1
        while self.video_frames(length) > frames and self.video_frames(length - 1) >= frames:
            length -= 1
        return length

    def _frames_kept(self, frames: int) -> int:
        """Return how many frames come back from encoding and decoding that many."""
        area = (side * self.scale for side in self._probe[1:])
        try:
            return self.video_frames(self._run(encoder, (self.pixel_channels, frames, *area))[2])
        except Exception:
            return 0

    def _decode(self, size: tuple[int, ...]) -> torch.Size | Exception:
        if size not in self._decoded:
            try:
                self._decoded[size] = self._run(decoder, (self.latent_channels, *size))
            except Exception as error:  # Models refuse a shape with errors of every class.
                self._decoded[size] = error
        return self._decoded[size]

    def _run(self, function_of: Callable[[Any], Any], shape: Sequence[int]) -> torch.Size:
        """Return the shape of the result for one sample."""
        model, function = self.model, function_of(self.model)
        x = torch.zeros(1, *shape, dtype=model.dtype, device=model.device)
        with torch.no_grad():
            run = (lambda f: dry_run(f, [x], {}).result) if x.is_meta else (lambda f: f(x))
            result: Tensor = Sandbox(function, model).run(run)[0]
        return result.shape
