"""Chooses the dim to shard when a program's input is audio, and not an image."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

from torch import fx

from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten, calls_to
from fxvae.ir.program import Program
from fxvae.options import Options

#: The ops that ``stft`` and ``istft`` are captured as.
_SPECTROGRAMS = (
    (aten.unfold.default, aten._fft_r2c.default),
    (aten.unfold_backward.default, aten._fft_c2r.default),
)


def with_dims_for(program: Program, options: Options) -> Options:
    """Return options that shard audio along time, where the default would replicate it.

    An input of three dims may be ``[batch, channels, time]`` or ``[batch, tokens, channels]``. It,
    or one of fewer dims, is taken for audio if the program has a 1D convolution or a spectrogram.
    """
    # Leave the options alone if sharding would change the result, or the grid needs two dims.
    is_free = options.output != "local" and options.strategy == "exact"
    if options.split_dims != Options.split_dims or not is_free or min(options.grid or (1,)) > 1:
        return options
    data = compress(program.inputs, program.activations)
    most_dims = max((type_of(node).ndim for node in data), default=0)
    if 1 <= most_dims <= 3 and _slides_along_time(program.graph):
        return replace(options, split_dims=(-1,))
    return options


def _slides_along_time(graph: fx.Graph) -> bool:
    if any(type_of(node).ndim == 3 for node in calls_to(graph, aten.convolution.default)):
        return True
    return any(calls_to(graph, framing) and calls_to(graph, fft) for framing, fft in _SPECTROGRAMS)
