"""Keeps a shard's 3D convolutions on the CPU kernel that the whole tensor would get."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxvae.geometry.window import per_dim
from fxvae.ir.builder import call_like
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten, calls_to

#: A CPU gives one clip to oneDNN only if channels × frames × rows is above this.
_SMALL = 20480
_PER_DIM = "stride", "padding", "dilation"


def transpose_for_onednn(graph: fx.Graph, memory_format: torch.memory_format) -> None:
    """Swap rows and columns around each 3D convolution that then runs on oneDNN.

    Torch ignores the columns when it chooses. So a wide shard of few rows would go to the kernel
    for tiny inputs, which is several times slower and copies the shard once for each tap.
    """

    def transposed(x: fx.Node) -> fx.Node:
        view = call_like(x, aten.transpose.int, x, 3, 4)
        return call_like(x, aten.contiguous.default, view, memory_format=memory_format)

    for conv in calls_to(graph, aten.convolution.default):
        if not _gains_by_transposing(conv):
            continue
        args = arguments(conv)
        with graph.inserting_before(conv):
            args |= {name: transposed(args[name]) for name in ("input", "weight")}
            for name in _PER_DIM:
                args[name] = [args[name][i % len(args[name])] for i in (0, 2, 1)]
            conv.replace_all_uses_with(transposed(call_like(conv, conv.target, *args.values())))
        graph.erase_node(conv)


def choose_kernel(conv: fx.Node, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The op and arguments that run a convolution on oneDNN, where torch would go by its size."""
    if not _is_chosen_by_size(conv) or not torch.backends.mkldnn.is_available():
        return conv.target, args
    x, weight, bias, *settings, _, _, groups = args
    stride, padding, dilation = (list(per_dim(each, 3)) for each in settings)
    return aten.mkldnn_convolution.default, (x, weight, bias, padding, stride, dilation, groups)


def _gains_by_transposing(conv: fx.Node) -> bool:
    if not _is_chosen_by_size(conv):
        return False
    shape = type_of(arguments(conv)["input"]).shape
    rows, columns = (math.prod(shape[1:3]) * size for size in shape[3:])
    return rows <= _SMALL < columns


def _is_chosen_by_size(conv: fx.Node) -> bool:
    args = arguments(conv)
    x, taps = type_of(args["input"]), type_of(args["weight"]).shape[3:]
    if (x.device.type, x.dtype, x.ndim, x.shape[0]) != ("cpu", torch.float32, 5, 1):
        return False
    return not args["transposed"] and args["groups"] == 1 and max(taps) > 1 and min(taps) <= 3
