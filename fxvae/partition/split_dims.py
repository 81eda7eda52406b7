"""Chooses the dim to shard when a program's input is audio, and not an image."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten, calls_to
from fxvae.ir.program import Program
from fxvae.options import Options


def with_dims_for(program: Program, options: Options) -> Options:
    """Return options that shard audio along time, where the default would replicate it.

    An input of three dims may be ``[batch, channels, time]`` or ``[batch, tokens, channels]``. It
    is taken for audio if the program has a 1D convolution.
    """
    # Leave the options alone if sharding would change the result, or the grid needs two dims.
    is_free = options.output != "local" and options.strategy == "exact"
    if options.split_dims != Options.split_dims or not is_free or min(options.grid or (1,)) > 1:
        return options
    data = compress(program.inputs, program.activations)
    most_dims = max((type_of(node).ndim for node in data), default=0)
    convolutions = calls_to(program.graph, aten.convolution.default)
    if most_dims == 3 and any(type_of(node).ndim == 3 for node in convolutions):
        return replace(options, split_dims=(-1,))
    return options
