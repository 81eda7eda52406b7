"""The changes to a typed graph that alter no value, and lead Inductor to better code."""

import torch
from torch import fx

from fxvae.targets.inductor import buffers, halos
from fxvae.targets.onednn import transpose_for_onednn


def apply_workarounds(module: fx.GraphModule) -> None:
    graph = module.graph
    # The first finds a halo by its cat, which the second may turn into scatters.
    halos.compute_halos_apart(graph)
    halos.scatter_inner_cats(graph)
    halos.join_channels_last(graph)
    transpose_for_onednn(graph, torch.channels_last_3d)
    # After the transposition, so that a transposed kernel is also laid out early.
    buffers.lay_out_weights_while_waiting(graph)
    buffers.store_broadcast_operands(graph)
    buffers.keep_copies_of_slices(graph)
    module.recompile()
