"""Refuse what the vendor's compilers would get wrong without a word, or HCCL would reject."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from fxvae.support._torch.dispatch import OpOverload, schema_of

_COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_", "isend", "irecv", "batch_p2p_ops")
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def faults(node: fx.Node, arguments: Mapping[str, Any]) -> Iterator[str]:
    """Yield why no Ascend compiler may be given this call. Its arguments come by name."""
    namespace, _, name = _qualified_name(node).partition("::")
    if namespace in _COLLECTIVES:
        yield from _collective_faults(name, arguments)
    if arguments.get("memory_format") in _CHANNELS_LAST:
        yield (
            "it asks for channels-last, which NPUs reject. "
            "Remove the memory_format: CANN picks layouts by itself"
        )


def ge_faults(node: fx.Node, arguments: Mapping[str, Any]) -> Iterator[str]:
    """Yield those faults, and what only the GE converter gets wrong."""
    yield from faults(node, arguments)
    name = _qualified_name(node)
    if name == "npu::npu_fusion_attention" and arguments.get("pse") is not None:
        yield (
            "the GE converter silently drops its pse. "
            "Pass the bias as pse_shift to npu_fused_infer_attention_score"
        )
    if name == "aten::max_pool2d_with_indices" and _uses_output(node, 1):
        yield (
            "the GE converter silently returns the maxima in place of their indices. "
            'Pass compiler="ascend_aclgraph"'
        )


def _collective_faults(name: str, arguments: Mapping[str, Any]) -> Iterator[str]:
    if name in _POINT_TO_POINT:
        yield (
            "it is a point-to-point op, and GE silently drops a send. "
            "Use all_to_all_single, with zero counts for the other ranks"
        )
        return
    if name == "wait_tensor":
        return
    for value in arguments.values():
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(tensor, torch.Tensor):
                continue
            if tensor.numel() == 0:
                yield (
                    "it sends an empty buffer, for which GE silently receives nothing either. "
                    "Send one element to the rank itself"
                )
            if "reduce" in name and tensor.dtype == torch.float64:
                yield "it reduces float64, which HCCL cannot do before Ascend 950. Use float32"


def _qualified_name(node: fx.Node) -> str:
    schema = schema_of(node.target) if isinstance(node.target, OpOverload) else None
    return "" if schema is None else str(schema.name)


def _uses_output(node: fx.Node, index: int) -> bool:
    return any(u.target is operator.getitem and u.args[1] == index and u.users for u in node.users)
