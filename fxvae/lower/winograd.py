"""Rewrites the convolutions of a graph into the Winograd forms that have been chosen for them.

It comes after all partitioning, so no rule has to know of tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxvae.cost.memory import size_of
from fxvae.cost.winograd import Forms
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import aten, calls_to
from fxvae.ir.winograd import CONVOLUTION, WEIGHTS, Layer
from fxvae.lower import winograd_formula
from fxvae.lower.prologue import can_prepare
from fxvae.lower.winograd_formula import Formula, is_frame_of

#: The CPU's kernel multiplies this many tiles at once, and a strip is a number of such blocks.
_BLOCK = 6
#: Each strip reads all weights. Longer strips pay where those are too large for the cache.
_LARGE_WEIGHTS, _SHORT_STRIP, _LONG_STRIP = 2**24, 24, 48
#: The kernel's workspace may take this share of a graph's largest activation, or of its weights.
_WORKSPACE = 1 / 3


@dataclass(frozen=True)
class Winograd:
    """The pass. ``weights`` has the place of each input that is a weight."""

    forms: Forms
    weights: Sequence[int]

    def __call__(self, module: fx.GraphModule) -> fx.GraphModule:
        if self.rewrite(module.graph):
            module.recompile()
        return module

    def layers(self, graph: fx.Graph) -> dict[fx.Node, Layer]:
        """The convolutions of a typed graph that get a form."""
        inputs = graph.find_nodes(op="placeholder")
        weights = {inputs[place] for place in self.weights}
        convolutions = calls_to(graph, aten.convolution.default)
        # Weights that are transformed on every call would cost more than the form saves.
        return {
            node: layer
            for node in convolutions
            if (layer := self.forms.layer(node))
            and (self.forms.is_forced or can_prepare(node.all_input_nodes[1], weights))
        }

    def rewrite(self, graph: fx.Graph) -> bool:
        """Change a typed graph, and say whether any convolution got a form."""
        layers, builder = self.layers(graph), GraphBuilder(graph=graph)
        room = _WORKSPACE * max((size_of(x) for n in layers for x in (n, n.args[0])), default=0)  # type: ignore[arg-type]
        for node, layer in layers.items():
            builder.info = info_of(node)
            x, weight, bias = (each and builder.proxy(each) for each in node.args[:3])  # type: ignore[arg-type]
            with graph.inserting_before(node):
                if self.forms.uses_kernel(layer):
                    new = _on_kernel(layer, x, weight, bias, room)
                else:
                    dtype = winograd_formula.product_dtype(layer.input)
                    frame = _as_frame(node)
                    formula = Formula(layer, dtype, self.forms.is_fused, is_frame=bool(frame))
                    new = formula(x, weight, bias)
                    if frame:
                        frame.replace_all_uses_with(new.node)
                        graph.erase_node(frame)
            node.replace_all_uses_with(new.node)
            graph.erase_node(node)
        return bool(layers)


def _as_frame(conv: fx.Node) -> fx.Node | None:
    """The reshape that alone reads a convolution, if it makes a frame of a video of the result."""
    if len(conv.users) != 1:
        return None
    (user,) = conv.users
    return user if is_frame_of(user, conv) else None


def _on_kernel(layer: Layer, x: Any, weight: Any, bias: Any, room: float) -> Any:
    packed = WEIGHTS(weight, layer.stride, layer.transposed, layer.form, layer.upsamples)
    wanted = _LONG_STRIP if size_of(packed.node) >= _LARGE_WEIGHTS else _SHORT_STRIP
    room = max(room, _WORKSPACE * size_of(packed.node))
    fitting = _BLOCK * max(int(room) // (4 * _BLOCK * layer.floats_per_tile), 1)
    return CONVOLUTION(x, packed, bias, None, min(wanted, fitting, layer.tiles), *layer.settings)
