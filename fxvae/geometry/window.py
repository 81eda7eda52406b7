"""Sliding windows: which inputs the outputs of a convolution or a pool read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxvae.geometry.indices import Indices


@dataclass(frozen=True)
class Window:
    """A kernel sliding along one dim, with ``padding`` before the first input."""

    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return self.dilation * (self.kernel - 1)

    @property
    def is_pointwise(self) -> bool:
        return (self.kernel, self.stride, self.padding) == (1, 1, 0)

    def sources(self, outputs: Indices) -> Indices:
        """The inputs under an interval of outputs, padding included."""
        if self.is_pointwise or not outputs:
            return outputs
        # Output o reads from o*s - p to o*s - p + reach.
        start = outputs.start * self.stride - self.padding
        return Indices.span(start, start + (len(outputs) - 1) * self.stride + self.reach + 1)

    def output_cut(self, cut: int) -> int:
        """The first output whose window is centred at or past input ``cut``."""
        return -((self.reach // 2 - self.padding - cut) // self.stride)

    def transposed_sources(self, outputs: Indices) -> Indices:
        """The inputs that a transposed convolution needs to cover an interval of outputs."""
        if self.is_pointwise or not outputs:
            return outputs
        # Input i writes from i*s - p to i*s - p + reach. An output may lie in a gap between two
        # such spans; then both neighbours count, so that the local result reaches it.
        first, last = outputs.start + self.padding, outputs.stop - 1 + self.padding
        start = min(-((self.reach - first) // self.stride), first // self.stride)
        stop = max(-((self.reach - last) // self.stride), last // self.stride) + 1
        return Indices.span(start, stop)


def per_dim(values: int | Sequence[int], count: int) -> list[int]:
    """ATen lets one number stand for all dims."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed
