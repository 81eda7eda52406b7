"""x"""

from __future__ import annotations

from torch import fx

from fxvae.ir.instructions import OutputBuffer
from fxvae.ir.types import TensorType

#: The keys of ``node.meta`` that say where in the user's model a node comes from. The last one
#: tells apart the regions under gradient checkpointing.
SOURCE_KEYS = ("nn_module_stack", "stack_trace", "checkpoint")


def type_of(node: fx.Node) -> TensorType:
    """The type of a node that has one tensor as its result."""
    found: TensorType = node.meta["type"]
    return found


def updates_output_buffer(node: fx.Node) -> bool:
    """Whether a node of a rank's graph makes or changes a canvas."""
    return any(isinstance(buffer, OutputBuffer) for buffer in node.meta.get("buffers", ()))
