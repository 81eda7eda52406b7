"""The changes to a typed graph that alter no value, and lead Inductor to better code."""

import torch
from torch import fx

from fxvae.targets.onednn import transpose_for_onednn
from fxvae.targets.whole_graph.inductor import buffers, halos


def apply_workarounds(module: fx.GraphModule) -> None:
    graph = module.graph
    # The first finds a halo by its cat, which the second may turn into scatters.
    halos.compute_halos_apart(graph)
    halos.scatter_inner_cats(graph)
    halos.join_channels_last(graph)
    transpose_for_onednn(graph, torch.channels_last_3d)
    buffers.store_broadcast_operands(graph)
    buffers.keep_copies_of_slices(graph)
    module.recompile()
