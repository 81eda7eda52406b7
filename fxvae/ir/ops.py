"""Questions about the op that a node calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx


def arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of a call to an op by name, with defaults filled in."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    named = {argument.name: argument.default_value for argument in declared}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def is_random(node: fx.Node) -> bool:
    """Whether a node draws from the random number generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return bool(arguments(node).get("dropout_p", True))


def is_elementwise(op: Any) -> bool:
    """Whether each element of the result depends only on the same element of each operand."""
    tags = getattr(op, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags or op is torch.ops.aten._to_copy.default
    return is_pointwise and torch.Tag.nondeterministic_seeded not in tags


def is_collective(node: fx.Node) -> bool:
    """Whether a node starts a collective or waits for one, or stands in for that when simulated."""
    return getattr(node.target, "namespace", None) in ("_c10d_functional", "fxvae")


def op_name(node: fx.Node) -> str:
    """Such as ``aten.sort``."""
    packet = getattr(node.target, "overloadpacket", None)
    return str(packet or getattr(node.target, "__name__", node.target))
