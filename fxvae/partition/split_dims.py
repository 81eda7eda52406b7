"""Which dims to cut when a program has no picture."""

from __future__ import annotations

from dataclasses import replace

import torch

from fxvae.ir.metadata import type_of
from fxvae.ir.program import Program
from fxvae.options import Options


def with_dims_for(program: Program, options: Options) -> Options:
    """Cut sound along time, where the default would leave it whole.

    An input of three dims may be ``[batch, channels, time]`` or ``[batch, tokens, channels]``. It
    is taken for the first if the program has a 1D convolution.
    """
    # Options that would change the result, or that need two dims, keep the user's word.
    is_free = options.output != "local" and options.strategy == "exact"
    if options.split_dims != Options.split_dims or not is_free or min(options.grid or (1,)) > 1:
        return options
    inputs = zip(program.inputs, program.activations, strict=True)
    most_dims = max((type_of(node).ndim for node, is_data in inputs if is_data), default=0)
    convolutions = program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.convolution.default
    )
    if most_dims == 3 and any(type_of(node).ndim == 3 for node in convolutions):
        return replace(options, split_dims=(-1,))
    return options
