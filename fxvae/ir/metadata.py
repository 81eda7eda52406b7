"""What fxvae records about an FX node: one immutable record, kept in ``node.meta``."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from fxvae.ir.instructions import Buffer
from fxvae.ir.local import Local
from fxvae.ir.types import TensorType

_KEY = "fxvae"


class Source(NamedTuple):
    """Where in the user's model a node comes from. The first two fields are torch's own."""

    nn_module_stack: dict[str, Any] | None = None
    stack_trace: str | None = None
    #: Names the region under gradient checkpointing that the node lies in.
    checkpoint: str | None = None

    def as_torch_meta(self) -> dict[str, Any]:
        """The entries of ``node.meta`` from which torch's own tools read a node's source."""
        entries = {"nn_module_stack": self.nn_module_stack, "stack_trace": self.stack_trace}
        return {key: value for key, value in entries.items() if value is not None}


class NodeInfo(NamedTuple):
    """The fields are grouped by the stage that sets them."""

    # Capture.
    #: A :class:`TensorType`, a tuple with one for each result, or None for what is no tensor.
    type: Any = None
    source: Source = Source()
    #: Whether the first operand was channels-last on one device. Some kernels are chosen by this.
    reads_channels_last: bool = False
    #: What the user's rule has declared of this call, if it has declared it local.
    local: Local | None = None
    #: Whether a gradient passes through it in backward.
    is_differentiated: bool = False

    # Simplify. Only reports read the last two.
    #: Whether it is a transposed convolution that stands for an upsampling and a convolution.
    upsamples: bool = False
    #: The name of the captured node that this one stands for.
    captured: str | None = None
    #: What was done to it, in words.
    simplifications: tuple[str, ...] = ()

    # Partition. These overrule the op's rule.
    #: The rank that runs this node alone, because it belongs to a tile of the model's own tiling.
    owner: int | None = None
    #: Whether every rank runs this node on replicated operands.
    replicated: bool = False

    # Lower.
    #: The name of the program's node that this node of a rank's graph helps to compute.
    origin: str = ""
    #: The buffers of the plan that this node holds. Only reports read this.
    buffers: tuple[Buffer, ...] = ()
    #: Whether it allocates or writes the preallocated output, and so must not be compiled.
    updates_output_buffer: bool = False
    #: Whether it is an input that the caller gives away, which is freed after its last use.
    is_donated: bool = False
    #: For such an input, the place of the output that may be written over it.
    replaced_by: int | None = None
    #: Whether it is the token that the first collective sends.
    is_first_token: bool = False
    #: Which pass through the same layers it belongs to, such as which frame of a video.
    iteration: int | None = None
    #: Neighbouring nodes with the same number are outlined, and compiled as one function.
    body: int | None = None


def info_of(node: fx.Node) -> NodeInfo:
    """The record of a node. A node of Dynamo's graph has none, and gives only its source."""
    meta = node.meta
    found: NodeInfo | None = meta.get(_KEY)
    return found or NodeInfo(source=Source(meta.get("nn_module_stack"), meta.get("stack_trace")))


def set_info(node: fx.Node, info: NodeInfo) -> fx.Node:
    node.meta.update(info.source.as_torch_meta(), **{_KEY: info})
    return node


def annotate(node: fx.Node, **changes: Any) -> fx.Node:
    """Change some fields of a node's record."""
    return set_info(node, info_of(node)._replace(**changes))


def type_of(node: fx.Node) -> TensorType:
    """The type of a node that has one tensor as its result."""
    found: TensorType = node.meta[_KEY].type
    return found


def updates_output_buffer(node: fx.Node) -> bool:
    return info_of(node).updates_output_buffer
