"""Decides the width of a halo: which inputs the outputs of a convolution or a pool read.

A rank needs the inputs under its own outputs. The part of those that lies outside its shard is its
halo. ``partition/strategies/windowed.py`` applies these bounds to each sharded dim.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxvae.geometry.indices import Indices


@dataclass(frozen=True)
class Window:
    """A kernel that slides along one dim, with ``padding`` before the first input."""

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
        """Return the inputs that an interval of outputs reads, padding included."""
        if self.is_pointwise or not outputs:
            return outputs
        # With stride s and padding p, output o reads the inputs [o*s - p, o*s - p + reach]. So the
        # first output fixes the start, and the last one, (n - 1) strides later, fixes the stop.
        start = outputs.start * self.stride - self.padding
        return Indices.span(start, start + (len(outputs) - 1) * self.stride + self.reach + 1)

    def output_cut(self, cut: int) -> int:
        """Map an input cut to an output cut: each output goes with the centre of its window."""
        # The window of output o is centred on input o*s - p + reach//2. That is at least ``cut``
        # from o = ceil((cut + p - reach//2) / s) on.
        return -((self.reach // 2 - self.padding - cut) // self.stride)

    def transposed_sources(self, outputs: Indices) -> Indices:
        """Return the inputs that a transposed convolution needs for an interval of outputs."""
        if self.is_pointwise or not outputs:
            return outputs
        # Input i writes the outputs [i*s - p, i*s - p + reach], so output o is written by the
        # inputs from ceil((o + p - reach) / s) to floor((o + p) / s). If o lies in a gap between
        # two such spans, these bounds cross. Then both neighbours are taken, so that the local
        # result still covers o.
        first, last = outputs.start + self.padding, outputs.stop - 1 + self.padding
        start = min(-((self.reach - first) // self.stride), first // self.stride)
        stop = max(-((self.reach - last) // self.stride), last // self.stride) + 1
        return Indices.span(start, stop)


def per_dim(values: int | Sequence[int], count: int) -> list[int]:
    """Expand an ATen argument, in which one number may stand for all dims, to ``count`` values."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed
