"""Finds calls that the vendor's compilers would silently get wrong, or that HCCL would reject."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxvae.ir.ops import op_name
from fxvae.support.trees import leaves

_COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_", "isend", "irecv", "batch_p2p_ops")


def fault(node: fx.Node, arguments: Mapping[str, Any]) -> str | None:
    """Return why neither Ascend compiler may be given this call, or None if both may."""
    namespace, _, name = op_name(node).partition(".")
    if namespace in _COLLECTIVES and name != "wait_tensor":
        return _collective_fault(name, leaves(arguments, torch.Tensor))
    if arguments.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        return (
            "it asks for channels-last, which NPUs reject. "
            "Remove the memory_format: CANN picks layouts by itself"
        )
    return None


def ge_fault(node: fx.Node, arguments: Mapping[str, Any]) -> str | None:
    """Like :func:`fault`, but also find the calls that only the GE converter gets wrong."""
    if op_name(node) == "npu.npu_fusion_attention" and arguments.get("pse") is not None:
        return (
            "the GE converter silently drops its pse. "
            "Pass the bias as pse_shift to npu_fused_infer_attention_score"
        )
    if op_name(node) == "aten.max_pool2d_with_indices" and _uses_output(node, 1):
        return (
            "the GE converter silently returns the maxima in place of their indices. "
            'Pass compiler="ascend_aclgraph"'
        )
    return fault(node, arguments)


def _collective_fault(name: str, tensors: list[torch.Tensor]) -> str | None:
    if name in _POINT_TO_POINT:
        return (
            "it is a point-to-point op, and GE silently drops a send. "
            "Use all_to_all_single, with zero counts for the other ranks"
        )
    if any(x.numel() == 0 for x in tensors):
        return (
            "it sends an empty buffer, for which GE silently receives nothing either. "
            "Send one element to the rank itself"
        )
    if "reduce" in name and any(x.dtype == torch.float64 for x in tensors):
        return "it reduces float64, which HCCL cannot do before Ascend 950. Use float32"
    return None


def _uses_output(node: fx.Node, index: int) -> bool:
    return any(u.target is operator.getitem and u.args[1] == index and u.users for u in node.users)
