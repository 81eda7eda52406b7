"""Counts the multiply-adds that a rank computes and the bytes that it receives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxvae.geometry.indices import Shape
from fxvae.ir.instructions import Call, Fetch
from fxvae.ir.local_attention import LOCAL_ATTENTION, reach_by_dim
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import aten
from fxvae.ir.plan import Step
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, Layer
from fxvae.support.trees import map_leaves


def _convolution(out: Shape, x: Shape, weight: Shape, *rest: Any) -> int:
    transposed = rest[4]
    return math.prod(x if transposed else out) * math.prod(weight[1:])


def _winograd(out: Shape, x: Shape, weights: Shape, *rest: Any) -> int:
    layer = Layer.of(TensorType(x, torch.float32, torch.device("cpu")), rest[3:])
    return layer.tiles * math.prod(weights)


def _attention(out: Shape, query: Shape, key: Shape, *_: Any) -> int:
    return (math.prod(query) + math.prod(out)) * key[-2]


def _local_attention(
    out: Shape, query: Shape, key: Shape, value: Shape, reach: Sequence[str], *_: Any
) -> int:
    """Only the pairs that the windows hold. A tile also computes some that its mask hides."""
    pairs = math.prod(each.pairs for each in reach_by_dim(reach).values())
    return query[0] * pairs * query[-2] * (query[-1] + value[-1])


def _product(out: Shape, left: Shape, *_: Any) -> int:
    return math.prod(out) * left[-1]


def _biased_product(out: Shape, bias: Shape, left: Shape, *_: Any) -> int:
    return _product(out, left)


#: Each takes the result's shape, and then the op's arguments with shapes in place of tensors.
_MULTIPLY_ADDS: dict[Any, Callable[..., int]] = {
    aten.convolution.default: _convolution,
    CONVOLUTION: _winograd,
    aten.scaled_dot_product_attention.default: _attention,
    LOCAL_ATTENTION: _local_attention,
    **dict.fromkeys((aten.linear.default, aten.matmul.default), _product),
    **dict.fromkeys((aten.mm.default, aten.bmm.default, aten.bmm.dtype), _product),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), _biased_product),
}


def is_heavy(node: fx.Node) -> bool:
    """Whether a node is a convolution, a matrix product or attention."""
    return node.target in _MULTIPLY_ADDS


def multiply_adds(op: Any, result: Shape, args: Sequence[Any]) -> int:
    """The multiply-adds of a call, given its arguments with shapes in place of tensors."""
    return _MULTIPLY_ADDS[op](result, *args) if op in _MULTIPLY_ADDS else 0


def node_work(node: fx.Node) -> int:
    """The multiply-adds of a node of a typed graph."""
    if not is_heavy(node):
        return 0
    args = map_leaves(lambda x: type_of(x).shape, node.args, fx.Node)
    return multiply_adds(node.target, type_of(node).shape, args)


def unsplit_work(program: Program) -> int:
    """The multiply-adds of the whole program on one device."""
    return sum(map(node_work, program.graph.nodes))


def work(step: Step, rank: int) -> int:
    """The multiply-adds of one step on one rank."""
    return sum(call_work(call, rank) for call in step.instructions if isinstance(call, Call))


def call_work(call: Call, rank: int) -> int:
    if call.function not in _MULTIPLY_ADDS or not call.runs_on(rank):
        return 0
    args, _ = call.arguments(rank, lambda buffer: buffer.shapes[rank])
    return multiply_adds(call.function, call.results[0].shapes[rank], args)


def traffic(step: Step, rank: int) -> int:
    """The bytes that one rank receives from others for one step."""
    fetches = (each for each in step.instructions if isinstance(each, Fetch))
    return sum(sum(fetch.bytes_by_sender(rank)) for fetch in fetches)
