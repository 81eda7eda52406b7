"""Measures how a Winograd form rounds, apart from the rules, which are checked without it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.debug import measure
from fxvae.debug.origins import Origins
from fxvae.driver.compile import load_kernels_for
from fxvae.ir.metadata import info_of
from fxvae.ir.subgraph import Subgraph


class WinogradCheck:
    def __init__(self, origins: Origins) -> None:
        self._winograd = origins.planned.decisions.winograd
        self._captured = {
            x.name: origins.origin[x.name] for x in origins.planned.decisions.winograd_layers
        }
        #: By the name of the captured node, relative to the largest value of a rank's result.
        self.errors: dict[str, float] = {}

    def compare(self, node: fx.Node, values: Mapping[fx.Node, Any], direct: Tensor) -> None:
        """If this node of a rank's graph gets a form, run that on the same operands."""
        name = self._captured.get(info_of(node).origin)
        if not (name and self._winograd and node.target is torch.ops.aten.convolution.default):
            return
        layer = Subgraph([node], {})
        module = replace(self._winograd, weights=range(len(layer.inputs)))(layer.module())
        load_kernels_for(module)
        (actual,) = module.forward(*(values[x] for x in layer.inputs))
        error = measure.peak(measure.differences(actual, direct)) / (measure.peak(direct) or 1.0)
        self.errors[name] = max(error, self.errors.get(name, 0.0))
